// Compiled once for each instruction set.
#include "kernels/attend.h"
#include "kernels/dense.h"
#include "kernels/encode.h"
#include "kernels/matmul.h"
#include "kernels/quantize.h"
#include "kernels/scan.h"
#include "kernels/search.h"
#include "kernels/select.h"

namespace foveal::FOVEAL_TARGET {

extern const Kernels kKernels = {
    FOVEAL_TARGET_NAME, store_token, encode,     scan,          select,   attend,     dense_rows,
    dense_panels,       search,      pack_strip, prepare_input, multiply, apply_gate,
};

}  // namespace foveal::FOVEAL_TARGET

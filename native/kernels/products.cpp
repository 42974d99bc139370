// Compiled once for each instruction set.
#include "kernels/activations.h"
#include "kernels/attend.h"
#include "kernels/dense.h"
#include "kernels/matmul.h"
#include "kernels/recurrences.h"
#include "kernels/scan.h"
#include "kernels/search.h"
#include "kernels/select.h"

namespace foveal::FOVEAL_TARGET {

extern const Products kProducts = {
    scan,       select,    attend,     dense_rows,  dense_panels,     search,        multiply,
    apply_gate, apply_cap, delta_rule, state_space, HalfSums::kOrder, round_rotated,
};

}  // namespace foveal::FOVEAL_TARGET

// Compiled once for each instruction set of up to eight lanes. Wider ones borrow these, since sums
// across more lanes would round differently.
#include "kernels/encode.h"
#include "kernels/quantize.h"

namespace foveal::FOVEAL_TARGET {

extern const Encoders kEncoders = {store_token, encode, pack_strip, prepare_input};

}  // namespace foveal::FOVEAL_TARGET

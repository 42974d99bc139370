// The product of the block formats, which is compiled apart from the other products.
#pragma once

#include "kernels/strips.h"

// A target that adds a matrix unit to another borrows that one's.
namespace foveal::FOVEAL_BASE {

// As Products::multiply, but without the bias.
void multiply_blocks(const Matrix&, int strip, const std::byte* const* inputs, int count,
                     float* out);

}  // namespace foveal::FOVEAL_BASE

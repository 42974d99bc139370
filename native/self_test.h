// A quick check of an instruction set's kernels before they are trusted. It guards against a
// compiler, an emulator or a CPU that the tests have never met.
#pragma once

#include "kernels.h"

namespace foveal {

// Runs every entry of both on the same small inputs, on the calling thread. Returns the name of the
// first whose results differ by more than rounding, or null.
const char* first_fault(const Kernels& candidate, const Kernels& reference);

}  // namespace foveal

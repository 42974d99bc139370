// Which of the compiled instruction sets this CPU has.
#pragma once

#include <vector>

#include "kernels.h"

namespace foveal {

// In order of preference. The last is the portable one.
std::vector<Kernels> supported_kernels();

}  // namespace foveal

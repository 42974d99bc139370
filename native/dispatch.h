// Chooses the instruction set.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace foveal {

// The kernels that this CPU can run, fastest first.
std::vector<std::string> available_kernels();

// Throws std::invalid_argument unless the name is available.
void use_kernels(const std::string& name);

const Kernels& kernels();

}  // namespace foveal

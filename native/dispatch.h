// Chooses the instruction set. Until one is chosen, the portable kernels run.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace foveal {

// The kernels that this CPU can run, in order of preference.
std::vector<std::string> available_kernels();

// Throws std::invalid_argument unless the name is available and passes the self-test.
void use_kernels(const std::string& name);

// Uses the first that passes the self-test. Returns what was wrong with each before it.
std::vector<std::string> use_best_kernels();

const Kernels& kernels();

}  // namespace foveal

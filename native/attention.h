// Attention for several sequences at once.
#pragma once

#include <vector>

#include "ops.h"

namespace foveal {

// Gives the same bits as each call alone would, and the sum of the counts. The calls share their
// parallel regions, so that one token of each is enough to keep many threads busy.
Counts attention(const std::vector<Call>& calls);

}  // namespace foveal

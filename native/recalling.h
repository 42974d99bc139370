// The mixer that attends to a window, and recalls the tokens that have left it from a state.
#pragma once

#include "recurrent.h"
#include "self_attention.h"

namespace foveal {

// Once a token has entered the state, each head gives (1 - share) * attended + share * (bias + gain
// * recalled). The share is sigmoid(gate - slope * the log of the softmax's denominator).
struct Recalling {
  SelfAttention attention;
  Recurrent memory;  // A kBareDelta on the attention's queries, keys and values, before RoPE.
  // The gates read the block's input, less the centre and scaled to length 1.
  std::optional<Norm> input_norm;
  const float* centre;
  Matrix gates;                 // The memory's steps and strengths, and each head's gate.
  const float *slopes, *gains;  // [num_heads]
  const float* biases;          // [num_heads][head_dim]
};

bool fits(const Recalling& mixer, int layer, const Span& span);

// As for attention. After an overflow, the states are as they were.
bool mix(const Recalling& mixer, int layer, const Inputs& inputs, bool only_wanted, Batch& batch,
         Table out);

}  // namespace foveal

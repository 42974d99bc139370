// Rotary position embeddings. Channel c of a head turns together with channel c + pairs, and any
// channels after the first 2 * pairs stay as they are.
#pragma once

#include <cmath>

namespace foveal {

// Every kind of RoPE scaling comes down to these.
struct Rope {
  const float* frequencies;  // [pairs], in radians a position.
  int pairs;
  float attention_factor;
};

// Writes a position's cosines and then its sines, [2][pairs].
inline void write_rotation(const Rope& rope, float position, float* rotation) {
  for (int c = 0; c < rope.pairs; ++c) {
    // Models are trained with angles rounded to float32, which matters at far positions.
    const float angle = position * rope.frequencies[c];
    rotation[c] = float(std::cos(double(angle))) * rope.attention_factor;
    rotation[rope.pairs + c] = float(std::sin(double(angle))) * rope.attention_factor;
  }
}

inline void apply_rope(const float* rotation, int pairs, float* head) {
  const float *cos = rotation, *sin = rotation + pairs;
  for (int c = 0; c < pairs; ++c) {
    const float a = head[c], b = head[pairs + c];
    head[c] = a * cos[c] - b * sin[c];
    head[pairs + c] = b * cos[c] + a * sin[c];
  }
}

}  // namespace foveal

// Recurrent heads, token by token, so that no bit depends on how a text is cut into chunks.
#pragma once

#include "simd/simd.h"

namespace foveal::FOVEAL_TARGET {

// Vectors * kLanes columns of the state, from `column` on. They depend on no others, so they go
// through all tokens while they are in the first-level cache.
template <int Vectors>
void delta_columns(const Recurrence& r, int column) {
  const int key_dim = r.key_dim, width = r.value_dim;
  float* const state = r.state + column;
  for (int64_t token = 0; token < r.tokens; ++token) {
    const int64_t at = token * r.stride;
    const float *key = r.keys + at, *query = r.queries + at;
    const F decay = splat(r.decays[at]);
    F predicted[2][Vectors] = {};  // Two sums each, or the multipliers would wait for results.
    for (int i = 0; i < key_dim; i += 2) {
      FOVEAL_UNROLL
      for (int j = 0; j < 2; ++j) {
        FOVEAL_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const F cell = load(state + (i + j) * width + v * kLanes);
          predicted[j][v] = fma(cell, splat(key[i + j]), predicted[j][v]);
        }
      }
    }
    F delta[Vectors], out[Vectors] = {};
    FOVEAL_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const F value = load(r.values + at + column + v * kLanes);
      delta[v] = (value - (predicted[0][v] + predicted[1][v]) * decay) * r.strengths[at];
    }
    for (int i = 0; i < key_dim; ++i) {
      const F k = splat(key[i]), q = splat(query[i]);
      FOVEAL_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        float* cells = state + i * width + v * kLanes;
        const F cell = fma(k, delta[v], load(cells) * decay);
        store(cells, cell);
        out[v] = fma(q, cell, out[v]);
      }
    }
    FOVEAL_UNROLL
    for (int v = 0; v < Vectors; ++v)
      store(r.out + token * r.out_stride + column + v * kLanes, out[v]);
  }
}

// Gated DeltaNet (Yang, Kautz and Hatamizadeh, arXiv 2412.06464).
inline void delta_rule(const Recurrence& r) {
  int column = 0;
  for (; column + 4 * kLanes <= r.value_dim; column += 4 * kLanes) delta_columns<4>(r, column);
  for (; column < r.value_dim; column += kLanes) delta_columns<1>(r, column);
}

// Mamba-2 (Dao and Gu, arXiv 2405.21060), whose B, C and x are the key, the query and the value.
inline void state_space(const Recurrence& r) {
  const int width = r.key_dim;
  for (int64_t token = 0; token < r.tokens; ++token) {
    const int64_t at = token * r.stride;
    const float *key = r.keys + at, *query = r.queries + at;
    const F decay = splat(r.decays[at]);
    for (int row = 0; row < r.value_dim; row += 4) {
      float* const state = r.state + row * width;
      F written[4], out[4] = {};
      FOVEAL_UNROLL
      for (int j = 0; j < 4; ++j) written[j] = splat(r.values[at + row + j] * r.strengths[at]);
      for (int c = 0; c < width; c += kLanes) {
        const F k = load(key + c), q = load(query + c);
        FOVEAL_UNROLL
        for (int j = 0; j < 4; ++j) {
          const F cell = fma(k, written[j], load(state + j * width + c) * decay);
          store(state + j * width + c, cell);
          out[j] = fma(q, cell, out[j]);
        }
      }
      write(r.out + token * r.out_stride + row, sum_each(out));
    }
  }
}

}  // namespace foveal::FOVEAL_TARGET

#include "recurrent.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace foveal {
namespace {

using Rule = Recurrent::Rule;

constexpr int kTileChannels = 128;
constexpr float kLeastDecay = 1e-18f;    // Less leaves nothing but subnormals, which are slow.
constexpr float kLengthEpsilon = 1e-6f;  // Added to the squared length of a query or a key.

// The tokens of one row of one span.
struct Sequence {
  float *recent, *matrices;
  int64_t first, tokens;  // Its vectors.
  int64_t start;          // The first one's position.
  const bool* mask;       // [tokens], or null.
};

// A row's part of the mask, if padding is to be zeroed.
const bool* mask_of(const Span& span, int64_t row) {
  if (!span.mask || span.tokens == 1) return nullptr;
  return span.mask + row * (span.start + span.tokens) + span.start;
}

// Of each of the heads that fill `size` channels.
void normalise(const std::optional<Norm>& norm, float* heads, int size) {
  for (int c = 0; norm && c < size; c += norm->size) rms_norm(*norm, heads + c, heads + c);
}

// One run of a mixer on its projected inputs, which it overwrites.
class Mixing {
 public:
  Mixing(const Recurrent& mixer, Table projected, Table out, int64_t vectors)
      : mixer_(mixer), projected_(projected), out_(out), vectors_(vectors) {}

  void run(const std::vector<Sequence>& sequences) {
    if (mixer_.query_norm || mixer_.key_norm) {
      for_each_vector(vectors_, [&](int64_t i, int) {
        normalise(mixer_.query_norm, projected_[i] + queries_at_, query_size_);
        normalise(mixer_.key_norm, projected_[i] + keys_at_, key_size_);
      });
    }
    const int tiles = (channels_ + kTileChannels - 1) / kTileChannels;
    parallel_for(sequences.size() * tiles, thread_count(), [&](int64_t task, int) {
      convolve(sequences[task / tiles], int(task % tiles) * kTileChannels);
    });
    if (mixer_.rule == Rule::kConvolution) return;
    for_each_vector(vectors_, [&](int64_t i, int) { prepare_heads(projected_[i]); });
    parallel_for(sequences.size() * heads_, thread_count(), [&](int64_t task, int) {
      run_head(sequences[task / heads_], int(task % heads_));
    });
    if (mixer_.rule == Rule::kBareDelta) return;
    for_each_vector(vectors_, [&](int64_t i, int) { finish(projected_[i], out_[i]); });
  }

 private:
  // The convolution of a tile of channels. Weights and inputs are turned so that vectors run along
  // the channels.
  void convolve(const Sequence& sequence, int first) const {
    const auto [weight, bias, channels, taps] = mixer_.convolution;
    const int count = std::min(channels - first, kTileChannels);
    alignas(64) float weights[kMaxTaps][kTileChannels], ring[kMaxTaps][kTileChannels];
    alignas(64) float sums[kTileChannels];
    float* recent = sequence.recent + first * taps;
    for (int tap = 0; tap < taps; ++tap) {
      for (int c = 0; c < count; ++c) {
        weights[tap][c] = weight[(first + c) * taps + tap];
        ring[tap][c] = recent[c * taps + tap];
      }
    }
    int oldest = 0;
    for (int64_t token = 0; token < sequence.tokens; ++token) {
      float* all = projected_[sequence.first + token] + first;
      float* x = all + convolved_at_;
      if (mixer_.rule == Rule::kConvolution) {
        for (int c = 0; c < count; ++c) x[c] *= all[c];
      }
      std::copy_n(x, count, ring[oldest]);
      oldest = (oldest + 1) % taps;
      for (int c = 0; c < count; ++c) sums[c] = bias ? bias[first + c] : 0;
      for (int tap = 0; tap < taps; ++tap) {
        const float* input = ring[(oldest + tap) % taps];
        for (int c = 0; c < count; ++c) sums[c] += weights[tap][c] * input[c];
      }
      if (mixer_.rule == Rule::kConvolution) {
        float* out = out_[sequence.first + token] + first;
        for (int c = 0; c < count; ++c) out[c] = all[channels + c] * sums[c];
      } else if (mixer_.rule == Rule::kBareDelta) {
        std::copy_n(sums, count, x);
      } else {
        const bool is_hidden =
            mixer_.rule == Rule::kStateSpace && sequence.mask && !sequence.mask[token];
        std::fill_n(x, count, is_hidden ? 0.f : 1.f);
        kernel_.apply_gate({}, sums, x, count);
      }
    }
    for (int tap = 0; tap < taps; ++tap) {
      const float* input = ring[(oldest + tap) % taps];
      for (int c = 0; c < count; ++c) recent[c * taps + tap] = input[c];
    }
  }

  // Replaces each head's step by its decay, and sets its strength.
  void prepare_heads(float* all) const {
    float *steps = all + steps_at_, *strengths = steps + heads_;
    for (int head = 0; head < heads_; ++head) {
      const float x = steps[head] + (mixer_.step_biases ? mixer_.step_biases[head] : 0);
      const float step = std::max(x, 0.f) + std::log1p(std::exp(-std::abs(x)));
      const float rate = mixer_.log_rates ? std::exp(mixer_.log_rates[head]) : 1;
      const float decay = std::exp(-rate * step);
      steps[head] = decay < kLeastDecay ? 0 : decay;
      strengths[head] = is_delta_ ? 1 / (1 + std::exp(-strengths[head])) : step;
    }
    if (!is_delta_) return;
    // Keys get length 1, and queries 1 / sqrt(key_dim).
    const int dim = mixer_.key_dim;
    const Norm key_norm{nullptr, dim, kLengthEpsilon / dim, 1 / std::sqrt(float(dim))};
    const Norm query_norm{nullptr, dim, kLengthEpsilon / dim, 1.f / dim};
    normalise(query_norm, all + queries_at_, query_size_);
    normalise(key_norm, all + keys_at_, key_size_);
  }

  // Exchanges each token's write for the one that has waited `delay` tokens.
  void delay_writes(const Sequence& sequence, int head) const {
    const int key_dim = mixer_.key_dim, value_dim = mixer_.value_dim, size = mixer_.write_size();
    float* waiting = sequence.matrices + heads_ * key_dim * value_dim + head * mixer_.delay * size;
    for (int64_t token = 0; token < sequence.tokens; ++token) {
      float* all = projected_[sequence.first + token];
      float *key = all + keys_at_ + head * key_dim, *value = all + values_at_ + head * value_dim;
      float &decay = all[steps_at_ + head], &strength = all[steps_at_ + heads_ + head];
      const int64_t position = sequence.start + token;
      if (position < mixer_.skipped) strength = 0;
      float* held = waiting + position % mixer_.delay * size;
      held = std::swap_ranges(key, key + key_dim, held);
      held = std::swap_ranges(value, value + value_dim, held);
      std::swap(decay, held[0]);
      std::swap(strength, held[1]);
    }
  }

  // Each further query reads the state in a step that neither decays nor writes.
  void run_with_readers(Recurrence step) const {
    static constexpr float kNoDecay = 1, kNoStrength = 0;
    for (int64_t left = std::exchange(step.tokens, 1); left > 0; --left) {
      Recurrence read = step;
      for (int reader = 0; reader < mixer_.readers; ++reader) {
        kernel_.delta_rule(read);
        read.queries += step.key_dim, read.out += step.value_dim;
        read.decays = &kNoDecay, read.strengths = &kNoStrength;
      }
      for (auto* array : {&step.queries, &step.keys, &step.values, &step.decays, &step.strengths}) {
        *array += step.stride;
      }
      step.out += step.out_stride;
    }
  }

  void run_head(const Sequence& sequence, int head) const {
    if (mixer_.delay) delay_writes(sequence, head);
    const int key_dim = mixer_.key_dim, value_dim = mixer_.value_dim, readers = mixer_.readers;
    const float* all = projected_[sequence.first];
    const int group = head / (heads_ / mixer_.num_groups);
    const Recurrence recurrence{sequence.matrices + int64_t(head) * key_dim * value_dim,
                                key_dim,
                                value_dim,
                                all + queries_at_ + group * readers * key_dim,
                                all + keys_at_ + group * key_dim,
                                all + values_at_ + head * value_dim,
                                all + steps_at_ + head,
                                all + steps_at_ + heads_ + head,
                                projected_.size,
                                sequence.tokens,
                                out_[sequence.first] + head * readers * value_dim,
                                out_.size};
    if (readers > 1) return run_with_readers(recurrence);
    (is_delta_ ? kernel_.delta_rule : kernel_.state_space)(recurrence);
  }

  void finish(const float* all, float* out) const {
    Norm norm = *mixer_.norm;
    if (is_delta_) {
      normalise(norm, out, value_size_);
      return kernel_.apply_gate({}, all, out, value_size_);
    }
    for (int head = 0, c = 0; head < heads_; ++head) {
      const float skip = mixer_.skips[head];
      for (const int end = c + mixer_.value_dim; c < end; ++c) out[c] += skip * all[values_at_ + c];
    }
    kernel_.apply_gate({}, all, out, value_size_);
    norm.size /= mixer_.num_groups;
    for (int c = 0; c < value_size_; c += norm.size, norm.weight += norm.size) {
      rms_norm(norm, out + c, out + c);
    }
  }

  const Kernels& kernel_ = kernels();
  const Recurrent& mixer_;
  const Table projected_, out_;
  const int64_t vectors_;
  const bool is_delta_ = mixer_.rule == Rule::kDelta || mixer_.rule == Rule::kBareDelta;
  const int heads_ = mixer_.num_heads, channels_ = mixer_.convolution.channels;
  const int key_size_ = mixer_.num_groups * mixer_.key_dim, value_size_ = mixer_.output_size();
  const int query_size_ = mixer_.readers * key_size_;
  // Where each part of a projected vector starts.
  const int convolved_at_ = mixer_.rule == Rule::kConvolution ? 2 * channels_
                            : mixer_.rule == Rule::kBareDelta ? 0
                                                              : value_size_;
  const int keys_at_ = convolved_at_ + (is_delta_ ? query_size_ : value_size_);
  const int queries_at_ = is_delta_ ? convolved_at_ : keys_at_ + key_size_;
  const int values_at_ = is_delta_ ? keys_at_ + key_size_ : convolved_at_;
  const int steps_at_ = convolved_at_ + channels_;
};

}  // namespace

bool fits(const Recurrent& mixer, int layer, const Span& span) {
  if (!span.held<RecurrentState>(layer)) return false;
  const RecurrentState& state = *span.held<RecurrentState>(layer);
  return state.rows == span.rows && state.matrices_size == mixer.matrices_size() &&
         state.recent_size == mixer.convolution.channels * mixer.convolution.taps;
}

void mix(const Recurrent& mixer, int layer, const Inputs& inputs, Batch& batch, Table out) {
  int64_t vector = 0;
  for (const Span& span : batch.spans) {
    for (int64_t row = 0; row < span.rows; ++row, vector += span.tokens) {
      const bool* mask = mask_of(span, row);
      if (!mask) continue;
      const std::vector<float> zeros(batch.hidden.size);
      for (int64_t token = 0; token < span.tokens; ++token) {
        if (!mask[token]) inputs.set(vector + token, zeros.data());
      }
    }
  }
  static thread_local Workspace memory;
  const int64_t size = mixer.projected_size();
  const Table projected{memory.floats(batch.vectors * size), size};
  project(mixer.projections.data(), int(mixer.projections.size()), inputs, projected.data, size);
  mix_projected(mixer, layer, projected, batch, out);
}

void mix_projected(const Recurrent& mixer, int layer, Table projected, Batch& batch, Table out) {
  std::vector<Sequence> sequences;
  int64_t vector = 0;
  for (const Span& span : batch.spans) {
    const RecurrentState& state = *span.held<RecurrentState>(layer);
    const Table journal{state.journal, mixer.projected_size()};
    for (int64_t token = 0; state.journal && token < span.tokens; ++token) {
      std::copy_n(projected[vector + token], journal.size, journal[token]);
    }
    for (int64_t row = 0; row < span.rows; ++row, vector += span.tokens) {
      sequences.push_back({state.recent + row * state.recent_size,
                           state.matrices + row * state.matrices_size, vector, span.tokens,
                           span.start, mask_of(span, row)});
    }
  }
  Mixing(mixer, projected, out, batch.vectors).run(sequences);
}

void replay(const Recurrent& mixer, const RecurrentState& state, int64_t start, int64_t tokens) {
  std::vector<float> unused(tokens * mixer.output_size());
  Mixing(mixer, {state.journal, mixer.projected_size()}, {unused.data(), mixer.output_size()},
         tokens)
      .run({{state.recent, state.matrices, 0, tokens, start, nullptr}});
}

}  // namespace foveal

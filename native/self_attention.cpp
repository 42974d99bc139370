#include "self_attention.h"

#include <algorithm>
#include <cmath>

#include "attention.h"

namespace foveal {
namespace {

// Some of a table's channels, as heads.
struct Heads {
  Table table;
  int first, count, stride;  // The first head's channel, and the channels from head to head.

  float* at(int64_t vector, int head) const { return table[vector] + first + head * stride; }

  // Those of a span whose vectors start at `vector`, without each row's first `skipped` tokens.
  Tensor of(const Span& span, int64_t vector, int64_t skipped = 0) const {
    return {at(vector + skipped, 0),  count,  span.tokens - skipped,
            span.tokens * table.size, stride, table.size};
  }
};

struct Projected {
  Heads queries, keys, values;
};

void normalise(const std::optional<Norm>& norm, const Heads& heads, int64_t vector, int head_dim) {
  for (int head = 0; norm && head < heads.count; head += norm->size / head_dim) {
    rms_norm(*norm, heads.at(vector, head), heads.at(vector, head));
  }
}

void rotate(const SelfAttention& mixer, const Batch& batch, const Heads& heads, int64_t vector) {
  for (int head = 0; mixer.rope && head < heads.count; ++head) {
    const Table& rotations = batch.rotations[*mixer.rope];
    apply_rope(rotations[vector], int(rotations.size / 2), heads.at(vector, head));
  }
}

void grow(const SelfAttention& mixer, float position, const Heads& queries, int64_t vector) {
  const float factor = 1 + mixer.growth * std::log(1 + std::floor(position / mixer.growth_period));
  for (int head = 0; head < queries.count; ++head) {
    float* query = queries.at(vector, head);
    for (int c = 0; c < mixer.head_dim; ++c) query[c] *= factor;
  }
}

void map_queries(const SelfAttention& mixer, int stream, const Heads& queries, int64_t vector) {
  for (int head = 0, at = stream * mixer.query_size(); head < queries.count; ++head) {
    float* query = queries.at(vector, head);
    for (int c = 0; c < mixer.head_dim; ++c, ++at) {
      query[c] = mixer.query_gains[at] * query[c] + mixer.query_biases[at];
    }
  }
}

Projected project_heads(const SelfAttention& mixer, const Inputs& inputs, const Batch& batch,
                        Table unrotated) {
  static thread_local Workspace memory;
  const int dim = mixer.head_dim, query_stride = mixer.is_gated ? 2 * dim : dim;
  const int keys_at = mixer.num_heads * query_stride,
            kv_heads = mixer.source ? 0 : mixer.num_kv_heads;
  const int64_t size = keys_at + 2 * kv_heads * dim;
  const Table all{memory.floats(batch.vectors * size), size};
  const std::vector<Matrix>& matrices = mixer.projections;
  project(matrices.data(), int(matrices.size()), inputs, all.data, size);
  const bool lacks_values = total_outputs(matrices.data(), matrices.size()) < size;

  const Projected heads{{all, 0, mixer.num_heads, query_stride},
                        {all, keys_at, kv_heads, dim},
                        {all, keys_at + kv_heads * dim, kv_heads, dim}};
  int64_t first_stream = 0;
  for (const Span& span : batch.spans) first_stream += span.is_output_stream ? 0 : span.vectors();
  for_each_vector(batch.vectors, [&](int64_t i, int) {
    fetch_next(all.data, i, batch.vectors, size);
    if (lacks_values) std::copy_n(heads.keys.at(i, 0), kv_heads * dim, heads.values.at(i, 0));
    normalise(mixer.query_norm, heads.queries, i, dim);
    normalise(mixer.key_norm, heads.keys, i, dim);
    normalise(mixer.value_norm, heads.values, i, dim);
    if (mixer.query_gains) map_queries(mixer, i >= first_stream, heads.queries, i);
    if (unrotated.data) std::copy_n(all[i], size, unrotated[i]);
    rotate(mixer, batch, heads.queries, i);
    rotate(mixer, batch, heads.keys, i);
    if (mixer.growth != 0) grow(mixer, *batch.positions[i], heads.queries, i);
  });
  return heads;
}

// Stores the keys and values of the spans that have not yet done so. False if one overflows.
bool append_spans(const Projected& heads, int layer, Batch& batch) {
  int64_t vector = 0;
  for (size_t number = 0; number < batch.spans.size(); ++number) {
    const Span& span = batch.spans[number];
    if (number == batch.appended && !span.is_output_stream) {
      const Tensor keys = heads.keys.of(span, vector), values = heads.values.of(span, vector);
      if (!append(span.index(layer), span.start, keys, values)) return false;
      ++batch.appended;
    }
    vector += span.vectors();
  }
  batch.appended = 0;
  return true;
}

Watch watch_in(int64_t window, int layer, const Span& span) {
  const int64_t first = span.start + span.tokens - span.outputs;
  if (!span.watch.found || (window && window <= first)) return {};
  Watch watch = span.watch;
  watch.found += layer * (watch.stride / int64_t(span.caches.size()));
  return watch;
}

}  // namespace

bool fits(const SelfAttention& mixer, int layer, const Span& span) {
  const Index* held = span.held<Index>(mixer.source.value_or(layer));
  if (!held) return false;
  if (span.watch.found && span.watch.stride < int64_t(span.caches.size()) * mixer.num_heads) {
    return false;
  }
  if (mixer.rope && (size_t(*mixer.rope) >= span.ropes.size() ||
                     2 * span.ropes[*mixer.rope].pairs > mixer.head_dim)) {
    return false;
  }
  const Index& index = *held;
  return index.batch == span.rows && index.dim == mixer.head_dim &&
         index.kv_heads == mixer.num_kv_heads &&
         (index.codes || (mixer.rules.window && !span.is_output_stream));
}

bool mix(const SelfAttention& mixer, int layer, const Inputs& inputs, bool only_wanted,
         Batch& batch, Table out, const Extras& extras) {
  const Projected heads = project_heads(mixer, inputs, batch, extras.unrotated);
  if (!mixer.source && !append_spans(heads, layer, batch)) return false;

  const int dim = mixer.head_dim;
  const Heads results{out, 0, mixer.num_heads, dim},
      log_sums{extras.log_sums, 0, mixer.num_heads, 1};
  std::vector<Call> calls;
  int64_t vector = 0;
  for (const Span& span : batch.spans) {
    const int64_t skipped = only_wanted ? span.tokens - span.outputs : 0;
    const Keys keys{span.index(mixer.source.value_or(layer)), span.start + span.tokens, span.mask};
    Call call{keys,
              heads.queries.of(span, vector, skipped),
              mixer.scale,
              batch.threshold,
              results.of(span, vector, skipped),
              nullptr,
              mixer.rules};
    if (span.is_output_stream) call.rules.window = 0;
    if (call.rules.window) call.first_tokens = mixer.first_tokens;
    if (extras.log_sums.data) call.log_sums = log_sums.of(span, vector, skipped);
    call.watch = watch_in(call.rules.window, layer, span);
    calls.push_back(call);
    vector += span.vectors();
  }
  batch.counts += attention(calls);
  float* const observed = extras.observed;
  if (!observed && !mixer.is_gated) return true;

  Activation sigmoid;
  sigmoid.is_sigmoid = true;
  for_each_vector(batch.vectors, [&](int64_t i, int) {
    for (int head = 0; head < mixer.num_heads; ++head) {
      const float* query = heads.queries.at(i, head);
      if (observed) {
        std::copy_n(query, dim, observed + i * out.size + head * dim);
        std::copy_n(results.at(i, head), dim,
                    observed + (batch.vectors + i) * out.size + head * dim);
      }
      if (mixer.is_gated) kernels().apply_gate(sigmoid, query + dim, results.at(i, head), dim);
    }
  });
  return true;
}

}  // namespace foveal

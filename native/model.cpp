#include "model.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace foveal {

ForwardPass::ForwardPass(const Model& model, std::vector<Span> spans,
                         std::vector<int64_t> token_ids, float threshold, bool is_observed,
                         float* out)
    : model_(model),
      token_ids_(std::move(token_ids)),
      out_(out),
      last_for_all_(int(model.blocks.size()) - 1) {
  batch_.spans = std::move(spans);
  batch_.threshold = threshold;
  for (const Span& span : batch_.spans) {
    check_caches(span);
    batch_.vectors += span.vectors();
  }
  if (model.embedding && int64_t(token_ids_.size()) != batch_.vectors) {
    throw std::invalid_argument("the cache has several rows, and the tokens are one sequence");
  }
  if (model.has_output_stream) add_output_streams();
  while (!is_observed && !model.blocks[last_for_all_].writes_cache()) --last_for_all_;
  allocate_tables();
}

bool ForwardPass::run(int stop, float* observed) {
  if (!started_) {
    if (model_.embedding) embed(*model_.embedding, batch_.hidden);
    if (model_.layer_embedding) embed_for_layers(*model_.layer_embedding);
    write_positions();
    started_ = true;
  }
  const int last = int(model_.blocks.size()) - 1;
  for (; layer_ < stop && layer_ <= last && batch_.vectors > 0; ++layer_) {
    const bool only_wanted = layer_ == last_for_all_;
    if (!run_block(model_.blocks[layer_], layer_, only_wanted, batch_, observed)) return false;
    if (layer_ == last && batch_.vectors > 0) write_results();
  }
  return true;
}

void ForwardPass::set_caches(size_t span, std::vector<LayerCache> caches) {
  const size_t streams = model_.has_output_stream ? 2 : 1;
  for (; span < batch_.spans.size(); span += batch_.spans.size() / streams) {
    batch_.spans[span].caches = caches;
    check_caches(batch_.spans[span]);
  }
}

void ForwardPass::check_caches(const Span& span) const {
  bool fit = span.caches.size() == model_.blocks.size();
  for (int layer = 0; fit && size_t(layer) < span.caches.size(); ++layer) {
    fit = std::visit([&](const auto& mixer) { return fits(mixer, layer, span); },
                     model_.blocks[layer].mixer);
  }
  if (!fit) throw std::invalid_argument("the cache was made for a model of other sizes");
}

// Each span hands its outputs to a span of its own, which shares the products with it.
void ForwardPass::add_output_streams() {
  if (!model_.embedding) throw std::invalid_argument("an output stream needs token ids");
  int64_t end = 0;
  for (size_t i = 0, count = batch_.spans.size(); i < count; ++i) {
    Span stream = batch_.spans[i];
    batch_.spans[i].outputs = 0;
    batch_.spans[i].watch = {};
    end += stream.tokens;
    for (int64_t at = end - stream.outputs; at < end; ++at) token_ids_.push_back(token_ids_[at]);
    stream.start += stream.tokens - stream.outputs;
    stream.tokens = stream.outputs;
    stream.is_output_stream = true;
    check_caches(stream);
    batch_.vectors += stream.vectors();
    batch_.spans.push_back(std::move(stream));
  }
}

void ForwardPass::allocate_tables() {
  batch_.hidden.size = model_.final_norm.size;
  batch_.layer_inputs.size =
      model_.layer_embedding ? model_.layer_embedding->projection.outputs : 0;
  batch_.positions.size = 1;
  for (const Rope& rope : batch_.spans.at(0).ropes)
    batch_.rotations.push_back({nullptr, 2 * rope.pairs});
  std::vector<Table*> tables{&batch_.hidden, &batch_.layer_inputs, &batch_.positions};
  for (Table& table : batch_.rotations) tables.push_back(&table);

  int64_t size = 0;
  for (const Table* table : tables) size += table->size;
  float* next = memory_.floats(batch_.vectors * size);
  for (Table* table : tables)
    table->data = std::exchange(next, next + batch_.vectors * table->size);
}

void ForwardPass::embed(const Embedding& embedding, Table out) const {
  unpack(embedding.table, token_ids_.data(), batch_.vectors, out.data);
  const float multiplier = embedding.multiplier;
  std::for_each(out.data, out[batch_.vectors], [=](float& x) { x *= multiplier; });
}

void ForwardPass::embed_for_layers(const LayerEmbedding& embedding) {
  const Table rows = batch_.layer_inputs;
  if (embedding.table) embed(*embedding.table, rows);
  static thread_local Workspace memory;
  const Table projected{memory.floats(batch_.vectors * rows.size), rows.size};
  linear(embedding.projection, batch_.hidden.data, batch_.vectors, projected.data);
  const float scale = embedding.projection_scale;
  for_each_vector(batch_.vectors, [&](int64_t i, int) {
    float *own = projected[i], *row = rows[i];
    for (int c = 0; c < rows.size; ++c) own[c] *= scale;
    for (int c = 0; c < rows.size; c += embedding.norm.size)
      rms_norm(embedding.norm, own + c, own + c);
    for (int c = 0; c < rows.size; ++c) row[c] = (own[c] + row[c]) * float(M_SQRT1_2);
  });
}

void ForwardPass::write_positions() {
  int64_t first = 0;
  for (const Span& span : batch_.spans) {
    for_each_vector(span.vectors(), [&](int64_t i, int) {
      const float position =
          span.positions ? span.positions[i] : float(span.start + i % span.tokens);
      *batch_.positions[first + i] = position;
      for (size_t rope = 0; rope < span.ropes.size(); ++rope) {
        write_rotation(span.ropes[rope], position, batch_.rotations[rope][first + i]);
      }
    });
    first += span.vectors();
  }
}

void ForwardPass::write_results() {
  if (!model_.head) {
    const Table out{out_, batch_.hidden.size};
    for_each_vector(batch_.vectors,
                    [&](int64_t i, int) { rms_norm(model_.final_norm, batch_.hidden[i], out[i]); });
    return;
  }
  const Head& head = *model_.head;
  static thread_local Workspace memory;
  const Inputs normed({head.matrix}, batch_.vectors, memory);
  set_inputs(model_.final_norm, batch_, normed);
  const float divisor = head.divisor;
  multiply_all(head.matrix, normed, out_,
               [&](int64_t, float* place, const float* results, int count) {
                 float logits[kStrip];
                 for (int k = 0; k < kStrip; ++k) logits[k] = results[k] / divisor;
                 if (head.softcap) kernels().apply_cap(head.softcap, logits, kStrip);
                 std::copy_n(logits, count, place);
               });
}

}  // namespace foveal

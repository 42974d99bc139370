// A model's forward pass: embedding, blocks, final norm and head.
#pragma once

#include "block.h"

namespace foveal {

struct Embedding {
  Matrix table;  // [vocab_size][its size]
  float multiplier;
};

// Each block's own embedding of a token: its row of a table, plus a normalised projection of its
// first hidden state, over the square root of 2.
struct LayerEmbedding {
  std::optional<Embedding> table;  // Without it, the caller writes the rows.
  Matrix projection;               // For all blocks, side by side.
  float projection_scale;
  Norm norm;  // Of each block's part.
};

struct Head {
  Matrix matrix;
  float divisor;  // Of the logits.
  float softcap;  // On them after that, unless it is 0.
};

// Without an embedding, the caller writes the first hidden states. Without a head, the results are
// the last hidden states, normalised.
struct Model {
  std::optional<Embedding> embedding;
  std::optional<LayerEmbedding> layer_embedding;
  std::vector<Block> blocks;  // At least one.
  Norm final_norm;
  std::optional<Head> head;
  // Whether results come from a second stream of hidden states, which exists only at the tokens
  // that have one. It needs an embedding.
  bool has_output_stream;
};

// One pass of some spans through a model. It can stop between blocks, and resume.
class ForwardPass {
 public:
  // `token_ids` has one for each vector, if the model has an embedding. The results go to `out`,
  // one row for each wanted output. After the last block that writes a cache, only the wanted
  // vectors go on, unless `is_observed` says that every block's input is to be read.
  //
  // Throws std::invalid_argument if a cache does not fit its block.
  ForwardPass(const Model& model, std::vector<Span> spans, std::vector<int64_t> token_ids,
              float threshold, bool is_observed, float* out);

  // Runs the blocks before number `stop`, and writes the results after the last of all.
  // Returns false if a cache overflowed: that of block `layer()` in span `batch().appended`.
  // `observed` is as for run_block.
  bool run(int stop, float* observed);

  // Replaces a span's caches, after one has been widened.
  void set_caches(size_t span, std::vector<LayerCache> caches);

  int layer() const { return layer_; }  // The next block to run.
  const Batch& batch() const { return batch_; }

 private:
  void check_caches(const Span& span) const;
  void add_output_streams();
  void allocate_tables();
  void embed(const Embedding& embedding, Table out) const;
  void embed_for_layers(const LayerEmbedding& embedding);
  void write_positions();
  void write_results();

  const Model& model_;
  std::vector<int64_t> token_ids_;
  float* const out_;
  int last_for_all_;  // The last block that every vector enters.
  Workspace memory_;  // Its own, since the caller may run another pass while this one has stopped.
  Batch batch_{};
  bool started_ = false;
  int layer_ = 0;
};

}  // namespace foveal

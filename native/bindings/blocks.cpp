// The parts that foveal/models/ makes a model of.
#include "bindings.h"
#include "model.h"

using namespace nb::literals;

namespace foveal {
namespace {

using MaybeNorm = std::optional<Norm>;

void bind_mixers(nb::module_& m) {
  nb::class_<SelfAttention>(m, "SelfAttention")
      .def(
          "__init__",
          [](SelfAttention* self, std::vector<Matrix> projections, int num_heads, int num_kv_heads,
             int head_dim, bool is_gated, MaybeNorm query_norm, MaybeNorm key_norm,
             MaybeNorm value_norm, uintptr_t query_gains, uintptr_t query_biases,
             std::optional<int> rope, float growth, float growth_period, float scale,
             int64_t window, int64_t first_tokens, float softcap, uintptr_t sinks,
             std::optional<int> source) {
            const ScoreRules rules{window, softcap, at<float>(sinks)};
            new (self) SelfAttention{std::move(projections),
                                     num_heads,
                                     num_kv_heads,
                                     head_dim,
                                     is_gated,
                                     query_norm,
                                     key_norm,
                                     value_norm,
                                     at<float>(query_gains),
                                     at<float>(query_biases),
                                     rope,
                                     growth,
                                     growth_period,
                                     scale,
                                     rules,
                                     first_tokens,
                                     source};
          },
          "projections"_a, "num_heads"_a, "num_kv_heads"_a, "head_dim"_a, "is_gated"_a,
          "query_norm"_a.none(), "key_norm"_a.none(), "value_norm"_a.none(), "query_gains"_a,
          "query_biases"_a, "rope"_a.none(), "growth"_a, "growth_period"_a, "scale"_a, "window"_a,
          "first_tokens"_a, "softcap"_a, "sinks"_a, "source"_a.none());

  m.attr("MAX_TAPS") = kMaxTaps;
  nb::class_<Convolution>(m, "Convolution")
      .def("__init__",
           [](Convolution* self, uintptr_t weight, uintptr_t bias, int channels, int taps) {
             *self = {at<float>(weight), at<float>(bias), channels, taps};
           })
      .def_ro("channels", &Convolution::channels)
      .def_ro("taps", &Convolution::taps);
  nb::enum_<Recurrent::Rule>(m, "Rule")
      .value("convolution", Recurrent::Rule::kConvolution)
      .value("delta", Recurrent::Rule::kDelta)
      .value("state_space", Recurrent::Rule::kStateSpace)
      .value("bare_delta", Recurrent::Rule::kBareDelta);
  nb::class_<Recurrent>(m, "Recurrent")
      .def(
          "__init__",
          [](Recurrent* self, Recurrent::Rule rule, std::vector<Matrix> projections,
             Convolution convolution, int num_heads, int num_groups, int key_dim, int value_dim,
             uintptr_t log_rates, uintptr_t step_biases, uintptr_t skips, MaybeNorm norm,
             int readers, MaybeNorm query_norm, MaybeNorm key_norm, int64_t delay,
             int64_t skipped) {
            new (self) Recurrent{rule,
                                 std::move(projections),
                                 convolution,
                                 num_heads,
                                 num_groups,
                                 key_dim,
                                 value_dim,
                                 at<float>(log_rates),
                                 at<float>(step_biases),
                                 at<float>(skips),
                                 norm,
                                 readers,
                                 query_norm,
                                 key_norm,
                                 delay,
                                 skipped};
          },
          "rule"_a, "projections"_a, "convolution"_a, "num_heads"_a = 0, "num_groups"_a = 0,
          "key_dim"_a = 0, "value_dim"_a = 0, "log_rates"_a = 0, "step_biases"_a = 0, "skips"_a = 0,
          "norm"_a = nb::none(), "readers"_a = 1, "query_norm"_a = nb::none(),
          "key_norm"_a = nb::none(), "delay"_a = 0, "skipped"_a = 0)
      .def("projected_size", &Recurrent::projected_size)
      .def("output_size", &Recurrent::output_size)
      .def(
          "replay",
          [](const Recurrent& self, const RecurrentState& state, int64_t start, int64_t tokens,
             int threads) {
            const PoolScope pool(threads);
            replay(self, state, start, tokens);
          },
          without_gil);
  nb::class_<Recalling>(m, "Recalling")
      .def(
          "__init__",
          [](Recalling* self, SelfAttention attention, Recurrent memory, MaybeNorm input_norm,
             uintptr_t centre, Matrix gates, uintptr_t slopes, uintptr_t gains, uintptr_t biases) {
            new (self) Recalling{
                std::move(attention), std::move(memory), input_norm,       at<float>(centre), gates,
                at<float>(slopes),    at<float>(gains),  at<float>(biases)};
          },
          "attention"_a, "memory"_a, "input_norm"_a.none(), "centre"_a, "gates"_a, "slopes"_a,
          "gains"_a, "biases"_a);
}

void bind_feed_forward(nb::module_& m) {
  nb::class_<Router>(m, "Router")
      .def(
          "__init__",
          [](Router* self, Matrix matrix, int top_k, bool is_sigmoid, bool renormalises,
             float scale, uintptr_t expert_scales, uintptr_t choice_biases, MaybeNorm norm,
             float logit_scale) {
            new (self) Router{matrix,
                              top_k,
                              is_sigmoid,
                              renormalises,
                              scale,
                              at<float>(expert_scales),
                              at<float>(choice_biases),
                              norm,
                              logit_scale};
          },
          "matrix"_a, "top_k"_a, "is_sigmoid"_a, "renormalises"_a, "scale"_a, "expert_scales"_a,
          "choice_biases"_a, "norm"_a = nb::none(), "logit_scale"_a);
  nb::class_<FeedForward>(m, "FeedForward")
      .def(nb::init<MaybeNorm, Experts, std::optional<Router>, Supplier, MaybeNorm>(),
           "input_norm"_a.none(), "experts"_a, "router"_a.none(), "supply"_a.none(),
           "output_norm"_a.none());
}

}  // namespace

void bind_blocks(nb::module_& m) {
  nb::class_<Norm>(m, "Norm").def(
      "__init__", [](Norm* self, uintptr_t weight, int size, float epsilon, float gain_offset) {
        *self = {at<float>(weight), size, epsilon, gain_offset};
      });
  bind_mixers(m);
  bind_feed_forward(m);
  nb::class_<LayerInput>(m, "LayerInput")
      .def(nb::init<Matrix, Matrix, Activation, Norm>(), "gate"_a, "output"_a, "activation"_a,
           "norm"_a);
  nb::class_<Block>(m, "Block")
      .def(
          "__init__",
          [](Block* self, MaybeNorm input_norm, Mixer mixer, Matrix output,
             MaybeNorm mixer_output_norm, std::vector<FeedForward> feed_forward,
             MaybeNorm feed_forward_output_norm, float residual_scale,
             std::optional<LayerInput> layer_input, uintptr_t output_scale) {
            new (self) Block{input_norm,
                             std::move(mixer),
                             output,
                             mixer_output_norm,
                             std::move(feed_forward),
                             feed_forward_output_norm,
                             residual_scale,
                             layer_input,
                             at<float>(output_scale)};
          },
          "input_norm"_a.none(), "mixer"_a, "output"_a, "mixer_output_norm"_a.none(),
          "feed_forward"_a, "feed_forward_output_norm"_a.none(), "residual_scale"_a,
          "layer_input"_a.none(), "output_scale"_a);
  nb::class_<Embedding>(m, "Embedding").def(nb::init<Matrix, float>());
  nb::class_<LayerEmbedding>(m, "LayerEmbedding")
      .def(nb::init<std::optional<Embedding>, Matrix, float, Norm>(), "table"_a.none(),
           "projection"_a, "projection_scale"_a, "norm"_a);
  nb::class_<Head>(m, "Head").def(nb::init<Matrix, float, float>());
  nb::class_<Model>(m, "Model")
      .def(nb::init<std::optional<Embedding>, std::optional<LayerEmbedding>, std::vector<Block>,
                    Norm, std::optional<Head>, bool>(),
           "embedding"_a.none(), "layer_embedding"_a.none(), "blocks"_a, "final_norm"_a,
           "head"_a.none(), "has_output_stream"_a);
}

}  // namespace foveal

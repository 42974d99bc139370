// The forward pass.
#include "model.h"

#include <nanobind/ndarray.h>

#include "bindings.h"

using namespace nb::literals;

namespace foveal {
namespace {

using Floats = nb::ndarray<nb::numpy, float, nb::ndim<2>, nb::c_contig>;

Floats view_of(const ForwardPass& pass, Table table) {
  return Floats(table.data, {size_t(pass.batch().vectors), size_t(table.size)});
}

void bind_span(nb::module_& m) {
  nb::class_<Rope>(m, "Rope").def("__init__",
                                  [](Rope* self, uintptr_t frequencies, int pairs, float factor) {
                                    *self = {at<float>(frequencies), pairs, factor};
                                  });
  nb::class_<RecurrentState>(m, "RecurrentState")
      .def("__init__",
           [](RecurrentState* self, uintptr_t recent, uintptr_t matrices, uintptr_t journal,
              int64_t rows, int64_t recent_size, int64_t matrices_size) {
             *self = {at<float>(recent), at<float>(matrices), at<float>(journal), rows,
                      recent_size,       matrices_size};
           });
  nb::class_<Span>(m, "Span")
      .def("__init__",
           [](Span* self, std::vector<LayerCache> caches, int64_t rows, int64_t start,
              int64_t tokens, int64_t outputs, std::vector<Rope> ropes, uintptr_t positions,
              uintptr_t mask) {
             new (self) Span{
                 std::move(caches),    rows,           start, tokens, outputs, std::move(ropes),
                 at<float>(positions), at<bool>(mask), {}};
           })
      .def("watch", [](Span& self, int64_t begin, int64_t end, uintptr_t found, int64_t heads) {
        self.watch = {
            {begin, end}, at<Attended>(found), self.outputs, int64_t(self.caches.size()) * heads};
      });
}

}  // namespace

void bind_model(nb::module_& m) {
  bind_span(m);
  nb::class_<ForwardPass>(m, "ForwardPass")
      .def(
          "__init__",
          [](ForwardPass* self, const Model& model, std::vector<Span> spans,
             std::vector<int64_t> token_ids, float threshold, bool is_observed, Floats out) {
            new (self) ForwardPass(model, std::move(spans), std::move(token_ids), threshold,
                                   is_observed, out.data());
          },
          "model"_a, "spans"_a, "token_ids"_a, "threshold"_a, "is_observed"_a, "out"_a.noconvert())
      // Returns None, or the span and the layer whose cache overflowed.
      .def(
          "run",
          [](ForwardPass& self, int stop, int threads,
             uintptr_t observed) -> std::optional<std::pair<size_t, int>> {
            const PoolScope pool(threads);
            if (self.run(stop, at<float>(observed))) return std::nullopt;
            return std::pair(self.batch().appended, self.layer());
          },
          without_gil)
      .def("set_caches", &ForwardPass::set_caches)
      .def(
          "hidden", [](const ForwardPass& self) { return view_of(self, self.batch().hidden); },
          nb::rv_policy::reference_internal)
      .def(
          "layer_inputs",
          [](const ForwardPass& self) { return view_of(self, self.batch().layer_inputs); },
          nb::rv_policy::reference_internal)
      .def("counts", [](const ForwardPass& self) {
        const Counts& counts = self.batch().counts;
        return std::tuple(counts.exact, counts.visible, counts.bytes);
      });
}

}  // namespace foveal

#include "bindings.h"
#include "experts.h"

namespace foveal {

void bind_offload(nb::module_& m) {
  // A supplier borrows it, and must not use it after returning.
  nb::class_<Mixture>(m, "Mixture")
      .def("tokens", &Mixture::tokens)
      .def("demand", &Mixture::demand)
      .def("add", &Mixture::add, without_gil);

  m.def(
      "add_supplied_experts",
      [](const Experts& shapes, const Supplier& supply, uintptr_t input, int64_t count,
         uintptr_t chosen, uintptr_t weights, int top_k, uintptr_t out) {
        Workspace memory;
        const Inputs inputs({shapes[0].gate, shapes[0].up}, count, memory);
        inputs.set_all(at<float>(input));
        Mixture mixture(shapes, inputs, {at<int64_t>(chosen), at<float>(weights), top_k},
                        at<float>(out));
        supply(&mixture);
      },
      without_gil);
  m.def("read_experts", read_experts, without_gil);
}

}  // namespace foveal

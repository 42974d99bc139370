// The Python bindings. They take addresses, since converting a tensor through DLPack costs more
// than a short attention call; foveal.ops checks every shape and keeps the memory alive.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "dispatch.h"
#include "ops.h"
#include "threads.h"

namespace nb = nanobind;
using namespace foveal;

namespace {

// Address, heads, tokens, and the strides of batch, head and token.
using View = std::tuple<uintptr_t, int64_t, int64_t, int64_t, int64_t, int64_t>;

template <class T>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

Tensor tensor(const View& view) {
  const auto [address, heads, tokens, batch_stride, head_stride, token_stride] = view;
  return {at<float>(address), heads, tokens, batch_stride, head_stride, token_stride};
}

}  // namespace

NB_MODULE(_native, m) {
  const auto without_gil = nb::call_guard<nb::gil_scoped_release>();

  m.attr("BLOCK") = kBlock;
  m.attr("DENSE_BEFORE") = kDenseBefore;
  m.attr("WIDTH_UNIT") = kWidthUnit;
  m.attr("MAX_WIDTH") = kMaxWidth;
  m.def("record_bytes", record_bytes);

  m.def("available_kernels", available_kernels);
  m.def("use_kernel", use_kernels);
  m.def("kernel", [] { return kernels().name; });
  m.def("borrow_threads", borrow_threads);

  nb::class_<Index>(m, "Index")
      .def("__init__", [](Index* self, uintptr_t pages, uintptr_t codes, int storage, int batch,
                          int kv_heads, int dim, int width) {
        *self = {
            at<uint8_t*>(pages), at<uint8_t>(codes), Storage(storage), batch, kv_heads, dim, width};
      });

  m.def(
      "append",
      [](const Index& index, int64_t length, View keys, View values) {
        return append(index, length, tensor(keys), tensor(values));
      },
      without_gil);
  m.def(
      "attention",
      [](const Index& index, int64_t length, uintptr_t mask, View query, float scale,
         float threshold, View out, uintptr_t exact) {
        const Counts counts = attention({index, length, at<bool>(mask)}, tensor(query), scale,
                                        threshold, tensor(out), at<bool>(exact));
        return std::pair(counts.exact, counts.visible);
      },
      without_gil);
  m.def(
      "search",
      [](const Index& index, int64_t length, uintptr_t mask, View query, double min_score,
         uintptr_t hits) {
        search({index, length, at<bool>(mask)}, tensor(query), min_score, at<bool>(hits));
      },
      without_gil);
}

// What the Python bindings share. They take addresses, since converting a tensor through DLPack
// costs more than a short attention call; foveal.ops checks every shape and keeps the memory alive.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "ops.h"

namespace nb = nanobind;

namespace foveal {

// Address, heads, tokens, and the strides of batch, head and token.
using View = std::tuple<uintptr_t, int64_t, int64_t, int64_t, int64_t, int64_t>;

template <class T>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

inline Tensor tensor(const View& view) {
  const auto [address, heads, tokens, batch_stride, head_stride, token_stride] = view;
  return {at<float>(address), heads, tokens, batch_stride, head_stride, token_stride};
}

constexpr nb::call_guard<nb::gil_scoped_release> without_gil;

void bind_blocks(nb::module_& m);
void bind_model(nb::module_& m);
void bind_offload(nb::module_& m);
void bind_pager(nb::module_& m);
void bind_rounding(nb::module_& m);

}  // namespace foveal

#include "pager.h"

#include "bindings.h"
#include "paged.h"

namespace foveal {

void bind_pager(nb::module_& m) {
  nb::exception<RowsError>(m, "RowsError",
                           nb::module_::import_("foveal.errors").attr("FovealError"));

  nb::class_<RowFile>(m, "RowFile").def(nb::init<int, std::string>());
  nb::class_<Pager>(m, "Pager")
      .def(nb::init<Index&, int64_t, int64_t, const RowFile&>())
      .def_static("bytes", Pager::bytes)
      .def("map_block",
           [](Pager& self, int64_t block, const RowFile& file, int64_t keys, int64_t values,
              int64_t head_stride) { self.map_block(block, {&file, keys, values, head_stride}); })
      .def(
          "write_block",
          [](Pager& self, int64_t block, uintptr_t page) {
            self.write_block(block, at<uint8_t>(page));
          },
          without_gil)
      .def(
          "read_block",
          [](Pager& self, int64_t block, uintptr_t page) {
            self.read_block(block, at<uint8_t>(page));
          },
          without_gil)
      .def("inherit", &Pager::inherit)
      .def("forget_all", &Pager::forget_all)
      .def("traffic", [](const Pager& self) {
        const Traffic t = self.traffic();
        return std::tuple(t.held, t.requested, t.missed, t.requests, t.bytes_read);
      });

  m.def(
      "request_forecast",
      [](const Index& index, int64_t length, View forecast) {
        request_forecast(index, length, tensor(forecast));
      },
      without_gil);
  m.def("request_recent", request_recent, without_gil);
}

}  // namespace foveal

#include "pager.h"

#include "bindings.h"
#include "paged.h"
#include "row_checksums.h"

namespace foveal {

void bind_pager(nb::module_& m) {
  nb::exception<RowsError>(m, "RowsError",
                           nb::module_::import_("foveal.errors").attr("FovealError"));

  // For Pythons without os.preadv. Returns the bytes read and the system's error, or 0.
  m.def(
      "read_at",
      [](os::File file, int64_t offset, int64_t bytes, uintptr_t out) {
        const os::Transfer moved = os::read(file, offset, bytes, at<void>(out));
        return std::pair(moved.bytes, moved.error);
      },
      without_gil);

  nb::class_<RowFile>(m, "RowFile").def(nb::init<os::File, std::string>());
  nb::class_<Pager>(m, "Pager")
      .def("__init__",
           [](Pager* self, Index& index, int64_t blocks, int64_t pages, const RowFile& spill,
              uintptr_t checksums) {
             new (self) Pager(index, blocks, pages, spill, at<uint32_t>(checksums));
           })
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
      "row_checksums",
      [](uintptr_t keys, uintptr_t values, int64_t count, int64_t row_bytes, uintptr_t out) {
        row_checksums(at<uint8_t>(keys), at<uint8_t>(values), count, row_bytes, at<uint32_t>(out));
      },
      without_gil);
  m.def(
      "request_forecast",
      [](const Index& index, int64_t length, View forecast) {
        request_forecast(index, length, tensor(forecast));
      },
      without_gil);
  m.def("request_recent", request_recent, without_gil);
}

}  // namespace foveal

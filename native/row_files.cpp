#include "row_files.h"

namespace foveal {
namespace {

// Calls move(done) until it has moved all the bytes.
template <class Move>
Outcome move_all(int64_t bytes, Move move) {
  for (int64_t done = 0; done < bytes;) {
    const os::Transfer moved = move(done);
    if (moved.error) return moved.error;
    if (moved.bytes == 0) return kCutShort;
    done += moved.bytes;
  }
  return 0;
}

}  // namespace

void throw_failure(const RowFile& file, Outcome outcome, const char* verb) {
  const std::string cause = outcome == kCutShort  ? "it has been cut short"
                            : outcome == kAltered ? "a row fails its checksum"
                                                  : os::describe(outcome);
  throw RowsError(std::string("cannot ") + verb + " " + file.name + ": " + cause);
}

Outcome read_at(const RowFile& file, int64_t offset, int64_t bytes, void* out) {
  return move_all(bytes, [&](int64_t done) {
    return os::read(file.handle, offset + done, bytes - done, static_cast<char*>(out) + done);
  });
}

Outcome write_at(const RowFile& file, int64_t offset, int64_t bytes, const void* data) {
  return move_all(bytes, [&](int64_t done) {
    return os::write(file.handle, offset + done, bytes - done,
                     static_cast<const char*>(data) + done);
  });
}

bool read_or_request(const RowFile& file, int64_t offset, int64_t bytes, void* out) {
  if (os::read_without_waiting(file.handle, offset, bytes, out)) return true;
  request(file, offset, bytes);
  return false;
}

void request(const RowFile& file, int64_t offset, int64_t bytes) {
  os::read_ahead(file.handle, offset, bytes);
}

}  // namespace foveal

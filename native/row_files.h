// Reading and writing exact rows in files. They are never mapped: a mapped file that shrinks kills
// the process, and the kernel would map sixteen pages for every row that is touched.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "system.h"

namespace foveal {

struct RowsError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The caller keeps the file open.
struct RowFile {
  os::File handle;
  std::string name;
};

// Where a block's rows lie. Each head's keys, and its values, are [kBlock][width].
struct Extent {
  const RowFile* file;
  int64_t keys, values, head_stride;
};

// 0, the system's error, or one of these.
using Outcome = int;
constexpr Outcome kCutShort = -1, kAltered = -2;

[[noreturn]] void throw_failure(const RowFile& file, Outcome outcome, const char* verb);

Outcome read_at(const RowFile& file, int64_t offset, int64_t bytes, void* out);
Outcome write_at(const RowFile& file, int64_t offset, int64_t bytes, const void* data);

// Reads what is in the page cache, or else starts to fetch it and returns false.
bool read_or_request(const RowFile& file, int64_t offset, int64_t bytes, void* out);

// Starts to fetch into the page cache, without waiting.
void request(const RowFile& file, int64_t offset, int64_t bytes);

}  // namespace foveal

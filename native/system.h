// Everything that the kernels ask of the operating system: Linux, macOS or Windows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace foveal::os {

int64_t process_id();

// Calls `restart` in each child that this process forks.
void after_fork(void (*restart)());

// Pages that go back to the system when they are unmapped. Throws std::bad_alloc.
void* map_memory(size_t bytes);
void unmap_memory(void* region, size_t bytes);

// A descriptor or, on Windows, a HANDLE: descriptors there belong to one copy of the C runtime.
using File = intptr_t;

// One read or write, which may stop short. Threads may share the file.
struct Transfer {
  int64_t bytes;  // 0 at the end of the file.
  int error;      // 0, or a positive code for `describe`.
};
Transfer read(File file, int64_t offset, int64_t bytes, void* out);
Transfer write(File file, int64_t offset, int64_t bytes, const void* data);
std::string describe(int error);

// False if that would wait for the disk, or if the system cannot tell.
bool read_without_waiting(File file, int64_t offset, int64_t bytes, void* out);

// Starts to fetch into the page cache, where the system can.
void read_ahead(File file, int64_t offset, int64_t bytes);

// Asks the system to save AMX's tiles for this process. False if it will not.
bool request_tiles();

// Arm's extensions, which only the system may look up.
bool has_dot_product();
bool has_i8mm();

}  // namespace foveal::os

#include "system.h"

#ifdef _WIN32
#define NOMINMAX
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>
#endif

#if defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#endif

#include <algorithm>
#include <cerrno>
#include <new>
#include <system_error>

namespace foveal::os {

constexpr int64_t kMaxTransfer = 1 << 30;  // macOS refuses 2 GB at once, and Windows 4 GB.

#ifdef _WIN32

int64_t process_id() { return GetCurrentProcessId(); }

void after_fork(void (*)()) {}

void* map_memory(size_t bytes) {
  void* region = VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  if (!region) throw std::bad_alloc();
  return region;
}

void unmap_memory(void* region, size_t) { VirtualFree(region, 0, MEM_RELEASE); }

template <class Call, class Data>
static Transfer transfer(Call call, File file, int64_t offset, int64_t bytes, Data data) {
  OVERLAPPED place{};
  place.Offset = DWORD(offset);
  place.OffsetHigh = DWORD(offset >> 32);
  DWORD moved = 0;
  if (call(HANDLE(file), data, DWORD(std::min(bytes, kMaxTransfer)), &moved, &place)) {
    return {moved, 0};
  }
  const DWORD error = GetLastError();
  return {0, error == ERROR_HANDLE_EOF ? 0 : int(error)};
}

Transfer read(File file, int64_t offset, int64_t bytes, void* out) {
  return transfer(ReadFile, file, offset, bytes, out);
}

Transfer write(File file, int64_t offset, int64_t bytes, const void* data) {
  return transfer(WriteFile, file, offset, bytes, data);
}

// Not std::system_category, whose words are in the local code page. Python takes only UTF-8.
std::string describe(int error) {
  wchar_t wide[256];
  char text[3 * 256];
  const DWORD flags =
      FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS | FORMAT_MESSAGE_MAX_WIDTH_MASK;
  const int length = FormatMessageW(flags, nullptr, error, 0, wide, 256, nullptr);
  const int size = WideCharToMultiByte(CP_UTF8, 0, wide, length, text, sizeof text, 0, 0);
  return std::string(text, size) + "(error " + std::to_string(error) + ")";
}

#else

int64_t process_id() { return getpid(); }

void after_fork(void (*restart)()) { pthread_atfork(nullptr, nullptr, restart); }

void* map_memory(size_t bytes) {
  void* region = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (region == MAP_FAILED) throw std::bad_alloc();
  return region;
}

void unmap_memory(void* region, size_t bytes) { munmap(region, bytes); }

template <class Call, class Data>
static Transfer transfer(Call call, File file, int64_t offset, int64_t bytes, Data data) {
  for (;;) {
    const int64_t moved = call(int(file), data, std::min(bytes, kMaxTransfer), offset);
    if (moved >= 0) return {moved, 0};
    if (errno != EINTR) return {0, errno};
  }
}

Transfer read(File file, int64_t offset, int64_t bytes, void* out) {
  return transfer(pread, file, offset, bytes, out);
}

Transfer write(File file, int64_t offset, int64_t bytes, const void* data) {
  return transfer(pwrite, file, offset, bytes, data);
}

std::string describe(int error) { return std::generic_category().message(error); }

#endif

#ifdef RWF_NOWAIT
bool read_without_waiting(File file, int64_t offset, int64_t bytes, void* out) {
  const iovec piece{out, size_t(bytes)};
  return preadv2(int(file), &piece, 1, offset, RWF_NOWAIT) == bytes;
}
#else
bool read_without_waiting(File, int64_t, int64_t, void*) { return false; }
#endif

#if defined(__APPLE__)
void read_ahead(File file, int64_t offset, int64_t bytes) {
  radvisory advice{offset, int(std::min(bytes, kMaxTransfer))};
  fcntl(int(file), F_RDADVISE, &advice);
}
#elif defined(POSIX_FADV_WILLNEED)
void read_ahead(File file, int64_t offset, int64_t bytes) {
  posix_fadvise(int(file), offset, bytes, POSIX_FADV_WILLNEED);
}
#else
void read_ahead(File, int64_t, int64_t) {}
#endif

bool request_tiles() {
#if defined(__linux__) && defined(__x86_64__)
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

#if defined(__APPLE__) && defined(__aarch64__)
bool has_dot_product() { return true; }  // Every Mac with an Arm processor has it.

bool has_i8mm() {
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_I8MM", &present, &size, nullptr, 0) == 0 && present;
}
#elif defined(__linux__) && defined(__aarch64__)
bool has_dot_product() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }

bool has_i8mm() {
  constexpr unsigned long kI8mm = 1 << 13;  // Older C libraries lack the name.
  return has_dot_product() && (getauxval(AT_HWCAP2) & kI8mm);
}
#else
bool has_dot_product() { return false; }
bool has_i8mm() { return false; }
#endif

}  // namespace foveal::os

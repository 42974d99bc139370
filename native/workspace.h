// Scratch memory for kernels. It is allocated before a parallel region, where failing is safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size) ((void)(address), (void)(size))
#define ASAN_UNPOISON_MEMORY_REGION(address, size) ((void)(address), (void)(size))
#endif

namespace foveal {

// Cuts aligned arrays from a region. Without a region, it only counts the bytes.
class Carver {
 public:
  Carver() = default;
  Carver(std::byte* region, size_t bytes) : region_(region) {
    ASAN_POISON_MEMORY_REGION(region, bytes);
  }

  template <class T>
  T* take(size_t count) {
    T* array = region_ ? reinterpret_cast<T*>(region_ + used_) : nullptr;
    if (array) ASAN_UNPOISON_MEMORY_REGION(array, count * sizeof(T));
    used_ += (count * sizeof(T) / 64 + 1) * 64;  // Always leaves a gap for the sanitiser to guard.
    return array;
  }

  size_t used() const { return used_; }

 private:
  std::byte* region_ = nullptr;
  size_t used_ = 0;
};

// A buffer that is reused from call to call, so that its pages fault in only once.
class Workspace {
 public:
  // Earlier contents are lost.
  std::byte* reserve(size_t bytes) {
    if (bytes > capacity_) {
      capacity_ = 0;
      lines_.reset();
      lines_.reset(new Line[(bytes + bytes / 4) / sizeof(Line) + 1]);
      capacity_ = bytes + bytes / 4;
    }
    return reinterpret_cast<std::byte*>(lines_.get());
  }

  float* floats(size_t count) { return reinterpret_cast<float*>(reserve(count * sizeof(float))); }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  std::unique_ptr<Line[]> lines_;
  size_t capacity_ = 0;
};

}  // namespace foveal

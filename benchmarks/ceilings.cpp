// The most that this machine can read and multiply. ceilings.py runs it.
//
// Usage: ceilings THREADS BYTES huge|small
// Each line of input gets one number:
//   read STREAMS AHEAD   bytes a second, in so many streams a thread, prefetching AHEAD bytes ahead
//   multiply             8-bit operations a second, from registers; a product and its sum are two

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#include <sys/syscall.h>
#else
#include <arm_neon.h>
#endif

namespace {

constexpr size_t kLine = 64;
constexpr size_t kHugePage = 2 << 20;
constexpr size_t kParts = 4;
constexpr int kSteps = 1 << 21;

// `dot` is the widest 8-bit product, and adds kProducts of them to `sum`. `keep` makes the compiler
// load a value that nothing uses.
#if defined(__AVX512BW__)
using Vector = __m512i;
#elif defined(__AVX2__)
using Vector = __m256i;
#elif defined(__aarch64__)
using Vector = int32x4_t;
#else
#error "needs AVX2 or NEON"
#endif

#if defined(__x86_64__)
constexpr int kSums = sizeof(Vector) == 64 ? 16 : 12;  // Enough to hide the latency.
constexpr int kProducts = sizeof(Vector);

void keep(Vector value) { asm volatile("" : : "v"(value)); }

Vector dot(Vector sum, Vector a, Vector b) {
  // In assembly, because GCC copies the sums around the intrinsics.
#if defined(__AVX512VNNI__)
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__AVXVNNI__)
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
  Vector pairs;
  asm volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
               : "+v"(sum), "=&v"(pairs)
               : "v"(a), "v"(b));
#endif
  return sum;
}
#else
constexpr int kSums = 24;

void keep(Vector value) { asm volatile("" : : "w"(value)); }

#if defined(__ARM_FEATURE_MATMUL_INT8)
constexpr int kProducts = 32;
#define INSTRUCTION "smmla %0.4s, %1.16b, %2.16b"
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr int kProducts = 16;
#define INSTRUCTION "sdot %0.4s, %1.16b, %2.16b"
#else
constexpr int kProducts = 8;
#define INSTRUCTION "smlal %0.8h, %1.8b, %2.8b"
#endif

Vector dot(Vector sum, Vector a, Vector b) {
  asm volatile(INSTRUCTION : "+w"(sum) : "w"(a), "w"(b));
  return sum;
}
#endif

// These return the operations or the bytes that they got through.
template <typename... Sums>  // Not an array, which GCC would store at each step.
double multiply_vectors(const char* data, Sums... sums) {
  const Vector* inputs = reinterpret_cast<const Vector*>(data);
  if constexpr (sizeof...(sums) < kSums) {
    return multiply_vectors(data, sums..., inputs[2 + sizeof...(sums)]);
  } else {
    const Vector a = inputs[0], b = inputs[1];
    for (int step = 0; step < kSteps; ++step) ((sums = dot(sums, a, b)), ...);
    return 2.0 * kProducts * kSums * kSteps;
  }
}

#if defined(__AMX_INT8__) && defined(__linux__)
double multiply(const char* data) {
  constexpr int kRequestPermission = 0x1023, kTileData = 18, kTileSteps = kSteps / 8;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData)) return multiply_vectors(data);
  struct alignas(64) {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } shapes;
  asm volatile("ldtilecfg %0" : : "m"(shapes));
  _tile_loadd(4, data, 64);
  _tile_loadd(5, data, 64);
  _tile_loadd(6, data, 64);
  _tile_loadd(7, data, 64);
  for (int step = 0; step < kTileSteps; ++step) {
    _tile_dpbssd(0, 4, 6);
    _tile_dpbssd(1, 4, 7);
    _tile_dpbssd(2, 5, 6);
    _tile_dpbssd(3, 5, 7);
  }
  _tile_release();
  return 2.0 * 16 * 16 * 64 * 4 * kTileSteps;
}
#else
double multiply(const char* data) { return multiply_vectors(data); }
#endif

double read_streams(const char* data, size_t bytes, size_t streams, size_t ahead) {
  // An odd number of lines apart, so that the streams fall in different cache sets.
  const size_t length = ((bytes / streams / kLine - 17) | 1) * kLine;
  for (size_t at = 0; at < length; at += kLine) {
    for (const char* line = data + at; line < data + streams * length; line += length) {
      if (ahead) __builtin_prefetch(line + ahead);
#pragma GCC unroll 4
      for (size_t part = 0; part < kLine; part += sizeof(Vector)) {
        keep(*reinterpret_cast<const Vector*>(line + part));
      }
    }
  }
  return static_cast<double>(streams * length);
}

// What all threads get through in a second.
template <typename Work>
double rate(size_t threads, Work work) {
  std::vector<double> done(threads);
  std::vector<std::thread> others;
  const auto start = std::chrono::steady_clock::now();
  for (size_t n = 1; n < threads; ++n) others.emplace_back([&, n] { done[n] = work(n); });
  double total = work(0);
  for (std::thread& other : others) other.join();
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  for (double amount : done) total += amount;
  return total / seconds.count();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  const size_t threads = std::stoul(argv[1]);
  const size_t share = (std::stoul(argv[2]) / kParts / threads / kHugePage + 1) * kHugePage;
  const size_t bytes = kParts * threads * share;
  char* memory = static_cast<char*>(std::aligned_alloc(kHugePage, bytes));
  if (!memory) return 1;
#if defined(__linux__)
  madvise(memory, bytes, std::strcmp(argv[3], "huge") ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
#endif
  auto* words = reinterpret_cast<uint64_t*>(memory);
  for (size_t i = 0; i < bytes / 8; ++i) words[i] = i * 0x9E3779B97F4A7C15;  // No two pages alike.

  for (std::string command; std::cin >> command;) {
    size_t streams = 0, ahead = 0;
    if (command == "read") std::cin >> streams >> ahead;
    // A virtual machine's memory can differ in speed from place to place, so the best part counts.
    double best = 0;
    for (size_t part = 0; part < kParts; ++part) {
      const auto work = [&](size_t n) {
        const char* own = memory + (part * threads + n) * share;
        return streams ? read_streams(own, share, streams, ahead) : multiply(own);
      };
      best = std::max(best, rate(threads, work));
    }
    std::cout << best << std::endl;
  }
}

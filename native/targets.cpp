#include "targets.h"

#ifdef FOVEAL_HAS_AVX2
#include <cpuid.h>
#endif

#include "system.h"

#define FOVEAL_DECLARE(target)     \
  namespace target {               \
  extern const Encoders kEncoders; \
  extern const Products kProducts; \
  }

namespace foveal {

FOVEAL_DECLARE(portable)
FOVEAL_DECLARE(avx2)
FOVEAL_DECLARE(avxvnni)
FOVEAL_DECLARE(avx512)
FOVEAL_DECLARE(avx512vnni)
FOVEAL_DECLARE(amx)
FOVEAL_DECLARE(amx_emulated)
FOVEAL_DECLARE(neon)
FOVEAL_DECLARE(i8mm)

namespace {

#ifdef FOVEAL_HAS_AVX2
// __builtin_cpu_supports would need a library that clang does not link on Windows.
struct Leaf {
  explicit Leaf(unsigned leaf, unsigned subleaf = 0) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;  // They stay so if the CPU has no such leaf.
};

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// Whether the system saves these sets of registers when it switches threads.
bool system_saves(unsigned sets) {
  if (!has_all(Leaf(1).ecx, bit_OSXSAVE)) return false;
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return has_all(low, sets);
}

bool has_avx2() {
  constexpr unsigned kXmmAndYmm = 0x06;
  return system_saves(kXmmAndYmm) && has_all(Leaf(1).ecx, bit_AVX | bit_FMA | bit_F16C) &&
         has_all(Leaf(7).ebx, bit_AVX2);
}

[[maybe_unused]] bool has_avxvnni() { return has_avx2() && has_all(Leaf(7, 1).eax, 1u << 4); }

[[maybe_unused]] bool has_avx512() {
  constexpr unsigned kMasksAndZmm = 0xE0;
  return has_avx2() && system_saves(kMasksAndZmm) &&
         has_all(Leaf(7).ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
}

[[maybe_unused]] bool has_avx512vnni() { return has_avx512() && has_all(Leaf(7).ecx, 1u << 11); }

[[maybe_unused]] bool has_amx() {
  constexpr unsigned kTilesAndInt8 = 3u << 24;
  return has_avx512vnni() && has_all(Leaf(7).edx, kTilesAndInt8) && os::request_tiles();
}
#endif

}  // namespace

std::vector<Kernels> supported_kernels() {
  std::vector<Kernels> found;
#ifdef FOVEAL_HAS_AMX
  if (has_amx()) found.push_back({avx2::kEncoders, amx::kProducts, "amx"});
#endif
#ifdef FOVEAL_HAS_AVX512VNNI
  if (has_avx512vnni()) found.push_back({avx2::kEncoders, avx512vnni::kProducts, "avx512vnni"});
#endif
#ifdef FOVEAL_HAS_AMX_EMULATED
  if (has_avx512vnni()) found.push_back({avx2::kEncoders, amx_emulated::kProducts, "amx_emulated"});
#endif
#ifdef FOVEAL_HAS_AVX512
  if (has_avx512()) found.push_back({avx2::kEncoders, avx512::kProducts, "avx512"});
#endif
#ifdef FOVEAL_HAS_AVXVNNI
  if (has_avxvnni()) found.push_back({avx2::kEncoders, avxvnni::kProducts, "avxvnni"});
#endif
#ifdef FOVEAL_HAS_AVX2
  if (has_avx2()) found.push_back({avx2::kEncoders, avx2::kProducts, "avx2"});
#endif
#ifdef FOVEAL_HAS_I8MM
  if (os::has_i8mm()) found.push_back({neon::kEncoders, i8mm::kProducts, "i8mm"});
#endif
#ifdef FOVEAL_HAS_NEON
  if (os::has_dot_product()) found.push_back({neon::kEncoders, neon::kProducts, "neon"});
#endif
  found.push_back({portable::kEncoders, portable::kProducts, "portable"});
  return found;
}

}  // namespace foveal

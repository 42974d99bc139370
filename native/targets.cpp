#include "targets.h"

#if defined(FOVEAL_HAS_AVX2)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(FOVEAL_HAS_NEON) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(FOVEAL_HAS_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif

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
// The builtin also asks whether the system saves the wide registers, but older compilers give it no
// name for F16C or AVX-VNNI.
bool has_avx2() {
  __builtin_cpu_init();
  unsigned eax, ebx, ecx, edx;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

[[maybe_unused]] bool has_avxvnni() {
  unsigned eax, ebx, ecx, edx;
  return has_avx2() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1u << 4);
}

[[maybe_unused]] bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl");
}

[[maybe_unused]] bool has_avx512vnni() {
  return has_avx512() && __builtin_cpu_supports("avx512vnni");
}

// Linux saves the tiles only for a process that has asked.
[[maybe_unused]] bool has_amx() {
#ifdef __linux__
  constexpr unsigned kTilesAndInt8 = 3u << 24;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return has_avx512vnni() && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
         (edx & kTilesAndInt8) == kTilesAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

#ifdef FOVEAL_HAS_NEON
bool has_dot_product() {
#if defined(__APPLE__)
  int present = 0;
  size_t size = sizeof present;
  // macOS 11 does not know the name, but every Mac that it runs on has the extension.
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &present, &size, nullptr, 0) != 0 || present;
#elif defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}

[[maybe_unused]] bool has_i8mm() {
#if defined(__APPLE__)
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_I8MM", &present, &size, nullptr, 0) == 0 && present;
#elif defined(__linux__)
  constexpr unsigned long kI8mm = 1 << 13;  // Older C libraries lack the name.
  return has_dot_product() && (getauxval(AT_HWCAP2) & kI8mm);
#else
  return false;
#endif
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
  if (has_i8mm()) found.push_back({neon::kEncoders, i8mm::kProducts, "i8mm"});
#endif
#ifdef FOVEAL_HAS_NEON
  if (has_dot_product()) found.push_back({neon::kEncoders, neon::kProducts, "neon"});
#endif
  found.push_back({portable::kEncoders, portable::kProducts, "portable"});
  return found;
}

}  // namespace foveal

#include "targets.h"

#if defined(FOVEAL_HAS_AVX2)
#include <cpuid.h>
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
FOVEAL_DECLARE(neon)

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
#endif

}  // namespace

std::vector<Kernels> supported_kernels() {
  std::vector<Kernels> found;
#ifdef FOVEAL_HAS_AVX512VNNI
  if (has_avx512() && __builtin_cpu_supports("avx512vnni")) {
    found.push_back({avx2::kEncoders, avx512vnni::kProducts, "avx512vnni"});
  }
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
#ifdef FOVEAL_HAS_NEON
  if (has_dot_product()) found.push_back({neon::kEncoders, neon::kProducts, "neon"});
#endif
  found.push_back({portable::kEncoders, portable::kProducts, "portable"});
  return found;
}

}  // namespace foveal

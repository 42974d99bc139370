#include "dispatch.h"

#include <atomic>
#include <stdexcept>

#ifdef FOVEAL_HAS_AVX2
#include <cpuid.h>
#endif

namespace foveal {

namespace portable {
extern const Encoders kEncoders;
extern const Products kProducts;
}  // namespace portable

namespace avx2 {
extern const Encoders kEncoders;
extern const Products kProducts;
}  // namespace avx2

namespace avx512 {
extern const Products kProducts;
}

namespace {

std::vector<Kernels> supported() {
  std::vector<Kernels> found;
#ifdef FOVEAL_HAS_AVX2
  __builtin_cpu_init();
  unsigned eax, ebx, ecx, edx;  // Older compilers have no name for F16C.
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      found.push_back({avx2::kEncoders, avx512::kProducts, "avx512"});
    }
    found.push_back({avx2::kEncoders, avx2::kProducts, "avx2"});
  }
#endif
  found.push_back({portable::kEncoders, portable::kProducts, "portable"});
  return found;
}

const std::vector<Kernels> kSupported = supported();
std::atomic<const Kernels*> active{&kSupported.front()};

}  // namespace

std::vector<std::string> available_kernels() {
  std::vector<std::string> names;
  for (const Kernels& candidate : kSupported) names.push_back(candidate.name);
  return names;
}

void use_kernels(const std::string& name) {
  std::string names;
  for (const Kernels& candidate : kSupported) {
    if (name == candidate.name) {
      active = &candidate;
      return;
    }
    names += (names.empty() ? "" : ", ") + std::string(candidate.name);
  }
  throw std::invalid_argument("no kernel named '" + name + "' runs on this CPU; choose from " +
                              names);
}

const Kernels& kernels() { return *active; }

}  // namespace foveal

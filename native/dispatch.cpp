#include "dispatch.h"

#include <atomic>
#include <stdexcept>

#ifdef FOVEAL_HAS_AVX2
#include <cpuid.h>
#endif

namespace foveal {

namespace portable {
extern const Kernels kKernels;
}

namespace avx2 {
extern const Kernels kKernels;
}

namespace {

std::vector<const Kernels*> supported() {
  std::vector<const Kernels*> found;
#ifdef FOVEAL_HAS_AVX2
  __builtin_cpu_init();
  unsigned eax, ebx, ecx, edx;  // Older compilers have no name for F16C.
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    found.push_back(&avx2::kKernels);
  }
#endif
  found.push_back(&portable::kKernels);
  return found;
}

std::atomic<const Kernels*> active{supported().front()};

}  // namespace

std::vector<std::string> available_kernels() {
  std::vector<std::string> names;
  for (const Kernels* candidate : supported()) names.push_back(candidate->name);
  return names;
}

void use_kernels(const std::string& name) {
  std::string names;
  for (const Kernels* candidate : supported()) {
    if (name == candidate->name) {
      active = candidate;
      return;
    }
    names += (names.empty() ? "" : ", ") + std::string(candidate->name);
  }
  throw std::invalid_argument("no kernel named '" + name + "' runs on this CPU; choose from " +
                              names);
}

const Kernels& kernels() { return *active; }

}  // namespace foveal

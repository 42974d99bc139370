#include "dispatch.h"

#include <atomic>
#include <stdexcept>

#include "self_test.h"
#include "targets.h"

namespace foveal {
namespace {

const std::vector<Kernels> kSupported = supported_kernels();
const Kernels& kPortable = kSupported.back();
std::atomic<const Kernels*> active{&kPortable};

// Returns what is wrong with the candidate, or else uses it and returns nothing.
std::string try_to_use(const Kernels& candidate) {
  const char* entry = &candidate == &kPortable ? nullptr : first_fault(candidate, kPortable);
  if (entry) {
    return std::string("the ") + candidate.name + " kernel failed its self-test on this CPU (`" +
           entry + "` disagrees with the portable kernel)";
  }
  active = &candidate;
  return {};
}

}  // namespace

std::vector<std::string> available_kernels() {
  std::vector<std::string> names;
  for (const Kernels& candidate : kSupported) names.push_back(candidate.name);
  return names;
}

void use_kernels(const std::string& name) {
  std::string fault = "no kernel named '" + name + "' runs on this CPU", others;
  for (const Kernels& candidate : kSupported) {
    if (name != candidate.name) {
      others += (others.empty() ? "" : ", ") + std::string(candidate.name);
    } else if ((fault = try_to_use(candidate)).empty()) {
      return;
    }
  }
  throw std::invalid_argument(fault + "; choose from " + others);
}

std::vector<std::string> use_best_kernels() {
  std::vector<std::string> faults;
  for (const Kernels& candidate : kSupported) {
    const std::string fault = try_to_use(candidate);
    if (fault.empty()) break;
    faults.push_back(fault);
  }
  return faults;
}

const Kernels& kernels() { return *active; }

}  // namespace foveal

#include "threads.h"

namespace foveal {
namespace {

// From PyTorch's stable C interface, torch/csrc/stable/c/shim.h.
using RangeBody = void (*)(int64_t begin, int64_t end, void* context);
int32_t (*torch_parallel_for)(int64_t begin, int64_t end, int64_t grain, RangeBody, void* context);
int32_t (*torch_get_num_threads)(uint32_t* count);

}  // namespace

void borrow_threads(uintptr_t parallel_for, uintptr_t get_num_threads) {
  torch_parallel_for = reinterpret_cast<decltype(torch_parallel_for)>(parallel_for);
  torch_get_num_threads = reinterpret_cast<decltype(torch_get_num_threads)>(get_num_threads);
}

int thread_count() {
  uint32_t count = 1;
  if (torch_get_num_threads) torch_get_num_threads(&count);
  return int(count);
}

void run_workers(int workers, void (*work)(int, void*), void* context) {
  auto run = [&](int64_t begin, int64_t end) {
    for (int64_t worker = begin; worker < end; ++worker) work(int(worker), context);
  };
  if (workers <= 1 || !torch_parallel_for) return run(0, workers);
  torch_parallel_for(
      0, workers, 1,
      [](int64_t begin, int64_t end, void* p) { (*static_cast<decltype(run)*>(p))(begin, end); },
      &run);
}

}  // namespace foveal

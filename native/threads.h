// Runs tasks on PyTorch's own threads, since a second pool would fight it for the cores.
#pragma once

#include <atomic>
#include <cstdint>

namespace foveal {

// Takes the addresses of torch_parallel_for and torch_get_num_threads. Until then, all work runs
// on the calling thread.
void borrow_threads(uintptr_t parallel_for, uintptr_t get_num_threads);

int thread_count();

// Calls work(worker, context) once for each worker, in parallel.
void run_workers(int workers, void (*work)(int worker, void* context), void* context);

// Calls body(task, worker) for each task, with worker < threads. The body must not throw.
template <class Body>
void parallel_for(int64_t tasks, int threads, Body body) {
  // PyTorch divides a range evenly, but tasks differ in length, so workers draw them one by one.
  std::atomic<int64_t> next{0};
  auto drain = [&](int worker) {
    for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
      body(task, worker);
    }
  };
  run_workers(
      tasks < threads ? int(tasks) : threads,
      [](int worker, void* context) { (*static_cast<decltype(drain)*>(context))(worker); }, &drain);
}

}  // namespace foveal

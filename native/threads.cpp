#include "threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <optional>
#include <utility>

#include "pool.h"

namespace foveal {
namespace {

// From PyTorch's stable C interface, torch/csrc/stable/c/shim.h.
using RangeBody = void (*)(int64_t begin, int64_t end, void* context);
int32_t (*torch_parallel_for)(int64_t begin, int64_t end, int64_t grain, RangeBody, void* context);
int32_t (*torch_get_num_threads)(uint32_t* count);

thread_local int scope_threads = 0;

struct Trace {
  using Clock = std::chrono::steady_clock;

  double lap() {
    const Clock::time_point before = std::exchange(mark, Clock::now());
    return std::chrono::duration<double>(mark - before).count();
  }

  // Backwards, so that no task profits from the one before it, which another core would be running.
  void run(int64_t tasks, TaskBody body) {
    regions.push_back({lap()});
    std::vector<double> seconds(tasks);
    lap();
    for (int64_t task = tasks; task--; seconds[task] = lap()) body(task, 0);
    regions.push_back(std::move(seconds));
  }

  std::vector<std::vector<double>> regions;
  Clock::time_point mark = Clock::now();
};

thread_local std::optional<Trace> trace;

void run_on_torch(int64_t tasks, int threads, TaskBody body) {
  // PyTorch divides a range evenly, but tasks differ in length, so workers draw them one by one.
  std::atomic<int64_t> next{0};
  auto drain = [&](int worker) {
    for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
      body(task, worker);
    }
  };
  if (!torch_parallel_for) return drain(0);
  torch_parallel_for(
      0, std::min<int64_t>(tasks, threads), 1,
      [](int64_t first, int64_t, void* p) { (*static_cast<decltype(drain)*>(p))(int(first)); },
      &drain);
}

}  // namespace

void borrow_threads(uintptr_t parallel_for, uintptr_t get_num_threads) {
  torch_parallel_for = reinterpret_cast<decltype(torch_parallel_for)>(parallel_for);
  torch_get_num_threads = reinterpret_cast<decltype(torch_get_num_threads)>(get_num_threads);
}

PoolScope::PoolScope(int threads) : outer_threads_(scope_threads) {
  scope_threads = std::clamp(threads, 0, kMaxPoolThreads);
}

PoolScope::~PoolScope() { scope_threads = outer_threads_; }

int thread_count() {
  if (scope_threads) return scope_threads;
  uint32_t count = 1;
  if (torch_get_num_threads) torch_get_num_threads(&count);
  return int(count);
}

void start_trace() { trace.emplace(); }

std::vector<std::vector<double>> stop_trace() {
  Trace ended = std::exchange(trace, std::nullopt).value();
  ended.regions.push_back({ended.lap()});
  return ended.regions;
}

void run_tasks(int64_t tasks, int threads, TaskBody body) {
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  auto guarded = [&failed, &failure, body](int64_t task, int worker) {
    if (failed.load(std::memory_order_relaxed)) return;
    try {
      body(task, worker);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  if (trace) {
    trace->run(tasks, TaskBody(&guarded));
  } else if (scope_threads) {
    run_on_pool(tasks, std::min(threads, scope_threads), TaskBody(&guarded));
  } else {
    run_on_torch(tasks, threads, TaskBody(&guarded));
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace foveal

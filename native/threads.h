// Runs tasks in parallel: on Foveal's own pool inside a PoolScope, and otherwise on PyTorch's
// threads, which would spin against the pool's between calls on tensors.
#pragma once

#include <cstdint>
#include <vector>

namespace foveal {

// Takes the addresses of torch_parallel_for and torch_get_num_threads. Until then, all work outside
// a PoolScope runs on the calling thread.
void borrow_threads(uintptr_t parallel_for, uintptr_t get_num_threads);

// While it lives, the thread that made it runs its tasks on the pool, with `threads` threads,
// itself included. With 0, it runs them on PyTorch's threads. Scopes may nest.
class PoolScope {
 public:
  explicit PoolScope(int threads);
  PoolScope(const PoolScope&) = delete;
  PoolScope& operator=(const PoolScope&) = delete;
  ~PoolScope();

 private:
  const int outer_threads_;
};

// The count of the calling thread's innermost PoolScope, or else PyTorch's.
int thread_count();

// Until `stop_trace`, the calling thread runs all of its tasks itself, and times them.
void start_trace();

// The seconds of each region's tasks. The work before, between and after them is a region of one.
std::vector<std::vector<double>> stop_trace();

// A reference to a callable body(task, worker), without its type.
class TaskBody {
 public:
  TaskBody() = default;

  template <class Body>
  explicit TaskBody(Body* body)
      : body_(body),
        call_([](void* p, int64_t task, int worker) { (*static_cast<Body*>(p))(task, worker); }) {}

  void operator()(int64_t task, int worker) const { call_(body_, task, worker); }

 private:
  void* body_ = nullptr;
  void (*call_)(void* body, int64_t task, int worker) = nullptr;
};

void run_tasks(int64_t tasks, int threads, TaskBody body);

// Calls body(task, worker) once for each task, and returns when all are done. Tasks start in rising
// order, and none may wait for another. `worker` is below `threads`, even if the tasks are fewer,
// and no two tasks that run at once share it. If a task throws, those not yet started are skipped,
// and the caller gets the first exception once the others have ended.
template <class Body>
void parallel_for(int64_t tasks, int threads, Body body) {
  if (tasks <= 1 || threads <= 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  run_tasks(tasks, threads, TaskBody(&body));
}

}  // namespace foveal

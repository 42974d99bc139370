// A region is one call's tasks. Its caller stores the body, publishes a claim word that holds the
// number of tasks and the next one to take, and takes tasks like any worker. A worker reads the
// body only after it has claimed a task, and the region cannot end before that task does. So a late
// worker finds nothing or joins the current region, and never sees a body that is gone.
#include "pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "system.h"

namespace foveal {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// How long a caller spins for the last tasks. A longer wait suggests that their worker has no core,
// and a sleeping caller frees one.
constexpr auto kCallerSpin = 50us;
// An idle worker spins only briefly, since it may share a core with the caller. It then yields
// through the gap between two steps, where sleeping would add a wake-up to each.
constexpr auto kWorkerSpin = 5us;
constexpr auto kWorkerYield = 1ms;

constexpr int kCacheLine = 128;  // Apple's size, and the pair of lines that x86 fetches together.

void relax_core() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // Most Arm cores treat `yield` as no instruction at all.
#endif
}

// Calls pause() until ready() holds or `limit` has passed. Returns whether it holds.
template <class Ready, class Pause>
bool poll(Ready ready, Pause pause, Clock::duration limit) {
  if (ready()) return true;
  for (const auto deadline = Clock::now() + limit; Clock::now() < deadline;) {
    pause();
    if (ready()) return true;
  }
  return false;
}

// C++17 has none, and macOS lacks POSIX's.
class Semaphore {
 public:
  void post() {
    {
      const std::lock_guard lock(mutex_);
      ++count_;
    }
    posted_.notify_one();
  }

  void wait() {
    std::unique_lock lock(mutex_);
    posted_.wait(lock, [&] { return count_ > 0; });
    --count_;
  }

 private:
  std::mutex mutex_;
  std::condition_variable posted_;
  int count_ = 0;
};

// A claim word has the number of tasks in its high half, and the next task in its low half.
bool has_task(uint64_t word) { return uint32_t(word) < word >> 32; }

class Pool {
 public:
  void run(int64_t tasks, int threads, TaskBody body) {
    if (threads == 1 || taken_.exchange(true, std::memory_order_acquire)) {
      for (int64_t task = 0; task < tasks; ++task) body(task, 0);
      return;
    }
    const int wanted = start_workers(int(std::min<int64_t>(tasks, threads)));
    body_ = body;
    unfinished_.store(tasks + 1, std::memory_order_relaxed);
    if (threads_ != threads) threads_ = threads;
    claims_[threads] = uint64_t(tasks) << 32;
    for (int number = 1; number < wanted; ++number) wake(*workers_[number]);

    const int64_t own = run_claimed(claims_[threads], 0) + 1;
    const bool finished = poll([&] { return unfinished_ == own; }, relax_core, kCallerSpin);
    if (!finished && unfinished_.fetch_sub(own) != own) finished_.wait();
    taken_.store(false, std::memory_order_release);
  }

 private:
  struct alignas(kCacheLine) Worker {
    std::atomic<bool> asleep{false};  // Whoever else clears it must post `alarm`.
    Semaphore alarm;
  };

  // Returns how many of the `wanted` threads exist, the caller included.
  int start_workers(int wanted) {
    try {
      for (; started_ < wanted; ++started_) {
        auto worker = std::make_unique<Worker>();
        std::thread(&Pool::serve, this, std::ref(*worker), started_).detach();
        workers_[started_] = worker.release();
      }
    } catch (const std::exception&) {
      return started_;  // The system is out of threads or memory, and fewer give the same results.
    }
    return wanted;
  }

  static void wake(Worker& worker) {
    if (worker.asleep && worker.asleep.exchange(false)) worker.alarm.post();
  }

  // Claims and runs tasks until none is left. Returns how many it ran.
  int64_t run_claimed(std::atomic<uint64_t>& claim, int number) const {
    for (int64_t done = 0;; ++done) {
      const uint64_t word = claim.fetch_add(1, std::memory_order_acquire);
      if (!has_task(word)) return done;
      body_(uint32_t(word), number);
    }
  }

  [[noreturn]] void serve(Worker& worker, int number) {
    const PoolScope alone(1);  // A task's own parallel_for must not reach PyTorch's threads.
    // Allocates the thread's exception state now. glibc aborts if a first throw cannot do so.
    [[maybe_unused]] const volatile int uncaught = std::uncaught_exceptions();
    int threads = 0;
    const auto has_work = [&] {
      return number < (threads = threads_) && has_task(claims_[threads]);
    };
    for (;;) {
      if (poll(has_work, relax_core, kWorkerSpin) ||
          poll(has_work, std::this_thread::yield, kWorkerYield)) {
        const int64_t done = run_claimed(claims_[threads], number);
        if (done && unfinished_.fetch_sub(done) == done) finished_.post();
      } else {
        // Looking again after raising the flag catches a region whose caller missed the flag.
        worker.asleep = true;
        if (!has_work() || !worker.asleep.exchange(false)) worker.alarm.wait();
      }
    }
  }

  // The caller that set `taken_` owns the next two. A mutex would not do, since a task on that
  // caller's thread may try to take the pool again.
  std::atomic<bool> taken_{false};
  int started_ = 1;  // The caller is number 0.
  Worker* workers_[kMaxPoolThreads] = {};

  alignas(kCacheLine) TaskBody body_{};
  alignas(kCacheLine) std::atomic<int> threads_{0};  // Of the latest region.
  // One word for each thread count, so that a late worker cannot join a region that has no scratch
  // memory for its number.
  alignas(kCacheLine) std::atomic<uint64_t> claims_[kMaxPoolThreads + 1] = {};
  // Tasks not yet reported done, plus one for the caller. The caller reports only when it goes to
  // sleep, so a worker that brings this to 0 must post `finished_`.
  alignas(kCacheLine) std::atomic<int64_t> unfinished_{0};
  alignas(kCacheLine) Semaphore finished_;
};

// No pool is ever destroyed, since its workers may still run while the process exits.
Pool* pool = new Pool;

// A forked child has none of the workers, and may have inherited a lock that is held.
[[maybe_unused]] const bool kRestarts = (os::after_fork([] { pool = new Pool; }), true);

}  // namespace

void run_on_pool(int64_t tasks, int threads, TaskBody body) { pool->run(tasks, threads, body); }

}  // namespace foveal

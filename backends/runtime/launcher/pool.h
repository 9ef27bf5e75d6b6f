// The threads that run a CPU kernel together.
#pragma once

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>

namespace hlo {

// Its callers share out the work through `claimed`, so any one of them alone would finish it.
using KernelFunction = void (*)(void* const* arguments, int64_t worker, int64_t* claimed);

class Pool {
 public:
  // Runs a kernel on at most `workers` threads. While another call has the threads, this one runs alone.
  static void run(KernelFunction function, void* const* arguments, int64_t workers) {
    if (workers > 1) {
      Pool& pool = get();
      std::unique_lock<std::mutex> turn(pool.turn_, std::try_to_lock);
      if (turn && pool.threads_ > 1) return pool.share(function, arguments, workers);
    }
    int64_t claimed = 0;
    function(arguments, 0, &claimed);
  }

 private:
  // Kernels follow each other closely, and waking a sleeping thread costs more than a small one takes.
  static constexpr std::chrono::microseconds kSpin{200};
  static constexpr int64_t kClosed = INT64_MIN / 2;

  static Pool& get() {
    // Never destroyed, as its threads run until the process ends. A forked child has none, so it starts afresh.
    static Pool* pool = (pthread_atfork(nullptr, nullptr, [] { pool = new Pool; }), new Pool);
    return *pool;
  }

  static int usable_cores() {
#ifdef __linux__
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
    return std::max(1u, std::thread::hardware_concurrency());
  }

  void share(KernelFunction function, void* const* arguments, int64_t workers) {
    for (; started_ < std::min<int64_t>(threads_, workers); ++started_) {
      std::thread([this, worker = started_] { serve(worker); }).detach();
    }
    function_ = function;
    arguments_ = arguments;
    workers_ = workers;
    claimed_ = 0;
    helpers_ -= kClosed;
    ++generation_;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    function(arguments, 0, &claimed_);
    // Wait only for threads that joined in: one that the system has not scheduled holds nothing up.
    for (int64_t none = 0; !helpers_.compare_exchange_weak(none, kClosed); none = 0) std::this_thread::yield();
  }

  void serve(int64_t worker) {
    for (uint64_t seen = 0;;) {
      wait_for_work(seen);
      seen = generation_;
      int64_t helpers = helpers_;
      while (helpers >= 0 && !helpers_.compare_exchange_weak(helpers, helpers + 1)) {
      }
      if (helpers >= 0) {
        if (worker < workers_) function_(arguments_, worker, &claimed_);
        --helpers_;
      }
    }
  }

  void wait_for_work(uint64_t seen) {
    auto deadline = std::chrono::steady_clock::now() + kSpin;
    while (std::chrono::steady_clock::now() < deadline) {
      if (generation_ != seen) return;
      std::this_thread::yield();
    }
    std::unique_lock<std::mutex> lock(sleep_);
    ++sleepers_;
    wake_.wait(lock, [&] { return generation_ != seen; });
    --sleepers_;
  }

  const int threads_ = usable_cores();
  int started_ = 1;  // the caller is one of the threads
  std::mutex turn_, sleep_;
  std::condition_variable wake_;
  std::atomic<uint64_t> generation_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<int64_t> helpers_{kClosed};  // threads inside the current kernel, or `kClosed` between kernels
  KernelFunction function_ = nullptr;
  void* const* arguments_ = nullptr;
  int64_t workers_ = 0;
  alignas(64) int64_t claimed_ = 0;
};

}  // namespace hlo

// The threads that a machine's kernels run on: OpenMP's, or a pool of its own.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "kernels.h"

namespace headrace {

using Clock = std::chrono::steady_clock;

// Longer than a task takes, unless its thread has lost its core. Sleeping then offers it ours.
constexpr std::chrono::microseconds kSpin{200};

// Spins, and then sleeps, until `ready` accepts the word's value, which it returns.
template <class Ready>
uint32_t wait_until(const std::atomic<uint32_t>& word, Ready ready, Clock::duration spin = kSpin) {
  uint32_t seen = word.load();
  if (ready(seen)) return seen;
  const auto patience = Clock::now() + spin;
  for (uint32_t polls = 1; !ready(seen = word.load()); polls++) {
    if (polls % 64 == 0 && Clock::now() > patience) word.wait(seen);
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // `yield` does nothing on a core with one thread
#endif
  }
  return seen;
}

class ThreadPool {
 public:
  using Job = std::function<void(int thread)>;

  static const bool kHasOpenMp;

  // The size counts the thread that calls `run`.
  ThreadPool(int size, bool openmp);
  ~ThreadPool();

  // Runs job(0) here, and job(i) on each other thread that wakes before that has returned.
  void run(const Job&);

  const int size;

 private:
  static constexpr int64_t kClosed = -1;

  void serve(int thread);
  void stop();

  const bool openmp_;
  std::vector<std::thread> threads_;
  std::mutex running_;
  std::atomic<bool> stopping_ = false;
  const Job* job_ = nullptr;
  std::atomic<int64_t> open_ = kClosed;  // the number of the job that threads may still join
  alignas(2 * kCacheLine) std::atomic<uint32_t> started_ = 0;  // jobs so far
  alignas(2 * kCacheLine) std::atomic<uint32_t> busy_ = 0;     // threads that may hold `job_`
};

}  // namespace headrace

#include "thread_pool.h"

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __APPLE__
#include <pthread/qos.h>
#endif

#include "check.h"

namespace headrace {

// Longer than the pause between two steps, as OpenMP's is. A thread that slept through it could
// be woken on the caller's own core.
constexpr std::chrono::milliseconds kIdleSpin{5};

#ifdef _OPENMP
const bool ThreadPool::kHasOpenMp = true;
#else
const bool ThreadPool::kHasOpenMp = false;
#endif

ThreadPool::ThreadPool(int size, bool openmp) : size(size), openmp_(openmp) {
  require(size > 0, "there must be at least one thread");
  require(kHasOpenMp || !openmp, "the kernels were built without OpenMP");
  try {
    for (int i = 1; i < size && !openmp_; i++) threads_.emplace_back(&ThreadPool::serve, this, i);
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  started_++;
  started_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::run(const Job& job) {
#ifdef _OPENMP
  if (openmp_) {
#pragma omp parallel num_threads(size)
    job(omp_get_thread_num());
    return;
  }
#endif
  const std::lock_guard lock(running_);
  job_ = &job;
  open_ = started_ + 1;
  started_++;
  started_.notify_all();
  job(0);
  // A thread counts itself as busy before it looks, so it is awaited or finds the job closed.
  open_ = kClosed;
  wait_until(busy_, [](uint32_t busy) { return busy == 0; });
}

void ThreadPool::serve(int thread) {
#ifdef __APPLE__
  // macOS has no affinity. A thread's class decides whether it gets a performance core.
  pthread_set_qos_class_self_np(QOS_CLASS_USER_INITIATED, 0);
#endif
  for (uint32_t served = 0;;) {
    served = wait_until(
        started_, [=](uint32_t started) { return started != served; }, kIdleSpin);
    if (stopping_) return;
    busy_++;
    if (open_ == served) (*job_)(thread);
    if (--busy_ == 0) busy_.notify_one();
  }
}

}  // namespace headrace

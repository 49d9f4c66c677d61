// Threads that go through the same phases together, sharing each phase's tasks.
//
// A phase ends when its tasks are done, not when every thread has arrived. A thread that wakes
// late, or loses its core between tasks, holds nobody up: the others take its share.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "thread_pool.h"

namespace headrace {

// Tasks are numbered on from phase to phase, so no counter is ever reset.
struct Team {
  struct alignas(2 * kCacheLine) Cursor {
    std::atomic<int64_t> next{0};
  };

  explicit Team(int threads) : cursors(threads) {}

  std::vector<Cursor> cursors;  // through each thread's share
  alignas(2 * kCacheLine) std::atomic<uint32_t> done{0};
};

class Worker {
 public:
  Worker(Team& team, int index) : index(index), threads(int(team.cursors.size())), team_(team) {}

  // Runs task(0) to task(count - 1), once each across the team, and returns when all have ended.
  // A thread's own share is consecutive, so that it reads weights without jumps.
  template <class Task>
  void share(int64_t count, Task task) {
    const int64_t base = total_;
    total_ += count;
    for (int i = 0; i < threads && !finished(team_.done.load()); i++) {
      const int owner = (index + i) % threads;
      const int64_t first = base + share_start(count, owner);
      const int64_t end = base + share_start(count, owner + 1);
      uint32_t ran = 0;
      for (int64_t next; (next = claim(owner, first, end)) < end; ran++) task(next - base);
      if (ran && finished(team_.done += ran)) team_.done.notify_all();
    }
    wait();
  }

  int64_t share_start(int64_t count, int owner) const {
    return (count * owner + threads - 1) / threads;
  }

  // Weights that this thread will want soon, and fetches whenever it would otherwise just wait.
  void expect(const char* from, size_t bytes_of_each, int streams, size_t stream_bytes) {
    expected_ = from, expected_end_ = from + bytes_of_each;
    streams_ = streams, stream_bytes_ = stream_bytes;
  }

  const int index, threads;

 private:
  bool finished(uint32_t done) const { return int32_t(done - uint32_t(total_)) >= 0; }

  int64_t claim(int owner, int64_t first, int64_t end) {
    auto& cursor = team_.cursors[owner].next;
    for (int64_t seen = cursor.load(std::memory_order_relaxed);;) {
      const int64_t next = seen > first ? seen : first;
      if (next >= end || cursor.compare_exchange_weak(seen, next + 1, std::memory_order_relaxed))
        return next;
    }
  }

  void wait() {
    for (; expected_ < expected_end_ && !finished(team_.done.load()); expected_ += kCacheLine)
      for (int stream = 0; stream < streams_; stream++)
        __builtin_prefetch(expected_ + stream * stream_bytes_, 0, 2);
    wait_until(team_.done, [&](uint32_t done) { return finished(done); });
  }

  Team& team_;
  int64_t total_ = 0;
  const char *expected_ = nullptr, *expected_end_ = nullptr;
  int streams_ = 0;
  size_t stream_bytes_ = 0;
};

// Runs body(worker) on the pool's threads, or on this one alone. It must not throw.
template <class Body>
void run_team(ThreadPool& pool, bool parallel, Body body) {
  Team team(parallel ? pool.size : 1);
  const auto work = [&](int thread) {
    Worker worker(team, thread);
    body(worker);
  };
  team.cursors.size() > 1 ? pool.run(work) : work(0);
}

}  // namespace headrace

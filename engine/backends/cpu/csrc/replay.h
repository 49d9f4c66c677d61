// Runs a program for one step: one parallel region, in which each operation is a few phases of
// tasks.
#pragma once

#include <algorithm>
#include <utility>

#include "program.h"
#include "team.h"
#include "weights.h"

namespace headrace {

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

class Replay {
 public:
  // Plans every operation, and lays out the scratch memory. The machine must be locked.
  Replay(const Program&, const std::vector<Matrix>& arrays, const Batches&);

  void run();

  Rows rows_of(int value) const;

  // Throws unless there is such a cache group, with a token for each row.
  const Batch& batch(int group = 0) const;

  // These four are for `Operation::plan`. Scratch memory is good until the operation ends.
  size_t reserve(size_t bytes);  // returns an offset for `Thread::shared`
  void reserve_for_each_thread(size_t bytes);
  void add_work(size_t multiply_adds) { work_ += multiply_adds; }
  void will_read(const Weights& weights) { weights_.push_back(&weights); }

  Machine& machine;
  const int rows;

 private:
  friend class Thread;

  const Program& program_;
  const std::vector<Matrix>& arrays_;
  const Batches& batches_;
  std::vector<const Weights*> weights_;  // in the order of their use
  size_t work_ = 0, reserved_ = 0, own_bytes_ = 0;
  float* values_;
  char *shared_, *own_;
  alignas(kCacheLine) Clock::time_point lap_;
};

// One thread's way through a replay.
class Thread {
 public:
  Thread(Replay& replay, Worker& worker)
      : replay(replay), worker(worker), kernels(replay.machine.kernels) {}

  void run();

  Rows rows_of(int value) const { return replay.rows_of(value); }

  template <class T = char>
  T* shared(size_t offset) const {
    return reinterpret_cast<T*>(replay.shared_ + offset);
  }

  template <class T = char>
  T* own() const {
    return reinterpret_cast<T*>(replay.own_ + worker.index * replay.own_bytes_);
  }

  template <class Task>
  void phase(Stage stage, int64_t count, Task task) {
    worker.share(count, task);
    if (replay.machine.profiling && worker.index == 0) {
      const auto start = std::exchange(replay.lap_, Clock::now());
      replay.machine.seconds[stage] += std::chrono::duration<double>(replay.lap_ - start).count();
    }
  }

  template <class Task>
  void each_row(Stage stage, Task task) {
    const int rows = replay.rows;
    phase(stage, ceil_div(rows, kRowsPerTask), [&](int i) {
      for (int row = i * kRowsPerTask; row < std::min((i + 1) * kRowsPerTask, rows); row++)
        task(row);
    });
  }

  // From now on, this thread fetches the next weights of `will_read` whenever it has to wait.
  void expect_next_weights();

  void prefetch_next_operation();

  Replay& replay;
  Worker& worker;
  const Kernels& kernels;

 private:
  static constexpr int kRowsPerTask = 4;  // of the light phases

  size_t next_weights_ = 0, next_operation_ = 0;
};

}  // namespace headrace

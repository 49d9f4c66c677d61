// One instruction set's kernels, with the threads and the working memory that they run on.
#pragma once

#include <array>
#include <mutex>
#include <string>
#include <vector>

#include "kernels.h"
#include "memory.h"
#include "thread_pool.h"

namespace headrace {

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
};

// Those that this processor can run, the fastest first.
std::vector<InstructionSet> instruction_sets();

enum Stage {
  kConvertStage,
  kLinearStage,
  kNormStage,
  kStoreStage,
  kAttendStage,
  kRecurStage,
  kStages
};
constexpr const char* kStageNames[kStages] = {"convert", "linear", "norm",
                                              "store",   "attend", "recur"};

struct Machine {
  Machine(const std::string& instruction_set, int threads, bool openmp);

  const Kernels& kernels;
  const int threads;
  ThreadPool pool;
  Arena weights;  // used with the GIL held

  std::mutex running;  // guards what follows
  Scratch scratch;
  bool profiling = false;
  std::array<double, kStages> seconds{};
};

}  // namespace headrace

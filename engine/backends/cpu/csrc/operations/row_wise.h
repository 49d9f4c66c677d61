// Makes an operation of a function that writes one row of its result.
#pragma once

#include "../replay.h"

namespace headrace::operations {

// Calls pass(thread, row, that row of the result).
template <class Pass>
class RowWise : public Operation {
 public:
  RowWise(size_t width, Pass pass) : width_(width), pass_(std::move(pass)) {}

  void plan(Replay& replay) override { replay.add_work(replay.rows * width_); }

  void run(Thread& thread) override {
    const Rows y = thread.rows_of(result);
    thread.each_row(kNormStage, [&](int row) { pass_(thread, row, row_of(y, row)); });
  }

 private:
  const size_t width_;
  const Pass pass_;
};

template <class Pass>
int row_wise(Program& program, std::vector<int> operands, int64_t width, Pass pass,
             int onto = kNoValue) {
  return program.append(std::make_unique<RowWise<Pass>>(width, std::move(pass)),
                        std::move(operands), width, onto);
}

inline const float* read(const Thread& thread, int value, int row) {
  return row_of(thread.rows_of(value), row);
}

}  // namespace headrace::operations

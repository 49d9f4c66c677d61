// A list of operations on numbered values, recorded once and run for any number of tokens.
//
// A value is float32 [T, width]. An eager operation is a program with one entry.
#pragma once

#include <memory>
#include <vector>

#include "batch.h"
#include "machine.h"

namespace headrace {

class Replay;
class Thread;

constexpr int kNoValue = -1;

// One entry of a program. Each kind is in a file under operations/.
class Operation {
 public:
  virtual ~Operation() = default;

  // Checks the step's batch, and asks for scratch memory. Nothing after this may throw.
  virtual void plan(Replay&) = 0;

  // Every thread calls this, and must go through the same phases.
  virtual void run(Thread&) = 0;

  // Starts to fetch what this thread will read first, if the operation before has time for that.
  virtual void prefetch(Thread&) {}

  std::vector<int> operands;
  int result = kNoValue;
  bool adds = false;  // to what `result` already holds
};

struct Matrix {
  float* data;
  size_t rows, width;
  ptrdiff_t stride;
};

class Program {
 public:
  explicit Program(std::shared_ptr<Machine> machine) : machine(std::move(machine)) {}
  Program(const Program&) = delete;

  // Each of these returns the number of its value.
  int input(int width);
  int columns(int x, int start, int stop);  // a view
  // The result is a new value, or is added `onto` an old one in place. Without a width, it is none.
  int append(std::unique_ptr<Operation>, std::vector<int> operands, int64_t width = 0,
             int onto = kNoValue);

  // Ends the recording, and gives each value between the inputs and the results a place.
  void finish(std::vector<int> results);

  // `arrays` holds the inputs and then the results. `batches` may be empty if nothing reads them.
  void run(const std::vector<Matrix>& arrays, const Batches& batches);

  int width(int value) const;

  struct Value {
    int width;
    int whole;          // itself, or the value that it is a view of,
    int column = 0;     // from this column on. What follows is set in the whole only.
    int array = -1;     // which of the caller's arrays holds it; otherwise, in scratch:
    size_t offset = 0;  // floats for each token that lie before it
    size_t stride = 0;
  };

  const std::shared_ptr<Machine> machine;
  std::vector<std::unique_ptr<Operation>> operations;
  std::vector<Value> values;
  size_t scratch_width = 0;

 private:
  int make_value(int64_t width);
  void place_in_scratch();

  std::vector<int> inputs_, results_;
  bool finished_ = false;
};

}  // namespace headrace

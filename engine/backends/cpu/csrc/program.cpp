#include "program.h"

#include <cstring>
#include <map>
#include <utility>

#include "check.h"
#include "replay.h"

namespace headrace {

int Program::width(int value) const {
  require(value >= 0 && size_t(value) < values.size(), "the program has no such value");
  return values[value].width;
}

int Program::make_value(int64_t width) {
  require(!finished_, "the program is finished");
  require(width > 0 && width < 1 << 28, "a tensor needs at least one column, and not too many");
  values.push_back({int(width), int(values.size())});
  return values.back().whole;
}

int Program::input(int width) {
  const int value = make_value(width);
  values[value].array = int(inputs_.size());
  inputs_.push_back(value);
  return value;
}

int Program::columns(int x, int start, int stop) {
  require(0 <= start && start < stop && stop <= width(x), "the tensor has no such columns");
  const int view = make_value(stop - start);
  values[view].whole = values[x].whole;
  values[view].column = values[x].column + start;
  return view;
}

int Program::append(std::unique_ptr<Operation> operation, std::vector<int> operands, int64_t width,
                    int onto) {
  require(!finished_, "the program is finished");
  for (const int operand : operands) this->width(operand);
  operation->adds = onto != kNoValue;
  if (operation->adds) {
    require(this->width(onto) == width, "the residual has the wrong width");
    for (const int operand : operands)
      require(values[operand].whole != values[onto].whole, "a result cannot overwrite its operand");
  }
  operation->operands = std::move(operands);
  operation->result = operation->adds || !width ? onto : make_value(width);
  return operations.emplace_back(std::move(operation))->result;
}

void Program::finish(std::vector<int> results) {
  require(!finished_, "the program is finished");
  require(!inputs_.empty(), "a program needs an input");
  for (const int result : results) width(result);
  finished_ = true;
  results_ = std::move(results);
  // A result is made in the caller's array, unless it is a view or an input: those are copied.
  for (size_t i = 0; i < results_.size(); i++)
    if (Value& value = values[results_[i]]; value.whole == results_[i] && value.array < 0)
      value.array = int(inputs_.size() + i);
  place_in_scratch();
}

// A dead value's place goes to the next of its width, so every layer works in the same memory.
void Program::place_in_scratch() {
  const size_t never = operations.size();
  std::vector<size_t> last_use(values.size());
  const auto for_wholes = [&](const Operation& operation, auto visit) {
    for (const int operand : operation.operands) visit(values[operand].whole);
    if (operation.result != kNoValue) visit(values[operation.result].whole);
  };
  for (size_t i = 0; i < operations.size(); i++)
    for_wholes(*operations[i], [&](int whole) { last_use[whole] = i; });
  for (const int result : results_) last_use[values[result].whole] = never;

  std::map<size_t, std::vector<size_t>> vacant;
  for (size_t i = 0; i < operations.size(); i++) {
    for_wholes(*operations[i], [&](int whole) {
      Value& made = values[whole];
      if (made.array >= 0 || made.stride) return;
      made.stride = spread_stride(made.width * sizeof(float)) / sizeof(float);
      auto& places = vacant[made.stride];
      if (places.empty())
        places.push_back(std::exchange(scratch_width, scratch_width + made.stride));
      made.offset = places.back();
      places.pop_back();
    });
    for_wholes(*operations[i], [&](int whole) {
      if (values[whole].array >= 0 || last_use[whole] != i) return;
      vacant[values[whole].stride].push_back(values[whole].offset);
      last_use[whole] = never;  // it may be an operand twice
    });
  }
}

void Program::run(const std::vector<Matrix>& arrays, const Batches& batches) {
  require(finished_, "the program is not finished");
  require(arrays.size() == inputs_.size() + results_.size(),
          "the program takes its inputs and then its results");
  const size_t rows = arrays[0].rows;
  for (size_t i = 0; i < arrays.size(); i++) {
    const int value = i < inputs_.size() ? inputs_[i] : results_[i - inputs_.size()];
    require(arrays[i].rows == rows && rows <= INT32_MAX && arrays[i].width == size_t(width(value)),
            "a tensor has the wrong shape");
  }
  if (rows == 0) return;
  const std::lock_guard lock(machine->running);
  Replay replay(*this, arrays, batches);
  replay.run();
  for (size_t i = 0; i < results_.size(); i++) {
    const Matrix& result = arrays[inputs_.size() + i];
    const Rows held = replay.rows_of(results_[i]);
    for (size_t row = 0; held.data != result.data && row < rows; row++)
      std::memcpy(result.data + row * result.stride, row_of(held, row),
                  result.width * sizeof(float));
  }
}

}  // namespace headrace

// Operations that take one light pass over each row.
#include "../check.h"
#include "../operations.h"
#include "row_wise.h"

namespace headrace::operations {

int concat(Program& program, std::vector<int> parts) {
  require(!parts.empty(), "there is nothing to join");
  int64_t width = 0;
  for (const int part : parts) width += program.width(part);
  return row_wise(program, parts, width, [&program, parts](Thread& thread, int row, float* to) {
    for (const int part : parts) to = std::copy_n(read(thread, part, row), program.width(part), to);
  });
}

int add(Program& program, int x, int y) {
  const int width = program.width(x);
  require(program.width(y) == width, "a term has the wrong width");
  return row_wise(program, {x, y}, width, [=](Thread& thread, int row, float* to) {
    const float* first = read(thread, x, row);
    std::transform(first, first + width, read(thread, y, row), to, std::plus());
  });
}

int multiply(Program& program, int x, int y) {
  const int width = program.width(x);
  const bool one_for_all = program.width(y) == 1;
  require(one_for_all || program.width(y) == width, "a factor has the wrong width");
  return row_wise(program, {x, y}, width, [=](Thread& thread, int row, float* to) {
    const float *first = read(thread, x, row), *factors = read(thread, y, row);
    if (one_for_all)
      std::transform(first, first + width, to, [factor = *factors](float v) { return v * factor; });
    else
      std::transform(first, first + width, factors, to, std::multiplies());
  });
}

int scale(Program& program, int x, float factor) {
  const int width = program.width(x);
  return row_wise(program, {x}, width, [=](Thread& thread, int row, float* to) {
    const float* first = read(thread, x, row);
    std::transform(first, first + width, to, [factor](float v) { return v * factor; });
  });
}

int activate(Program& program, int x, Activation activation) {
  const int width = program.width(x);
  return row_wise(program, {x}, width, [=](Thread& thread, int row, float* to) {
    thread.kernels.activate(activation, read(thread, x, row), width, to);
  });
}

int norm(Program& program, int x, Norm norm, int groups, int onto) {
  const int width = program.width(x);
  require(norm.weight.size() == size_t(width), "the norm's weight does not fit its input");
  require(groups > 0 && width % groups == 0, "a norm's groups must be of one width");
  auto pass = [=, run = width / groups, norm = std::move(norm)](Thread& thread, int row,
                                                                float* to) {
    const float* from = read(thread, x, row);
    for (int at = 0; at < width; at += run)
      thread.kernels.norm(from + at, run, {&norm.weight[at], norm.eps}, onto != kNoValue, to + at);
  };
  return row_wise(program, {x}, width, std::move(pass), onto);
}

}  // namespace headrace::operations

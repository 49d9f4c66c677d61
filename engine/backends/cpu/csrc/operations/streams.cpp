// Reading and writing a residual of several streams, which lie side by side in each row.
#include <cmath>

#include "../check.h"
#include "../operations.h"
#include "row_wise.h"

namespace headrace::operations {
namespace {

constexpr int kRun = 256;  // columns that are worked on at once, on the stack

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

}  // namespace

int mix_streams(Program& program, int x, int gates, int streams) {
  require(streams > 0 && program.width(x) % streams == 0 && program.width(gates) == program.width(x),
          "the gates do not fit the streams");
  const int width = program.width(x) / streams;
  return row_wise(program, {x, gates}, width, [=](Thread& thread, int row, float* to) {
    const float *values = read(thread, x, row), *logits = read(thread, gates, row);
    std::fill_n(to, width, 0.0f);
    for (int first = 0; first < streams * width; first += width)
      for (int at = 0; at < width; at += kRun) {
        const int count = std::min(kRun, width - at);
        float open[kRun];
        thread.kernels.activate(kSigmoid, logits + first + at, count, open);
        for (int i = 0; i < count; i++) to[at + i] += open[i] * values[first + at + i];
      }
  });
}

int add_to_streams(Program& program, int x, int branch, int gates) {
  const int width = program.width(branch), streams = program.width(gates);
  require(program.width(x) == int64_t(streams) * width, "the branch does not fit the streams");
  return row_wise(program, {x, branch, gates}, streams * width,
                  [=](Thread& thread, int row, float* to) {
                    std::copy_n(read(thread, x, row), streams * width, to);
                    for (int s = 0; s < streams; s++)
                      thread.kernels.add_scaled(read(thread, branch, row), width,
                                                2 * sigmoid(read(thread, gates, row)[s]),
                                                to + s * width);
                  });
}

int gate_by_match(Program& program, int value, int keys, int queries) {
  const int width = program.width(value), all = program.width(keys);
  require(all % width == 0 && program.width(queries) == all, "the value does not fit the streams");
  return row_wise(program, {value, keys, queries}, all, [=](Thread& thread, int row, float* to) {
    const float *k = read(thread, keys, row), *q = read(thread, queries, row);
    const float* v = read(thread, value, row);
    for (int first = 0; first < all; first += width) {
      double sum = 0;
      for (int i = first; i < first + width; i++) sum += k[i] * q[i];
      const float match = sum / std::sqrt(width), sign = (match > 0) - (match < 0);
      const float open = sigmoid(sign * std::sqrt(std::max(std::abs(match), 1e-6f)));
      std::transform(v, v + width, to + first, [open](float each) { return each * open; });
    }
  });
}

}  // namespace headrace::operations

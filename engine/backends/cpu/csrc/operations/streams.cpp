// Reading and writing a residual of several streams, which lie side by side in each row.
#include <cmath>

#include "../check.h"
#include "../operations.h"
#include "row_wise.h"

namespace headrace::operations {
namespace {

constexpr int kRun = 256;  // columns that are worked on at once, on the stack
constexpr int kMostDepths = 256;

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

int mix_depths(Program& program, int earlier, int x, DepthQueries queries) {
  const int width = program.width(x), depths = program.width(earlier) / width + 1;
  const size_t all = queries.weight.size();
  require(program.width(earlier) % width == 0 && all > 0 && all % width == 0,
          "the earlier states or the queries do not fit the latest state");
  require(depths <= kMostDepths, "there are too many states to mix");
  auto pass = [=, queries = std::move(queries)](Thread& thread, int row, float* to) {
    const Kernels& kernels = thread.kernels;
    const float* states[kMostDepths];
    float norms[kMostDepths], scores[kMostDepths];
    for (int d = 0; d < depths; d++) {
      states[d] = d + 1 < depths ? read(thread, earlier, row) + d * width : read(thread, x, row);
      norms[d] = 1 / std::sqrt(kernels.dot(states[d], states[d], width) / width + queries.eps);
    }
    std::fill_n(to, all, 0.0f);
    for (size_t at = 0; at < all; at += width) {
      for (int d = 0; d < depths; d++)
        scores[d] = kernels.dot(&queries.weight[at], states[d], width) * norms[d] / std::sqrt(width);
      const float top = *std::max_element(scores, scores + depths);
      float total = 0;
      for (int d = 0; d < depths; d++) total += scores[d] = std::exp(scores[d] - top);
      for (int d = 0; d < depths; d++)
        kernels.add_scaled(states[d], width, scores[d] / total * norms[d], to + at);
    }
  };
  return row_wise(program, {earlier, x}, all, std::move(pass));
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

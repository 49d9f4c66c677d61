#include "slab_weights.h"

#include <algorithm>

#include "check.h"
#include "team.h"

namespace headrace {
namespace {

constexpr int kGatheredInputs = 256;

int ceil_div(int a, int b) { return (a + b - 1) / b; }

int rows_of(const SlabWeights::Stack& stack) {
  int64_t rows = 0;
  for (const SlabPart& part : stack) rows += part.rows();
  require(rows < 1 << 28, "a weight is too large");
  return int(rows);
}

}  // namespace

SlabWeights::SlabWeights(Machine& machine, Format format, std::span<const Stack> stacks, int inputs,
                         std::vector<int> order, std::span<const float> bias, Epilogue epilogue)
    : Weights(machine, format, {inputs, rows_of(stacks[0]), int(stacks.size())},
              order.empty() ? inputs : int(order.size()), bias, epilogue),
      read_column_(machine.kernels.read_column),
      order_(std::move(order)) {
  require(format == kIntegerSlabs || format == kWidenedSlabs, "that format has no slabs");
  require(rows_of(stacks.back()) == outputs, "gate and up must have one shape");
  for (const int input : order_) require(input >= -1 && input < inputs, "no such input");
  const int width = kernels.layout.columns, stream_columns = kernels.layout.depth;

  // Each part has streams of its own, which run through its slabs.
  std::vector<std::vector<std::pair<Slab, Source>>> by_panel(size_t(parts) * output_panels);
  codings_.reserve(stacks.front().size() + stacks.back().size());
  for (int stack = 0; stack < parts; stack++) {
    for (int top = 0, number = 0; const SlabPart& part : stacks[stack]) {
      const Coding& coding = codings_.emplace_back(coding_of(part));
      require(format == kWidenedSlabs || part.code <= kLastInteger,
              "only integers multiply as such");
      require(part.first_input >= 0 && part.first_input % kOperandBlock == 0 &&
                  int64_t(part.first_input) + coding.inputs <= padded_inputs,
              "a weight does not fit its inputs");
      const int first = top / width, count = ceil_div(top + part.rows(), width) - first;
      const ptrdiff_t codes = coding.inputs / kUnitInputs[part.code] * stream_columns * size_t{4};
      const ptrdiff_t scales = scale_bytes(coding) * width, stream = spread_stride(count * codes);
      const size_t all_codes = stream * kUnitWords[part.code] * (width / stream_columns);
      char* start = memory_.emplace_back(machine.weights.take(all_codes + count * scales)).get();
      for (int i = 0; i < count; i++)
        by_panel[(first + i) * parts + stack].push_back(
            {{&coding, start + i * codes, start + all_codes + i * scales, stream, codes, scales},
             {stack, number, (first + i) * width - top}});
      top += part.rows(), number++;
    }
  }
  first_slabs_.push_back(0);
  for (const auto& own : by_panel) {
    for (const auto& [slab, source] : own) slabs_.push_back(slab), sources_.push_back(source);
    first_slabs_.push_back(int(slabs_.size()));
  }
}

void SlabWeights::fill(std::span<const Stack> stacks, ThreadPool& pool) {
  run_team(pool, is_large(), [&](Worker& worker) {
    worker.share(slabs_.size(), [&](int i) {
      const Source& source = sources_[i];
      fill_slab(stacks[source.stack][source.part], source.first_row, slabs_[i], kernels.layout);
    });
  });
}

void SlabWeights::prepare(const float* x, char* operand) const {
  if (order_.empty()) return kernels.prepare(x, inputs, operand);
  float gathered[kGatheredInputs];
  for (int k = 0; k < int(order_.size()); k += kGatheredInputs) {
    const int count = std::min(kGatheredInputs, int(order_.size()) - k);
    for (int i = 0; i < count; i++) gathered[i] = order_[k + i] < 0 ? 0 : x[order_[k + i]];
    kernels.prepare(gathered, count, operand + k / kOperandBlock * kernels.layout.operand_bytes);
  }
}

void SlabWeights::read_row(int output, float scale, float* to) const {
  const int column = output % kernels.layout.columns;
  const int panel = output / kernels.layout.columns * parts;
  int i = first_slabs_[panel + 1] - 1;
  while (sources_[i].first_row + column < 0) i--;
  const Coding& coding = *slabs_[i].coding;
  std::vector<float> stored(coding.inputs);
  read_column_(slabs_[i], column, stored.data());
  const int count =
      std::min(coding.inputs, (order_.empty() ? inputs : int(order_.size())) - coding.first_input);
  for (int k = 0; k < count; k++)
    if (const int input = order_.empty() ? k : order_[coding.first_input + k]; input >= 0)
      to[input] = stored[k] * scale;
}

LinearJob SlabWeights::job() const {
  LinearJob job = Weights::job();
  job.slabs = slabs_.data(), job.first_slabs = first_slabs_.data();
  return job;
}

Streams SlabWeights::streams(int first_panel, int end_panel) const {
  if (first_panel == end_panel) return {};
  const Slab& slab = slabs_[first_slabs_[first_panel * parts]];
  const int count = kUnitWords[slab.coding->code] * kernels.layout.columns / kernels.layout.depth;
  return {slab.codes, size_t(slab.code_bytes) * (end_panel - first_panel), count,
          size_t(slab.stream_bytes)};
}

}  // namespace headrace

#include "weights.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "check.h"
#include "team.h"

namespace headrace {
namespace {

constexpr size_t kElementBytes[kMxfp4] = {4, 2, 1};

size_t row_bytes(Format format, size_t inputs) {
  require(format <= kMxfp4, "that format is not dense");
  if (format == kMxfp4) return inputs / kMxfp4Block * kMxfp4BlockBytes;
  return inputs * kElementBytes[format];
}

}  // namespace

Weights::Weights(Machine& machine, Format format, Shape shape, int operand_inputs,
                 std::span<const float> bias, Epilogue epilogue)
    : kernels(machine.kernels.linear[format]),
      format(format),
      epilogue(epilogue),
      inputs(shape.inputs),
      outputs(shape.outputs),
      parts(shape.parts),
      padded_inputs(int(round_up(operand_inputs, kernels.layout.input_multiple))),
      output_panels((outputs + kernels.layout.columns - 1) / kernels.layout.columns) {
  require(inputs > 0 && outputs > 0, "a weight cannot be empty");
  require(parts == (epilogue >= kSiluGate ? 2 : 1), "only a gated linear has two weights");
  require(bias.empty() || bias.size() == size_t(parts) * outputs,
          "the bias must have one value for each output");
  if (!bias.empty()) bias_.resize(size_t(parts) * output_panels * kernels.layout.columns);
  for (int i = 0; i < int(bias.size()); i++)
    bias_[packed_column(i / outputs, i % outputs)] = bias[i];
}

int Weights::packed_column(int part, int output) const {
  const int width = kernels.layout.columns;
  return (output / width * parts + part) * width + output % width;
}

LinearJob Weights::job() const {
  return {.bias = bias_.empty() ? nullptr : bias_.data(),
          .inputs = padded_inputs,
          .outputs = outputs,
          .epilogue = epilogue};
}

DenseWeights::DenseWeights(Machine& machine, Format format, std::span<const DenseMatrix> matrices,
                           std::span<const float> bias, Epilogue epilogue)
    : Weights(machine, format, {matrices[0].inputs, matrices[0].outputs, int(matrices.size())},
              matrices[0].inputs, bias, epilogue),
      panel_bytes(row_bytes(format, padded_inputs) * kernels.layout.columns /
                  kernels.layout.streams),
      stream_bytes(spread_stride(parts * output_panels * panel_bytes)) {
  require(matrices.back().inputs == inputs && matrices.back().outputs == outputs,
          "gate and up must have one shape");
  for (const DenseMatrix& matrix : matrices)
    require((matrix.format == kMxfp4) == (format == kMxfp4), "MXFP4 is never converted");
  panels_ = machine.weights.take(kernels.layout.streams * stream_bytes);
  if (kernels.layout.integers)
    scales_.resize(size_t(parts) * output_panels * kernels.layout.columns);
}

template <class Element>
Element* DenseWeights::column_start(int column) const {
  const PanelLayout& layout = kernels.layout;
  auto* panel = reinterpret_cast<Element*>(panels_.get() + column / layout.columns * panel_bytes);
  return panel + column % layout.columns * layout.depth;
}

template <class Visit>
void DenseWeights::for_inputs(Visit visit) const {
  const size_t depth = kernels.layout.depth, shift = std::countr_zero(depth);
  const size_t streams = kernels.layout.streams, round_shift = std::countr_zero(streams);
  const size_t stream = stream_bytes / kElementBytes[format];
  const size_t width = kernels.layout.columns * depth;
  for (size_t k = 0; k < size_t(inputs); k++) {
    const size_t step = k >> shift;
    visit(k, (step & (streams - 1)) * stream + (step >> round_shift) * width + (k & (depth - 1)));
  }
}

template <class Source>
void DenseWeights::fill_column(const Source* row, int column) {
  const auto copy_to = [&](auto* to) {
    for_inputs([&](size_t k, size_t at) {
      if constexpr (sizeof *to == sizeof *row)
        to[at] = row[k];
      else
        narrow(widen(row[k]), to[at]);
    });
  };
  if (format == kFloat32) return copy_to(column_start<float>(column));
  if (!kernels.layout.integers) return copy_to(column_start<Bfloat16>(column));

  const auto value = [&](size_t k) {
    if constexpr (sizeof *row == sizeof(Bfloat16)) return widen(row[k]);
    Bfloat16 rounded;
    narrow(widen(row[k]), rounded);
    return format == kInt8 ? widen(row[k]) : widen(rounded);
  };
  int32_t magnitude = 0;  // compared as integers, so that NaN wins and reaches the scale
  for (int k = 0; k < inputs; k++)
    magnitude = std::max(magnitude, std::bit_cast<int32_t>(value(k)) & 0x7fffffff);
  const auto quantize_to = [&]<class Level>(Level* to, float range, float levels) {
    const float inverse = levels / std::max(range, kSmallestRange);
    const int zero_point = kernels.layout.zero_point;
    scales_[column] = range / levels;
    for_inputs([&](size_t k, size_t at) {
      to[at] = Level(std::bit_cast<uint32_t>(value(k) * inverse + kRounder) + zero_point);
    });
  };
  if (format == kInt8)
    return quantize_to(column_start<uint8_t>(column), std::bit_cast<float>(magnitude), 127);
  // With a power of two for a scale, a weight above 1/128 of the largest keeps all its bits.
  quantize_to(column_start<int16_t>(column), std::bit_cast<float>(magnitude & 0x7f800000), 1 << 14);
}

void DenseWeights::fill_mxfp4_column(const char* row, int column) {
  const int width = kernels.layout.columns, lane = column % width, codes = kMxfp4BlockBytes - 1;
  char* to = panels_.get() + column / width * panel_bytes;
  for (int k = 0; k < inputs; k += kMxfp4Block) {
    for (int at = 0; at < codes; at += 4) std::memcpy(to + at * width + 4 * lane, row + at, 4);
    to[codes * width + lane] = row[codes];
    row += kMxfp4BlockBytes, to += kMxfp4BlockBytes * width;
  }
}

void DenseWeights::fill(std::span<const DenseMatrix> matrices, ThreadPool& pool) {
  const int width = kernels.layout.columns;
  run_team(pool, is_large(), [&](Worker& worker) {
    worker.share(parts * output_panels, [&](int panel) {
      const int part = panel % parts, first = panel / parts * width;
      const DenseMatrix& matrix = matrices[part];
      for (int output = first; output < std::min(first + width, outputs); output++) {
        const void* row =
            static_cast<const char*>(matrix.data) + output * row_bytes(matrix.format, inputs);
        const int column = packed_column(part, output);
        if (matrix.format == kMxfp4)
          fill_mxfp4_column(static_cast<const char*>(row), column);
        else if (matrix.format == kFloat32)
          fill_column(static_cast<const float*>(row), column);
        else
          fill_column(static_cast<const Bfloat16*>(row), column);
      }
    });
  });
}

void DenseWeights::read_row(int output, float scale, float* to) const {
  require(format != kMxfp4, "an embedding cannot be in MXFP4");
  const int column = packed_column(0, output);
  const auto read = [&](const auto* from, auto decode) {
    for_inputs([&](size_t k, size_t at) { to[k] = decode(from[at]) * scale; });
  };
  const auto dequantize = [&](uint8_t level) {
    return int8_t(level - kernels.layout.zero_point) * scales_[column];
  };
  if (format == kFloat32)
    read(column_start<float>(column), [](float w) { return w; });
  else if (format == kInt8)
    read(column_start<uint8_t>(column), dequantize);
  else if (kernels.layout.integers)
    read(column_start<int16_t>(column), [&](int16_t level) { return level * scales_[column]; });
  else
    read(column_start<Bfloat16>(column), [](Bfloat16 w) { return widen(w); });
}

LinearJob DenseWeights::job() const {
  LinearJob job = Weights::job();
  job.panels = panels_.get(), job.panel_bytes = panel_bytes, job.stream_bytes = stream_bytes;
  job.scales = scales_.empty() ? nullptr : scales_.data();
  return job;
}

Streams DenseWeights::streams(int first_panel, int end_panel) const {
  const size_t bytes = parts * panel_bytes;
  return {panels_.get() + first_panel * bytes, (end_panel - first_panel) * bytes,
          kernels.layout.streams, stream_bytes};
}

}  // namespace headrace

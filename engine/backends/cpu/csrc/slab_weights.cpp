#include "slab_weights.h"

#include <algorithm>
#include <cstring>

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

// Bytes in a row once each field has one of its own.
size_t unpacked_bytes(const Bits& bits) {
  return size_t(bits.blocks.count) * bits.block_bytes * 8 / bits.width;
}

int bytes_per_input(Code code) { return ceil_div(kCodeBits[code], 8); }

void check(const SlabPart& part, const Coding& coding) {
  const auto check_bits = [&](const Bits& bits, bool fits) {
    require(fits && bits.run > 0 && bits.block_bytes % bits.run == 0 &&
                bits.blocks.rows == part.rows() &&
                unpacked_bytes(bits) >= size_t(part.columns) * bytes_per_input(part.code),
            "a weight's codes do not fit its shape");
  };
  const auto check_table = [&](const Strided& table, int size) {
    require(table.rows == part.rows() && table.count == ceil_div(part.columns, size),
            "a weight's scales do not fit its shape");
  };
  const int high_bits = part.code < kBits8 ? kCodeBits[part.code] - 4 : 0;
  check_bits(part.codes, part.codes.width == (part.code < kBits8 ? 4 : 8));
  if (part.high) check_bits(*part.high, part.high->width > 0 && part.high->width <= high_bits);
  require(part.scales.has_value() == (part.code <= kFp8), "only codes have scales");
  if (!part.scales) return;
  require(coding.group % kUnitInputs[part.code] == 0 &&
              (coding.span % coding.group == 0 || coding.span == coding.inputs),
          "a weight's groups must be whole units");
  for (const auto& scales : {part.scales, part.mins}) {
    if (!scales) continue;
    require(scales->levels.has_value() == coding.levels, "mins must be stored as scales are");
    check_table(scales->values, part.span);
    if (scales->levels) check_table(*scales->levels, part.group);
  }
  if (part.zeros) check_table(*part.zeros, part.group);
}

Coding coding_of(const SlabPart& part) {
  require(part.rows() > 0 && part.columns > 0 && part.group > 0 && part.span > 0,
          "a weight cannot be empty");
  const int inputs = int(round_up(part.columns, kUnitInputs[part.code]));
  const Coding coding{.code = part.code,
                      .inputs = inputs,
                      .group = part.group < part.columns ? part.group : inputs,
                      .span = part.span < part.columns ? part.span : inputs,
                      .first_input = part.first_input,
                      .zero = float(part.zeros ? 128 : part.zero),
                      .halves = part.halves,
                      .levels = part.scales && part.scales->levels,
                      .zeros = part.zeros.has_value(),
                      .mins = part.mins.has_value()};
  check(part, coding);
  return coding;
}

// Of one column.
size_t scale_bytes(const Coding& c) {
  if (c.code > kFp8) return 0;
  return size_t(ceil_div(c.inputs, c.span)) * (c.halves ? 2 : 4) * (1 + c.mins) +
         size_t(ceil_div(c.inputs, c.group)) * (c.levels * (1 + c.mins) + c.zeros);
}

// Sixteen bytes at a time where the runs allow it.
template <int kWidth>
void unpack_block(const uint8_t* __restrict from, int bytes, int run, uint8_t* __restrict to) {
  using Bytes = uint8_t __attribute__((vector_size(16), aligned(1)));
  constexpr int kFields = 8 / kWidth;
  constexpr uint8_t kMask = (1 << kWidth) - 1;
  if (run == 1) {
    for (ptrdiff_t i = 0; i < bytes; i++)
      for (int f = 0; f < kFields; f++) to[i * kFields + f] = from[i] >> f * kWidth & kMask;
    return;
  }
  for (const uint8_t* end = from + bytes; from < end; from += run, to += run * kFields) {
    ptrdiff_t i = 0;
    for (; i + 16 <= run; i += 16) {
      const Bytes packed = *reinterpret_cast<const Bytes*>(from + i);
      for (int f = 0; f < kFields; f++)
        *reinterpret_cast<Bytes*>(to + f * run + i) = packed >> f * kWidth & kMask;
    }
    for (; i < run; i++)
      for (int f = 0; f < kFields; f++) to[f * run + i] = from[i] >> f * kWidth & kMask;
  }
}

void unpack(const Bits& bits, int row, uint8_t* to) {
  const auto unpack_one = bits.width == 1   ? unpack_block<1>
                          : bits.width == 2 ? unpack_block<2>
                          : bits.width == 4 ? unpack_block<4>
                                            : unpack_block<8>;
  for (int block = 0; block < bits.blocks.count; block++, to += bits.block_bytes * 8 / bits.width)
    unpack_one(reinterpret_cast<const uint8_t*>(bits.blocks.at(row, block)), bits.block_bytes,
               bits.run, to);
}

// From a row with a byte for each code, to its units' words.
template <Code kCode>
void pack_units(const uint32_t* __restrict low, const uint32_t* __restrict high, int units,
                uint32_t* __restrict to) {
  constexpr int kSteps = kUnitInputs[kCode] / 4, kHalf = kSteps / 2;
  for (; units > 0; units--, low += kSteps, high += kSteps, to += kUnitWords[kCode]) {
    for (int j = 0; j < kHalf; j++) to[j] = low[j] | low[j + kHalf] << 4;
    if constexpr (kCode == kBits4) continue;
    uint32_t bits = 0;
    for (int step = 0; step < kSteps; step++) bits |= high[step] << step * (kCodeBits[kCode] - 4);
    to[kHalf] = bits;
  }
}

// Writes the columns [first, end) of each [column] of a slab's scales.
void fill_scales(const SlabPart& part, const Coding& coding, int first_row, int first, int end,
                 int width, char* to) {
  const auto copy = [&]<class T>(const Strided& table, int index, T flipped) {
    for (int column = first; column < end; column++) {
      T value;
      std::memcpy(&value, table.at(first_row + column, index), sizeof value);
      value ^= flipped;
      std::memcpy(to + column * sizeof value, &value, sizeof value);
    }
    to += width * sizeof(T);
  };
  const auto copy_values = [&](const Scales& scales, int span) {
    coding.halves ? copy(scales.values, span, uint16_t{}) : copy(scales.values, span, uint32_t{});
  };
  for (int k = 0, group = 0; k < coding.inputs; k += coding.group, group++) {
    if (k % coding.span == 0) {
      copy_values(*part.scales, k / coding.span);
      if (coding.mins) copy_values(*part.mins, k / coding.span);
    }
    if (coding.levels) copy(*part.scales->levels, group, uint8_t{});
    if (coding.levels && coding.mins) copy(*part.mins->levels, group, uint8_t{});
    if (coding.zeros) copy(*part.zeros, group, uint8_t{128});
  }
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
      require(format == kWidenedSlabs || part.code <= kBits8, "only integers multiply as such");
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

void SlabWeights::fill_slab(const SlabPart& part, int first_row, const Slab& slab) const {
  const Coding& coding = *slab.coding;
  const int width = kernels.layout.columns, stream_columns = kernels.layout.depth;
  const int first = std::max(0, -first_row), end = std::min(width, part.rows() - first_row);
  const int units = coding.inputs / kUnitInputs[part.code], words = kUnitWords[part.code];
  const size_t row_words = spread_stride(size_t(units) * words * 4) / 4;
  const size_t used = size_t(part.columns) * bytes_per_input(part.code);
  const size_t padded = size_t(coding.inputs) * bytes_per_input(part.code);
  const size_t most =
      std::max(unpacked_bytes(part.codes), part.high ? unpacked_bytes(*part.high) : 0);
  std::vector<uint32_t> low(std::max(most, padded) / 4 + 1), high(low.size());
  std::vector<uint32_t> rows(stream_columns * row_words);

  for (int left = first - first % stream_columns; left < end; left += stream_columns) {
    const int from = std::max(first, left) - left, to = std::min(end - left, stream_columns);
    for (int column = from; column < to; column++) {
      const int row = first_row + left + column;
      uint32_t* packed = &rows[column * row_words];
      auto* bytes = reinterpret_cast<uint8_t*>(low.data());
      unpack(part.codes, row, bytes);
      std::memset(bytes + used, 0, padded - used);
      if (part.high) unpack(*part.high, row, reinterpret_cast<uint8_t*>(high.data()));
      if (part.code == kBits4) pack_units<kBits4>(low.data(), high.data(), units, packed);
      if (part.code == kBits5) pack_units<kBits5>(low.data(), high.data(), units, packed);
      if (part.code == kBits6) pack_units<kBits6>(low.data(), high.data(), units, packed);
      if (part.code >= kBits8) std::memcpy(packed, bytes, padded);
    }
    for (int unit = 0; unit < units; unit++) {
      for (int word = 0; word < words; word++) {
        const char* stream =
            slab.codes + (word * width + left) / stream_columns * slab.stream_bytes;
        auto* line = reinterpret_cast<uint32_t*>(const_cast<char*>(stream)) + unit * stream_columns;
        for (int column = from; column < to; column++)
          line[column] = rows[column * row_words + unit * words + word];
      }
    }
  }
  if (part.scales)
    fill_scales(part, coding, first_row, first, end, width, const_cast<char*>(slab.scales));
}

void SlabWeights::fill(std::span<const Stack> stacks, int threads) {
  run_team(threads, [&](Worker& worker) {
    worker.share(slabs_.size(), [&](int i) {
      const Source& source = sources_[i];
      fill_slab(stacks[source.stack][source.part], source.first_row, slabs_[i]);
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

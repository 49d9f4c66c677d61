#include "slab_part.h"

#include <algorithm>
#include <cstring>
#include <list>
#include <mutex>
#include <vector>

#include "check.h"
#include "memory.h"

namespace headrace {
namespace {

int ceil_div(int a, int b) { return (a + b - 1) / b; }

bool has_grid(Code code) { return code == kGrid4 || code == kGrid8; }

// Bytes in a row once each field has one of its own.
size_t unpacked_bytes(const Bits& bits) {
  return size_t(bits.blocks.count) * bits.block_bytes * 8 / bits.width;
}

// Of the fields of `codes` for so many inputs, once each has a byte of its own.
size_t code_bytes(Code code, size_t inputs) {
  if (has_grid(code)) return inputs / (code == kGrid4 ? 4 : 8);
  return inputs * ceil_div(kCodeBits[code], 8);
}

// The width of the fields in `codes`, and the most of those in `high`.
std::pair<int, int> widths_of(Code code) {
  if (code < kBits8) return {4, kCodeBits[code] - 4};
  if (code == kBits2 || code == kBits3) return {2, kCodeBits[code] - 2};
  if (code == kCodebook5 || code == kCodebook8) return {4, 0};
  return {8, has_grid(code)};
}

// The inputs that one byte of levels serves.
int level_inputs(const Coding& coding) {
  return levels_of(coding.code) == kNibbleLevels ? kUnitInputs[coding.code] : coding.group;
}

void check_codes(const SlabPart& part) {
  const auto check = [&](const Bits& bits, bool fits, size_t fields) {
    require(fits && bits.run > 0 && bits.block_bytes % bits.run == 0 &&
                bits.blocks.rows == part.rows() && unpacked_bytes(bits) >= fields,
            "a weight's codes do not fit its shape");
  };
  const auto [low, high] = widths_of(part.code);
  check(part.codes, part.codes.width == low, code_bytes(part.code, part.columns));
  if (part.high) check(*part.high, part.high->width > 0 && part.high->width <= high, part.columns);
  require(
      (part.codebook != nullptr) == (part.code >= kCodebook5 && part.code <= kGrid8) &&
          (!part.codebook || !(std::ranges::max(part.codebook->values) >> kCodeBits[part.code])),
      "a weight's codebook does not fit its codes");
  require(has_grid(part.code) ? part.columns % kUnitInputs[part.code] == 0 : !part.high_indices,
          "a weight's grid does not fit its shape");
}

void check_scales(const SlabPart& part, const Coding& coding) {
  const auto check = [&](const Strided& table, int size) {
    require(table.rows == part.rows() && table.count == ceil_div(part.columns, size),
            "a weight's scales do not fit its shape");
  };
  require(part.scales.has_value() == (part.code <= kFp8), "only codes have scales");
  if (!part.scales) return;
  const bool nibbles = levels_of(part.code) == kNibbleLevels;
  require(coding.group % kLeastGroup[part.code] == 0 &&
              (coding.span % level_inputs(coding) == 0 || coding.span == coding.inputs) &&
              (coding.group <= kUnitInputs[part.code] || !has_grid(part.code)) &&
              (!nibbles || coding.group == kLeastGroup[part.code] ||
               part.columns <= kLeastGroup[part.code]),
          "a weight's groups do not fit its codes");
  require((!coding.zeros || part.code <= kBits8) && (!coding.mins || part.code <= kBits2) &&
              (part.code <= kBits2 || coding.zero == float(uint8_t(coding.zero))) &&
              (coding.levels || levels_of(part.code) == kInt8Levels),
          "a weight's scales do not fit its codes");
  for (const auto& scales : {part.scales, part.mins}) {
    if (!scales) continue;
    require(scales->levels.has_value() == coding.levels, "mins must be stored as scales are");
    check(scales->values, part.span);
    if (scales->levels) check(*scales->levels, level_inputs(coding));
  }
  if (part.zeros) check(*part.zeros, part.group);
  if (part.high_indices) check(*part.high_indices, kUnitInputs[part.code]);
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

// From a row with a byte for each field, to its units' words.
template <Code kCode>
void pack_units(const uint32_t* __restrict low, const uint32_t* __restrict high, int units,
                uint32_t* __restrict to) {
  constexpr int kSteps = kUnitInputs[kCode] / 4, kHalf = kSteps / 2, kWords = kUnitWords[kCode];
  constexpr int kLowWords = kHasGrid<kCode> ? kWords - 1 : kSteps;
  for (; units > 0; units--, low += kLowWords, high += kSteps, to += kWords) {
    if constexpr (kCode == kBits2) {
      for (int j = 0; j < kWords; j++)
        to[j] = low[4 * j] | low[4 * j + 1] << 2 | low[4 * j + 2] << 4 | low[4 * j + 3] << 6;
    } else if constexpr (kCode == kBits3) {
      const uint32_t tops[] = {low[6], low[7], high[6] | high[7] << 1};
      const auto whole = [&](int step) { return low[step] | high[step] << 2; };
      for (int j = 0; j < kWords; j++) to[j] = whole(2 * j) | whole(2 * j + 1) << 3 | tops[j] << 6;
    } else {
      if constexpr (kHasGrid<kCode>)
        std::copy_n(low, kLowWords, to);
      else
        for (int j = 0; j < kHalf; j++) to[j] = low[j] | low[j + kHalf] << 4;
      if constexpr (kCode == kBits4) continue;
      uint32_t bits = 0;
      for (int step = 0; step < kSteps; step++) bits |= high[step] << step * (8 / kSteps);
      to[kWords - 1] = bits;
    }
  }
}

void pack_row(Code code, const uint32_t* low, const uint32_t* high, int units, uint32_t* to) {
  switch (code) {
    case kBits2:
      return pack_units<kBits2>(low, high, units, to);
    case kBits3:
      return pack_units<kBits3>(low, high, units, to);
    case kBits4:
    case kCodebook5:
    case kCodebook8:
      return pack_units<kBits4>(low, high, units, to);
    case kBits5:
      return pack_units<kBits5>(low, high, units, to);
    case kBits6:
      return pack_units<kBits6>(low, high, units, to);
    case kGrid4:
      return pack_units<kGrid4>(low, high, units, to);
    case kGrid8:
      return pack_units<kGrid8>(low, high, units, to);
    default:
      std::copy_n(low, size_t(units) * kUnitWords[code], to);
  }
}

// Writes the columns [first, end) of each [column] of a slab's scales.
void fill_scales(const SlabPart& part, const Coding& coding, int first_row, int first, int end,
                 int width, char* to) {
  const auto copy = [&]<class T>(const Strided& table, int index, T flipped) {
    // Half of the last unit may be padding, whose scale stays zero.
    for (int column = first; column < end && index < table.count; column++) {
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
  const int unit = kUnitInputs[coding.code], by_level = level_inputs(coding);
  for (int k = 0, group = 0; k < coding.inputs; k += coding.group, group++) {
    if (part.high_indices && k % unit == 0) copy(*part.high_indices, k / unit, uint8_t{});
    if (k % coding.span == 0) {
      copy_values(*part.scales, k / coding.span);
      if (coding.mins) copy_values(*part.mins, k / coding.span);
    }
    if (coding.levels && k % by_level == 0) {
      copy(*part.scales->levels, k / by_level, uint8_t{});
      if (coding.mins) copy(*part.mins->levels, k / by_level, uint8_t{});
    }
    if (coding.zeros) copy(*part.zeros, group, uint8_t{128});
  }
}

}  // namespace

const Codebook* share_codebook(std::span<const uint8_t> values, std::span<const uint32_t> grid) {
  require(values.size() == 16 && grid.size() <= kGridEntries, "a codebook has the wrong size");
  Codebook book;
  std::memset(&book, 0, sizeof book);
  for (size_t i = 0; i < sizeof book.values; i++) {
    book.values[i] = values[i % 16];
    book.nibbles[0][i] = values[i % 16] & 15, book.nibbles[1][i] = values[i % 16] >> 4;
  }
  std::ranges::copy(grid, book.grid + kGridMargin);
  std::ranges::transform(grid, book.short_grid, [](uint32_t entry) { return entry | entry >> 12; });
  book.entries = int(grid.size());
  static std::mutex mutex;
  static auto& books = *new std::list<Codebook>;
  const std::lock_guard lock(mutex);
  for (const Codebook& known : books)
    if (!std::memcmp(&known, &book, offsetof(Codebook, entries) + sizeof(int))) return &known;
  return &books.emplace_back(book);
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
                      .zero = part.zeros ? 128 : part.zero,
                      .halves = part.halves,
                      .levels = part.scales && part.scales->levels,
                      .zeros = part.zeros.has_value(),
                      .mins = part.mins.has_value(),
                      .high_indices = part.high_indices.has_value(),
                      .level_offset = part.level_offset,
                      .step = part.step,
                      .codebook = part.codebook};
  check_codes(part);
  check_scales(part, coding);
  return coding;
}

size_t scale_bytes(const Coding& c) {
  if (c.code > kFp8) return 0;
  return size_t(ceil_div(c.inputs, c.span)) * (c.halves ? 2 : 4) * (1 + c.mins) +
         size_t(ceil_div(c.inputs, level_inputs(c))) * c.levels * (1 + c.mins) +
         size_t(ceil_div(c.inputs, c.group)) * c.zeros +
         size_t(c.inputs / kUnitInputs[c.code]) * c.high_indices;
}

void fill_slab(const SlabPart& part, int first_row, const Slab& slab, const PanelLayout& layout) {
  const Coding& coding = *slab.coding;
  const int width = layout.columns, stream_columns = layout.depth;
  const int first = std::max(0, -first_row), end = std::min(width, part.rows() - first_row);
  const int units = coding.inputs / kUnitInputs[part.code], words = kUnitWords[part.code];
  const size_t row_words = spread_stride(size_t(units) * words * 4) / 4;
  const size_t used = code_bytes(part.code, part.columns);
  const size_t padded = code_bytes(part.code, coding.inputs);
  const size_t most =
      std::max(unpacked_bytes(part.codes), part.high ? unpacked_bytes(*part.high) : 0);
  std::vector<uint32_t> low(std::max({most, padded, size_t(coding.inputs)}) / 4 + 1),
      high(low.size());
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
      pack_row(part.code, low.data(), high.data(), units, packed);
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

}  // namespace headrace

// Quantized rows as Python describes them, and their packing into a slab.
#pragma once

#include <optional>
#include <span>

#include "kernels.h"

namespace headrace {

// A table with any strides, in bytes. These and what follows mirror backends/quantized.py.
struct Strided {
  const char* data;
  ptrdiff_t row_stride, stride;
  int rows, count;

  const char* at(int row, int index) const { return data + row * row_stride + index * stride; }
};

struct Bits {
  Strided blocks;
  int block_bytes, width, run;
};

struct Scales {
  Strided values;
  std::optional<Strided> levels;
};

// Rows in one layout. Floats are `codes` too, as bytes, and so are the indices into a grid.
struct SlabPart {
  Code code;
  int columns;      // stored
  int first_input;  // where they start in the operand
  Bits codes;
  std::optional<Bits> high;  // or a grid's signs
  int group, span;
  bool halves;
  std::optional<Scales> scales, mins;
  float zero;
  std::optional<Strided> zeros;
  float level_offset, step;
  const Codebook* codebook;
  std::optional<Strided> high_indices;  // a byte for each unit

  int rows() const { return codes.blocks.rows; }
};

// From sixteen values and a grid, which may be empty. Equal ones are one object, which is never
// freed, so that thousands of experts keep one copy in the processor's cache.
const Codebook* share_codebook(std::span<const uint8_t> values, std::span<const uint32_t> grid);

// Also checks that the part's arrays fit each other.
Coding coding_of(const SlabPart&);

// Of one column.
size_t scale_bytes(const Coding&);

// `first_row` is that of the panel's first column, in the part.
void fill_slab(const SlabPart&, int first_row, const Slab&, const PanelLayout&);

}  // namespace headrace

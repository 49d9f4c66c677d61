// A recurrent head's matrix is held in strips of columns. Strips never meet, and one stays in the
// L1 cache for a whole chunk. It takes one token after another, for prompts and decodes alike, so
// that chunking changes no bit.
#pragma once

#include "vector.h"

namespace headrace {
namespace {

constexpr int kStripVectors = 4, kStripColumns = kStripVectors * kLanes;

// Calls body(first column, columns). The second is a constant for all but a narrow last strip.
template <class Body>
ALWAYS_INLINE void with_strip(int strip, int width, Body body) {
  const int column = strip * kStripColumns;
  if (width - column >= kStripColumns) return body(column, kStripColumns);
  body(column, width - column);
}

// Calls body(vector, its first column, columns left).
template <class Body>
ALWAYS_INLINE void for_strip_vectors(int columns, Body body) {
  UNROLL for (int v = 0; v < kStripVectors; v++) if (v * kLanes < columns)
      body(v, v * kLanes, columns - v * kLanes);
}

// If the state after this row is to be kept.
void save_strip(const StateView& states, int row, size_t offset, size_t bytes, const float* strip) {
  if (states.saves[row] >= 0)
    __builtin_memmove(row_of(states.slots, states.saves[row]) + offset, strip, bytes);
}

}  // namespace
}  // namespace headrace

// How weights that came quantized lie in memory. Only data, as in kernels.h.
//
// A row is cut into units of 16 or 32 inputs, and a unit into 32-bit words. A step is four inputs,
// one in each byte of a word. With S steps in a unit:
//   4 bits       word j has step j in its low nibbles, and step j + S / 2 in its high ones
//   5 or 6 bits  the same, and one more word with the high bits of every step, the first lowest
//   8 bits, FP8  word j is step j
//   floats       the inputs in order
#pragma once

#include <stddef.h>

namespace headrace {

enum Code { kBits4, kBits5, kBits6, kBits8, kFp8, kPlainBfloat16, kPlainFloat32, kCodes };

constexpr int kCodeBits[kCodes] = {4, 5, 6, 8, 8, 16, 32};
constexpr int kUnitInputs[kCodes] = {32, 32, 16, 32, 32, 16, 16};
constexpr int kUnitWords[kCodes] = {4, 5, 3, 8, 8, 8, 16};
constexpr int kOperandBlock = 32;  // activations that share one scale

// A weight is scale * (code - zero) - min. Those that vary lie apart from the codes, in the order
// of their use: where a span starts, [column] of its scales and then of its mins; where a group
// starts, [column] of the int8 levels of each, and then of int8 additions to `zero`.
struct Coding {
  Code code;
  int inputs, group, span;  // whole units
  int first_input;          // of the operand, which has the row once for each order of inputs
  float zero;
  bool halves;  // a span's values are float16, not float32
  bool levels, zeros, mins;
};

// The columns of a panel that have one coding. Any others read as zeros.
//
// Each cache line of a unit's [word][column] lies in a stream of its own, which runs on through
// the next slab. One stream alone would not fill the processor's queue of misses.
struct Slab {
  const Coding* coding;
  const char *codes, *scales;
  ptrdiff_t stream_bytes;             // from one stream to the next
  ptrdiff_t code_bytes, scale_bytes;  // its own: the first in one stream
};

}  // namespace headrace

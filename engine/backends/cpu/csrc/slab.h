// How weights that came quantized lie in memory. Only data, as in kernels.h.
//
// A row is cut into units of 16 or 32 inputs, and a unit into 32-bit words. A step is four inputs,
// one in each byte of a word. With S steps in a unit:
//   4 bits       word j has step j in its low nibbles, and step j + S / 2 in its high ones
//   5 or 6 bits  the same, and one more word with the high bits of every step, the first lowest
//   8 bits, FP8  word j is step j
//   2 bits       word j has steps 4j to 4j + 3, the first lowest
//   3 bits       word j has steps 2j and 2j + 1 in each byte's low six bits. The top two are the
//                low bits of step 6 in word 0, those of step 7 in word 1, and both high ones in 2
//   a codebook   as 4 bits
//   a grid       the low bytes of its entries' indices, and then a word of signs, as of fifth bits
//   floats       the inputs in order
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace headrace {

enum Code {
  kBits4,
  kBits5,
  kBits6,
  kBits8,
  kBits2,      // Q2_K
  kBits3,      // Q3_K
  kCodebook5,  // NVFP4: a codebook whose values have five bits
  kCodebook8,  // IQ4_NL and IQ4_XS
  kGrid4,      // IQ3_S and IQ3_XXS: an entry is four inputs
  kGrid8,      // IQ2_S, IQ2_XS and IQ2_XXS
  kFp8,
  kPlainBfloat16,
  kPlainFloat32,
  kCodes,
  kLastInteger = kGrid8
};

constexpr int kCodeBits[kCodes] = {4, 5, 6, 8, 2, 3, 5, 8, 6, 7, 8, 16, 32};  // once looked up
constexpr int kUnitInputs[kCodes] = {32, 32, 16, 32, 32, 32, 32, 32, 32, 32, 32, 16, 16};
constexpr int kUnitWords[kCodes] = {4, 5, 3, 8, 2, 3, 4, 4, 3, 2, 8, 8, 16};
// The finest group of inputs that can have a scale of its own: a unit, or half of one.
constexpr int kLeastGroup[kCodes] = {32, 32, 16, 32, 16, 16, 16, 32, 32, 16, 32, 16, 16};
constexpr int kOperandBlock = 32;  // activations that share one scale

// What a code's scales can be is fixed where it can be, so that its kernels need not ask.
template <Code kCode>
constexpr bool kHasCodebook = kCode >= kCodebook5 && kCode <= kGrid8;
template <Code kCode>
constexpr bool kHasGrid = kCode == kGrid4 || kCode == kGrid8;
template <Code kCode>
constexpr bool kMayHaveZeros = kCode <= kBits8;
template <Code kCode>
constexpr bool kMayHaveMins = kCode <= kBits2;

enum Levels { kInt8Levels, kNibbleLevels, kFp8Levels };  // a byte of nibbles serves a whole unit

static constexpr Levels levels_of(Code code) {
  if (code == kBits2 || code == kGrid8) return kNibbleLevels;
  return code == kCodebook5 ? kFp8Levels : kInt8Levels;
}

constexpr int kGridEntries = 1024;  // as many as any index can reach
constexpr int kGridMargin = 4;      // words that a lookup may read on either side of an entry

struct alignas(64) Codebook {
  uint8_t values[64];      // the sixteen, repeated for the widest vector
  uint8_t nibbles[2][64];  // their low and their high halves
  // An entry has a magnitude's code for each of its inputs, in the low nibbles of a word. Eight
  // inputs are two steps, of two bits each.
  uint16_t short_grid[kGridEntries];  // the word's upper half lies in the lower one's high nibbles
  uint32_t grid[kGridMargin + kGridEntries + kGridMargin];
  int entries;
};

// A weight is scale * (code - zero) - min. Those that vary lie apart from the codes, in the order
// of their use: where a unit starts, [column] of the high bits of its grid's indices; where a span
// starts, [column] of its scales and then of its mins; where a group starts, [column] of the
// levels of each, and then of int8 additions to `zero`.
struct Coding {
  Code code;
  int inputs;       // whole units
  int group, span;  // multiples of the least group
  int first_input;  // of the operand, which has the row once for each order of inputs
  float zero;
  bool halves;  // a span's values are float16, not float32
  bool levels, zeros, mins, high_indices;
  float level_offset;  // is added to nibbles
  float step;          // between a codebook's whole numbers: a power of two that joins the scale
  const Codebook* codebook;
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

// Reads the codes of a slab. The including file has defined two lookups:
//   translate(table, codes)  byte i is byte codes[i] of the sixteen that `table` repeats
//   look_up(book, pairs)     the two entries of its grid that each lane's halves index: that of the
//                            low half in the lane's low nibbles, and the other in its high ones
#pragma once

#include "linear.h"

namespace headrace {
namespace {

using Words = uint32_t __attribute__((vector_size(sizeof(Ints))));

constexpr int kSlabLead = 1024;  // bytes that are prefetched in each stream; 2048 is slower
constexpr int kStreamVectors = sizeof(Ints) < kCacheLine ? kPanelVectors : 1;
constexpr int kStreamStep = kStreamVectors * sizeof(Ints);  // bytes of a unit in each stream

template <Code kCode>
constexpr int kUnitStreams = kUnitWords[kCode] * kPanelVectors / kStreamVectors;

// Moves the bits at `from` in each byte to `to`, and keeps `count` of them.
ALWAYS_INLINE Words move_bits(Words bytes, int from, int to, int count) {
  const uint32_t mask = (((1u << count) - 1) << to) * 0x01010101;
  return (from < to ? bytes << (to - from) : bytes >> (from - to)) & mask;
}

// One unit of a slab's codes, for all the columns of its panel.
template <Code kCode>
struct Unit {
  static constexpr int kSteps = kUnitInputs[kCode] / 4;

  const char* start;
  ptrdiff_t stream_bytes;

  ALWAYS_INLINE Words word(int index, int v) const {
    const int vector = index * kPanelVectors + v;
    return load<Words>(start + vector / kStreamVectors * stream_bytes +
                       vector % kStreamVectors * sizeof(Words));
  }

  ALWAYS_INLINE void prefetch_ahead() const {
    UNROLL for (int i = 0; i < kUnitStreams<kCode>; i++)
        prefetch<1>(start + i * stream_bytes + kSlabLead);
  }

  // A code in each byte.
  ALWAYS_INLINE Words step(int index, int v) const {
    if constexpr (kCode == kBits8 || kCode == kFp8) {
      return word(index, v);
    } else if constexpr (kCode == kBits2) {
      return move_bits(word(index / 4, v), index % 4 * 2, 0, 2);
    } else if constexpr (kCode == kBits3) {
      if (index < 6) return move_bits(word(index / 2, v), index % 2 * 3, 0, 3);
      return move_bits(word(index - 6, v), 6, 0, 2) | move_bits(word(2, v), index, 2, 1);
    } else {
      constexpr int kHalf = kSteps / 2, kHighBits = kCode < kBits8 ? kCodeBits[kCode] - 4 : 0;
      const Words low = move_bits(word(index % kHalf, v), index / kHalf * 4, 0, 4);
      if constexpr (kHighBits == 0) return low;
      return low | move_bits(word(kHalf, v), index * kHighBits, 4, kHighBits);
    }
  }

  // The low or the high half of each of those bytes.
  ALWAYS_INLINE Words nibbles(int index, int v, bool high) const {
    return move_bits(step(index, v), 4 * high, 0, 4);
  }
};

// A unit whose entries have been looked up in a grid. With its sign, each is a 4-bit code.
template <Code kCode>
class GridUnit {
 public:
  // `high` has the unit's byte of high bits in each lane.
  ALWAYS_INLINE GridUnit(Unit<kCode> unit, const Codebook& book, const Words* high) {
    constexpr int kHighBits = 8 / kEntries;
    constexpr uint32_t kHighMask = ((1 << kHighBits) - 1) * 0x01000100;
    UNROLL for (int v = 0; v < kPanelVectors; v++) {
      signs_[v] = unit.word(kEntries / 4, v);
      // A word's even bytes are looked up together, and so are its odd ones.
      const Words spread = high[v] | high[v] << (16 - 2 * kHighBits);
      UNROLL for (int pair = 0; pair < kEntries / 2; pair++) {
        const int first = pair / 2 * 4 + pair % 2;
        const Words low = unit.word(pair / 2, v) >> pair % 2 * 8 & 0x00ff00ff;
        const Words indices = low | (spread << (8 - first * kHighBits) & kHighMask);
        pairs_[pair][v] = Words(look_up(book, Ints(indices)));
      }
    }
  }

  ALWAYS_INLINE Words step(int index, int v) const {
    constexpr int kSteps = 8 / kEntries;  // in an entry
    const int entry = index / kSteps, at = entry % 4 / 2 * 4 + index % kSteps * 2;
    const Words pair = pairs_[entry / 4 * 2 + entry % 2][v];
    return move_bits(pair, at, 0, 4 - kSteps) | move_bits(signs_[v], index, 3, 1);
  }

 private:
  static constexpr int kEntries = kCode == kGrid4 ? 8 : 4;

  Words pairs_[kEntries / 2][kPanelVectors], signs_[kPanelVectors];
};

// The values that a codebook gives to 4-bit codes.
template <class Codes>
struct Translated {
  const Codes& codes;
  const Codebook& book;

  ALWAYS_INLINE Words step(int index, int v) const {
    return Words(translate(load<Ints>(book.values), Ints(codes.step(index, v))));
  }

  ALWAYS_INLINE Words nibbles(int index, int v, bool high) const {
    return Words(translate(load<Ints>(book.nibbles[high]), Ints(codes.step(index, v))));
  }
};

// The value of the e4m3 number in each lane's highest byte.
ALWAYS_INLINE Floats decode_fp8(Words codes) {
  // As a normal float this is right from 2 ** -6 up, and halfway to there for a subnormal code.
  const Floats normal = Floats((codes >> 4 & 0x07f00000) + (120 << 23));
  const Floats magnitude = min(normal, mul_add(normal, splat(2), splat(-0x1p-6f)));
  return Floats(Words(magnitude) | (codes & 0x80000000));
}

}  // namespace
}  // namespace headrace

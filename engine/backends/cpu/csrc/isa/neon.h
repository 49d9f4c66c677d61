// NEON with dot products: 32 registers of four lanes, 24 of them for a 6 x 4 tile of sums.
#pragma once

#include <arm_neon.h>

#include "../kernels.h"

namespace headrace {
namespace {

constexpr int kLanes = 4, kRegisters = 32, kTileRows = 6, kPanelVectors = 4;
constexpr int kStreams = 4, kUnrolledSteps = 1;
using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

Floats mul_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

Floats add_product(Floats sum, Floats a, Floats b) { return vfmaq_f32(sum, a, b); }

Ints load_bytes(const void* from) {
  uint32_t four;
  __builtin_memcpy(&four, from, sizeof four);
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(four))));
}

Floats load_halves(const void* from) {
  return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(static_cast<const uint8_t*>(from))));
}

Ints translate(Ints table, Ints codes) {
  return Ints(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(codes)));
}

Ints look_up(const Codebook& book, Ints pairs) {
  const uint32_t* table = book.grid + kGridMargin;
  const auto four = [&](int shift) {
    const uint64x2_t at = uint64x2_t(pairs);  // two moves out of the vector unit, not eight
    const auto word = [&](int i) { return int(table[at[i / 2] >> (i % 2 * 32 + shift) & 0xffff]); };
    return Ints{word(0), word(1), word(2), word(3)};
  };
  return four(0) | four(16) << 4;
}

unsigned lane_bits(Ints mask) { return vaddvq_s32(mask & Ints{1, 2, 4, 8}); }

}  // namespace
}  // namespace headrace

#include "../kernels/table.h"

namespace headrace {
namespace {

// Multiplies are by element: an input comes by a plain load, where a broadcast takes a vector pipe.
struct WideningLaneDot : WideningDot {
  static float input(const Input* x, int step) { return x[step]; }
  static Sum add(Sum sum, Floats w, float x) {
    asm("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sum) : "w"(w), "w"(x));
    return sum;
  }
};

ALWAYS_INLINE Ints add_dots(Ints sum, Ints weights, int32_t inputs) {
  asm("sdot %0.4s, %1.16b, %2.4b[0]"
      : "+w"(sum)
      : "w"(weights), "w"(__builtin_bit_cast(float, inputs)));
  return sum;
}

struct Int8Dot {
  using Weight = int8_t;
  using Input = int8_t;
  using Sum = Ints;
  static constexpr int kDepth = 4, kSteps = 1, kGroup = kInt8Group, kZeroPoint = 0;
  static Ints weights(const Weight* w, int) { return load<Ints>(w); }
  static int32_t input(const Input* x, int) { return load<int32_t>(x); }
  static Sum add(Sum sum, Ints w, int32_t x) { return add_dots(sum, w, x); }
  static void put(Input* to, Ints levels) {
    using Bytes = int8_t __attribute__((vector_size(kLanes)));
    store(to, __builtin_convertvector(levels, Bytes));
  }
};

struct CodeDot {
  using Partial = Ints;
  static constexpr int kCapacity = INT32_MAX;
  static constexpr bool kSigned = true;
  static Partial add(Partial sum, Words codes, Ints x) { return add_dots(sum, Ints(codes), x[0]); }
};

}  // namespace
}  // namespace headrace

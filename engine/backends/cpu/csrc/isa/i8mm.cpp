// NEON with matrix products in int8 and bfloat16, as on Graviton 3 and later, Axion and Grace.
#include "neon.h"

namespace headrace {
namespace {

// bfdot, for attention, whose pages are two deep. By element, as `add_dots` is.
struct Bfloat16Dot {
  using Weight = Bfloat16;
  using Input = Bfloat16;
  using Sum = Floats;
  static constexpr int kDepth = 2, kSteps = 1;
  static Ints weights(const Weight* w, int) { return load<Ints>(w); }
  static float input(const Input* x, int) { return load<float>(x); }
  static Sum add(Sum sum, Ints w, float x) {
    asm("bfdot %0.4s, %1.8h, %2.2h[0]" : "+w"(sum) : "w"(w), "w"(x));
    return sum;
  }
  static void put(Input* to, Floats x) { store(to, vcvt_bf16_f32(x)); }
};

// bfmmla: twice the products of bfdot.
struct Bfloat16PairDot : Bfloat16Dot {
  static constexpr int kDepth = 4;
  static Sum add_pairs(Sum sum, Ints rows, Ints columns) {
    asm("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(rows), "w"(columns));
    return sum;
  }
};

// smmla: twice the products of sdot.
struct Int8PairDot : Int8Dot {
  static constexpr int kDepth = 8;
  static Sum add_pairs(Sum sum, Ints rows, Ints columns) {
    asm("smmla %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(rows), "w"(columns));
    return sum;
  }
};

// Codes must be regrouped for smmla, which pays only where many rows share them.
struct CodePairDot : CodeDot, Int8PairDot {};

}  // namespace

constinit const Kernels kI8mmKernels =
    kernel_table<Bfloat16Dot, Bfloat16PairDot, Int8PairDot, CodeDot, CodePairDot>();

}  // namespace headrace

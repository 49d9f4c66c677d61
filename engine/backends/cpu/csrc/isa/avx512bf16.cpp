// AVX-512 with bfloat16 arithmetic, as on Zen 4 and later.

// Zen fetches one stream at full speed. Loads that hop between eight get half to three quarters.
#define HEADRACE_STREAMS 1
#include "avx512vnni.h"

namespace headrace {
namespace {

// vdpbf16ps: both sides are bfloat16, and the sum is float32.
struct Bfloat16Dot {
  using Weight = Bfloat16;
  using Input = Bfloat16;
  using Sum = Floats;
  static constexpr int kDepth = 2, kSteps = 1;
  static __m512bh weights(const Weight* w, int) { return load<__m512bh>(w); }
  static __m512bh input(const Input* x, int) { return __m512bh(Ints{} + load<int32_t>(x)); }
  static Sum add(Sum sum, __m512bh w, __m512bh x) { return _mm512_dpbf16_ps(sum, w, x); }
  static void put(Input* to, Floats x) { store(to, _mm512_cvtneps_pbh(x)); }
};

}  // namespace

constinit const Kernels kAvx512Bf16Kernels =
    kernel_table<Bfloat16Dot, Bfloat16Dot, Int8Dot, CodeDot>();

}  // namespace headrace

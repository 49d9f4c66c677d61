// AVX-512 with BF16 and VNNI: 32 registers of sixteen lanes, 24 of them for an 8 x 3 tile of sums.
#include <immintrin.h>

#include "../kernels.h"

namespace headrace {
namespace {

constexpr int kLanes = 16, kRegisters = 32, kTileRows = 8, kPanelVectors = 3;
using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

Floats mul_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
Floats add_product(Floats sum, Floats a, Floats b) { return mul_add(a, b, sum); }
unsigned lane_bits(Ints mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)); }

}  // namespace
}  // namespace headrace

#include "../kernels/table.h"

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

// vpdpbusd: unsigned weights times signed inputs, four to a lane.
struct Int8Dot {
  using Weight = uint8_t;
  using Input = int8_t;
  using Sum = Ints;
  static constexpr int kDepth = 4, kSteps = 1, kZeroPoint = 128;
  static __m512i weights(const Weight* w, int) { return load<__m512i>(w); }
  static __m512i input(const Input* x, int) { return __m512i(Ints{} + load<int32_t>(x)); }
  static Sum add(Sum sum, __m512i w, __m512i x) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), w, x));
  }
  static void put(Input* to, Ints levels) {
    using Bytes = int8_t __attribute__((vector_size(kLanes)));
    store(to, __builtin_convertvector(levels, Bytes));
  }
};

}  // namespace

constinit const Kernels kAvx512Kernels = kernel_table<Bfloat16Dot, Int8Dot>();

}  // namespace headrace

// AVX2 with FMA: sixteen registers of eight lanes, twelve of them for a 6 x 2 tile of sums.
#include <immintrin.h>

#include "../kernels.h"

namespace headrace {
namespace {

constexpr int kLanes = 8, kRegisters = 16, kTileRows = 6, kPanelVectors = 2;
using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

Floats mul_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// Left to choose the instruction's form, the compiler moves sums around until they spill.
Floats add_product(Floats sum, Floats a, Floats b) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

unsigned lane_bits(Ints mask) { return _mm256_movemask_ps(__m256(mask)); }

}  // namespace
}  // namespace headrace

#include "../kernels/table.h"

namespace headrace {
namespace {

// Widened to 16 bits, because the 8-bit multiply (vpmaddubsw) saturates.
struct Int8Dot {
  using Weight = int8_t;
  using Input = int16_t;
  using Sum = Ints;
  static constexpr int kDepth = 2, kSteps = 1, kZeroPoint = 0;
  static __m256i weights(const Weight* w, int) { return _mm256_cvtepi8_epi16(load<__m128i>(w)); }
  static __m256i input(const Input* x, int) { return _mm256_set1_epi32(load<int32_t>(x)); }
  static Sum add(Sum sum, __m256i w, __m256i x) { return sum + Ints(_mm256_madd_epi16(w, x)); }
  static void put(Input* to, Ints levels) {
    const auto wide = __m256i(levels);
    store(to, _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1)));
  }
};

}  // namespace

constinit const Kernels kAvx2Kernels = kernel_table<WideningDot, Int8Dot>();

}  // namespace headrace

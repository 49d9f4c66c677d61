// AVX2 with FMA: sixteen registers of eight lanes, twelve of them for a 6 x 2 tile of sums.
#include <immintrin.h>

#include "../kernels.h"

namespace headrace {
namespace {

constexpr int kLanes = 8, kRegisters = 16, kTileRows = 6, kPanelVectors = 2;
// A step is so short that its loop counts. Eight streams cost Zen 3 a sixth of its bandwidth.
constexpr int kStreams = 4, kUnrolledSteps = 4;
using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

Floats mul_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// Left to choose the instruction's form, the compiler moves sums around until they spill.
Floats add_product(Floats sum, Floats a, Floats b) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

Ints load_bytes(const void* from) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }

Floats load_halves(const void* from) {
  return _mm256_cvtph_ps(*static_cast<const __m128i_u*>(from));
}

Ints translate(Ints table, Ints codes) {
  return Ints(_mm256_shuffle_epi8(__m256i(table), __m256i(codes)));
}

// Each word is blended in from a load that has it in the right lane. The gather instruction is
// microcoded on Zen, and on Intel processors that are patched against Downfall.
inline __attribute__((always_inline)) Ints look_up(const Codebook& book, Ints pairs) {
  const uint32_t* table = book.grid + kGridMargin;
  asm("" : "+m"(pairs));  // loading a lane is cheaper than extracting it
  const auto four = [&](int first, int shift) __attribute__((always_inline)) {
    const auto around = [&](int lane) __attribute__((always_inline)) {
      const size_t index = uint32_t(pairs[first + lane]) >> shift & 0xffff;
      return *reinterpret_cast<const __m128i_u*>(table + index - lane);
    };
    const __m128i two = _mm_blend_epi32(around(0), around(1), 2);
    return _mm_blend_epi32(_mm_blend_epi32(two, around(2), 4), around(3), 8);
  };
  return Ints(_mm256_set_m128i(four(4, 0), four(0, 0))) |
         Ints(_mm256_set_m128i(four(4, 16), four(0, 16))) << 4;
}

unsigned lane_bits(Ints mask) { return _mm256_movemask_ps(__m256(mask)); }

}  // namespace
}  // namespace headrace

#include "../kernels/table.h"

namespace headrace {
namespace {

// vpmaddwd: twice the products of a float32 multiply-add, and its add can go to a spare port.
struct Int16Dot {
  using Weight = int16_t;
  using Input = int16_t;
  using Sum = Ints;
  static constexpr int kDepth = 2, kSteps = 1, kGroup = kInt16Group, kZeroPoint = 0;
  static __m256i weights(const Weight* w, int) { return load<__m256i>(w); }
  static __m256i input(const Input* x, int) { return _mm256_set1_epi32(load<int32_t>(x)); }
  // As one piece, or the compiler gathers products until they spill.
  static Sum add(Sum sum, __m256i w, __m256i x) {
    __m256i product;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(w), "x"(x));
    return sum;
  }
  static void put(Input* to, Ints levels) {
    const auto wide = __m256i(levels);
    store(to, _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1)));
  }
};

// Widened to 16 bits, because the 8-bit multiply (vpmaddubsw) saturates.
struct Int8Dot : Int16Dot {
  using Weight = int8_t;
  static constexpr int kGroup = kInt8Group;
  static __m256i weights(const Weight* w, int) { return _mm256_cvtepi8_epi16(load<__m128i>(w)); }
};

// vpmaddubsw, which cannot saturate on codes of up to six bits.
struct CodeDot : PairedCodeDot {
  // As one piece, or the compiler gathers products until they spill.
  static Partial add(Partial sum, Words codes, Ints x) {
    Partial product;
    asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
        : "+x"(sum), "=&x"(product)
        : "x"(codes), "x"(x));
    return sum;
  }
  static Ints widen(Partial sum) {
    return Ints(_mm256_madd_epi16(__m256i(sum), __m256i(Partial{} + 1)));
  }
};

}  // namespace

constinit const Kernels kAvx2Kernels = kernel_table<WideningDot, Int16Dot, Int8Dot, CodeDot>();

}  // namespace headrace

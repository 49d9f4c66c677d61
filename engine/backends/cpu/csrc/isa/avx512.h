// AVX-512: 32 registers of sixteen lanes, 24 of them for an 8 x 3 tile of sums.
#pragma once

#include <immintrin.h>

#include "../kernels.h"

namespace headrace {
namespace {

constexpr int kLanes = 16, kRegisters = 32, kTileRows = 8, kPanelVectors = 3;
#ifndef HEADRACE_STREAMS
#define HEADRACE_STREAMS 8
#endif
constexpr int kStreams = HEADRACE_STREAMS, kUnrolledSteps = 1;
using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

Floats mul_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

// Left to choose the instruction's form, the compiler moves sums from register to register.
Floats add_product(Floats sum, Floats a, Floats b) {
#ifdef HEADRACE_EMULATE_AVX512
  return mul_add(a, b, sum);
#else
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#endif
}

// With a full mask: GCC 12 warns about the plain forms.
Ints load_bytes(const void* from) {
  return Ints(_mm512_maskz_cvtepi8_epi32(0xffff, *static_cast<const __m128i_u*>(from)));
}

Floats load_halves(const void* from) {
  return _mm512_maskz_cvtph_ps(0xffff, *static_cast<const __m256i_u*>(from));
}

Ints translate(Ints table, Ints codes) {
  return Ints(_mm512_shuffle_epi8(__m512i(table), __m512i(codes)));
}

// Permutes 64 entries at a time. A gather is microcoded on Zen, and on Intel processors that are
// patched against Downfall.
template <int kEntries>
inline __attribute__((always_inline)) __m512i permute(const uint16_t* table, __m512i indices) {
  const __mmask32 upper = _mm512_test_epi16_mask(indices, __m512i(Ints{} + kEntries / 2 * 0x10001));
  if constexpr (kEntries == 128) {
    const auto* rows = reinterpret_cast<const __m512i*>(table);
    const __m512i some = _mm512_mask2_permutex2var_epi16(rows[0], indices, ~upper, rows[1]);
    return _mm512_mask2_permutex2var_epi16(rows[2], some, upper, rows[3]);  // of those left
  } else {
    return _mm512_mask_blend_epi16(upper, permute<kEntries / 2>(table, indices),
                                   permute<kEntries / 2>(table + kEntries / 2, indices));
  }
}

inline __attribute__((always_inline)) Ints look_up(const Codebook& book, Ints pairs) {
  const __m512i indices = __m512i(pairs);
  const Ints both = Ints(book.entries <= 256   ? permute<256>(book.short_grid, indices)
                         : book.entries <= 512 ? permute<512>(book.short_grid, indices)
                                               : permute<1024>(book.short_grid, indices));
  const Ints swapped = (both ^ both >> 12) & 0xf0f0;  // the nibbles that are in each other's places
  return both ^ swapped ^ swapped << 12;
}

unsigned lane_bits(Ints mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)); }

}  // namespace
}  // namespace headrace

#include "../kernels/table.h"

namespace headrace {
namespace {

// vpmaddwd: as fast as a float32 multiply-add, with nothing to widen.
struct Int16Dot {
  using Weight = int16_t;
  using Input = int16_t;
  using Sum = Ints;
  static constexpr int kDepth = 2, kSteps = 1, kGroup = kInt16Group, kZeroPoint = 0;
  static __m512i weights(const Weight* w, int) { return load<__m512i>(w); }
  static __m512i input(const Input* x, int) { return __m512i(Ints{} + load<int32_t>(x)); }
  // As one piece, or the compiler gathers products until they spill.
  static Sum add(Sum sum, __m512i w, __m512i x) {
#ifdef HEADRACE_EMULATE_AVX512
    return sum + Ints(_mm512_madd_epi16(w, x));
#else
    __m512i product;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(w), "v"(x));
    return sum;
#endif
  }
  static void put(Input* to, Ints levels) {
    using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));
    store(to, __builtin_convertvector(levels, Shorts));
  }
};

}  // namespace
}  // namespace headrace

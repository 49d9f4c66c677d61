// Stands in for the compiler's header, so that the AVX-512 kernels run with only AVX2.
// Each function does what its instruction is documented to do.
#pragma once

#include <stdint.h>

typedef float __m512 __attribute__((vector_size(64)));
typedef long long __m512i __attribute__((vector_size(64)));
typedef long long __m256i __attribute__((vector_size(32)));
typedef long long __m256i_u __attribute__((vector_size(32), aligned(1)));
typedef long long __m128i_u __attribute__((vector_size(16), aligned(1)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));
typedef uint16_t __m256bh __attribute__((vector_size(32)));
typedef uint32_t __mmask32;
typedef uint16_t Halfwords __attribute__((vector_size(64)));
typedef int32_t Dwords __attribute__((vector_size(64)));

#define EMULATED static __attribute__((noinline, unused))

// The bfloat16 instructions take denormals for zero.
static inline __m512 flushed(Dwords bits) {
  const Dwords has_exponent = -(bits & 0x7f800000) >> 31;
  return __m512(bits & (has_exponent | INT32_MIN));
}

EMULATED __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

EMULATED uint16_t _mm512_test_epi32_mask(__m512i a, __m512i b) {
  uint16_t mask = 0;
  for (int i = 0; i < 16; i++) mask |= (Dwords(a & b)[i] != 0) << i;
  return mask;
}

// The product of two bfloat16 values is exact, so these round as fused multiply-adds do.
EMULATED __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  sum = flushed(Dwords(sum)) + flushed(Dwords(a) & ~0xffff) * flushed(Dwords(b) & ~0xffff);
  sum = flushed(Dwords(sum)) + flushed(Dwords(a) << 16) * flushed(Dwords(b) << 16);
  return flushed(Dwords(sum));
}

EMULATED __m256bh _mm512_cvtneps_pbh(__m512 x) {
  __m256bh result{};
  for (int i = 0; i < 16; i++) {
    const uint32_t bits = Dwords(flushed(Dwords(x)))[i];
    result[i] = x[i] != x[i] ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  return result;
}

EMULATED __m512i _mm512_cvtepi8_epi16(__m256i x) {
  typedef int8_t Bytes __attribute__((vector_size(32)));
  typedef int16_t Words __attribute__((vector_size(64)));
  return __m512i(__builtin_convertvector(Bytes(x), Words));
}

EMULATED __m512i _mm512_maskz_cvtepi8_epi32(uint16_t mask, __m128i_u x) {
  typedef int8_t Bytes __attribute__((vector_size(16)));
  Dwords result{};
  for (int i = 0; i < 16; i++) result[i] = mask >> i & 1 ? Bytes(x)[i] : 0;
  return __m512i(result);
}

EMULATED __m512 _mm512_maskz_cvtph_ps(uint16_t mask, __m256i_u x) {
  typedef _Float16 Halves __attribute__((vector_size(32)));
  __m512 result{};
  for (int i = 0; i < 16; i++) result[i] = mask >> i & 1 ? float(Halves(x)[i]) : 0;
  return result;
}

EMULATED __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  const Dwords low = (Dwords(a) << 16 >> 16) * (Dwords(b) << 16 >> 16);
  return __m512i(low + (Dwords(a) >> 16) * (Dwords(b) >> 16));
}

EMULATED __m512i _mm512_dpwssd_epi32(__m512i sum, __m512i a, __m512i b) {
  return __m512i(Dwords(sum) + Dwords(_mm512_madd_epi16(a, b)));
}

EMULATED __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  Dwords result = Dwords(sum);
  for (int shift = 0; shift < 32; shift += 8)
    result += (Dwords(a) >> shift & 0xff) * (Dwords(b) << (24 - shift) >> 24);
  return __m512i(result);
}

// Within each sixteen bytes. An index with its top bit set gives zero.
EMULATED __m512i _mm512_shuffle_epi8(__m512i table, __m512i indices) {
  typedef int8_t Bytes __attribute__((vector_size(64)));
  Bytes result{};
  for (int i = 0; i < 64; i++)
    if (const int8_t at = Bytes(indices)[i]; at >= 0)
      result[i] = Bytes(table)[i / 16 * 16 + at % 16];
  return __m512i(result);
}

EMULATED __mmask32 _mm512_test_epi16_mask(__m512i a, __m512i b) {
  __mmask32 mask = 0;
  for (int i = 0; i < 32; i++) mask |= __mmask32{Halfwords(a & b)[i] != 0} << i;
  return mask;
}

EMULATED __m512i _mm512_mask_blend_epi16(__mmask32 mask, __m512i a, __m512i b) {
  Halfwords result{};
  for (int i = 0; i < 32; i++) result[i] = Halfwords(mask >> i & 1 ? b : a)[i];
  return __m512i(result);
}

// A lane outside the mask keeps its index.
EMULATED __m512i _mm512_mask2_permutex2var_epi16(__m512i a, __m512i indices, __mmask32 mask,
                                                 __m512i b) {
  Halfwords result = Halfwords(indices);
  for (int i = 0; i < 32; i++)
    if (mask >> i & 1) result[i] = Halfwords(result[i] & 32 ? b : a)[result[i] & 31];
  return __m512i(result);
}

// Stands in for the compiler's header, so that the AVX-512 kernels run on any x86 processor.
// Each function follows the instruction's pseudocode in Intel's manual, lane by lane.
#pragma once

#include <stdint.h>

typedef float __m512 __attribute__((vector_size(64)));
typedef long long __m512i __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));
typedef uint16_t __m256bh __attribute__((vector_size(32)));
typedef int32_t Dwords __attribute__((vector_size(64)));
typedef int8_t SignedBytes __attribute__((vector_size(64)));

#define EMULATED static __attribute__((noinline))

// The bfloat16 instructions take denormals for zero.
static inline float flushed(float x) { return __builtin_fabsf(x) < __FLT_MIN__ ? x * 0 : x; }
static inline float widened(uint32_t x) { return flushed(__builtin_bit_cast(float, x << 16)); }

EMULATED __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

EMULATED uint16_t _mm512_test_epi32_mask(__m512i a, __m512i b) {
  uint16_t mask = 0;
  for (int i = 0; i < 16; i++) mask |= (Dwords(a & b)[i] != 0) << i;
  return mask;
}

EMULATED __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  for (int i = 0; i < 16; i++)
    for (int j = 2 * i + 1; j >= 2 * i; j--)
      sum[i] = flushed(__builtin_fmaf(widened(a[j]), widened(b[j]), flushed(sum[i])));
  return sum;
}

EMULATED __m256bh _mm512_cvtneps_pbh(__m512 x) {
  __m256bh result{};
  for (int i = 0; i < 16; i++) {
    const uint32_t bits = __builtin_bit_cast(uint32_t, flushed(x[i]));
    result[i] = x[i] != x[i] ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  return result;
}

EMULATED __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  Dwords result = Dwords(sum);
  for (int i = 0; i < 64; i++) result[i / 4] += uint8_t(SignedBytes(a)[i]) * SignedBytes(b)[i];
  return __m512i(result);
}

// AVX-512 with VNNI: 32 registers of sixteen lanes, 24 of them for an 8 x 3 tile of sums.
#pragma once

#include <immintrin.h>

#include "../kernels.h"

namespace headrace {
namespace {

constexpr int kLanes = 16, kRegisters = 32, kTileRows = 8, kPanelVectors = 3;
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

unsigned lane_bits(Ints mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)); }

}  // namespace
}  // namespace headrace

#include "../kernels/table.h"

namespace headrace {
namespace {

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
}  // namespace headrace

// The int8 multiply of every processor with AVX-512 VNNI.
#pragma once

#include "avx512.h"

namespace headrace {
namespace {

// vpdpbusd: unsigned weights times signed inputs, four to a lane.
struct Int8Dot {
  using Weight = uint8_t;
  using Input = int8_t;
  using Sum = Ints;
  static constexpr int kDepth = 4, kSteps = 1, kGroup = kInt8Group, kZeroPoint = 128;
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

struct CodeDot {
  using Partial = Ints;
  static constexpr int kCapacity = INT32_MAX;
  // Given the intrinsic, the compiler moves sums from register to register.
  static Partial add(Partial sum, Words codes, Ints x) {
#ifdef HEADRACE_EMULATE_AVX512
    return Int8Dot::add(sum, __m512i(codes), __m512i(x));
#else
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(x));
    return sum;
#endif
  }
};

}  // namespace
}  // namespace headrace

// Scalar conversions. They are static, so each instruction set keeps its own copy.
#pragma once

#include <stdint.h>

namespace headrace {

enum class Bfloat16 : uint16_t {};

static inline float widen(float x) { return x; }
static inline float widen(Bfloat16 x) { return __builtin_bit_cast(float, uint32_t(x) << 16); }

static inline void narrow(float x, float& to) { to = x; }
static inline void narrow(float x, Bfloat16& to) {
  const auto bits = __builtin_bit_cast(uint32_t, x);
  const uint32_t nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  to = Bfloat16(x == x ? nearest_even : 0x7fc0);
}

}  // namespace headrace

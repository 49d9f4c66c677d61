// AVX-512 without VNNI, as on Skylake.
#include "avx512.h"

namespace headrace {
namespace {

// Widened to 16 bits, because the 8-bit multiply (vpmaddubsw) saturates.
struct Int8Dot : Int16Dot {
  using Weight = int8_t;
  static constexpr int kGroup = kInt8Group;
  static __m512i weights(const Weight* w, int) { return _mm512_cvtepi8_epi16(load<__m256i>(w)); }
};

}  // namespace

constinit const Kernels kAvx512Kernels = kernel_table<WideningDot, Int16Dot, Int8Dot>();

}  // namespace headrace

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

// vpmaddubsw, which cannot saturate on codes of up to six bits.
struct CodeDot : PairedCodeDot {
  // As one piece, or the compiler gathers products until they spill.
  static Partial add(Partial sum, Words codes, Ints x) {
#ifdef HEADRACE_EMULATE_AVX512
    return PairedCodeDot::add(sum, codes, x);
#else
    Partial product;
    asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
        : "+v"(sum), "=&v"(product)
        : "v"(codes), "v"(x));
    return sum;
#endif
  }
  static Ints widen(Partial sum) {
    return Ints(_mm512_madd_epi16(__m512i(sum), __m512i(Partial{} + 1)));
  }
};

}  // namespace

constinit const Kernels kAvx512Kernels = kernel_table<WideningDot, Int16Dot, Int8Dot, CodeDot>();

}  // namespace headrace

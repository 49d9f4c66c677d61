// AVX-512 with VNNI, as on Cascade Lake and later.
#include "avx512vnni.h"

namespace headrace {
namespace {

// vpdpwssd: twice the products of a float32 multiply-add.
struct FusedInt16Dot : Int16Dot {
  static Sum add(Sum sum, __m512i w, __m512i x) {
    return Ints(_mm512_dpwssd_epi32(__m512i(sum), w, x));
  }
};

}  // namespace

constinit const Kernels kAvx512VnniKernels =
    kernel_table<WideningDot, FusedInt16Dot, Int8Dot, CodeDot>();

}  // namespace headrace

// AVX-512 without bfloat16 arithmetic, as on Cascade Lake and Ice Lake.
#include "avx512.h"

namespace headrace {

constinit const Kernels kAvx512Kernels = kernel_table<WideningDot, Int8Dot>();

}  // namespace headrace

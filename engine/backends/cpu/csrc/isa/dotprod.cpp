// NEON with dot products, as on Graviton 2, Ampere Altra and Apple silicon.
#include "neon.h"

namespace headrace {

constinit const Kernels kDotprodKernels =
    kernel_table<WideningLaneDot, WideningLaneDot, Int8Dot, CodeDot>();

}  // namespace headrace

#include "arm_features.h"

#if defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

namespace headrace {

ArmFeatures arm_features() {
#if defined(__APPLE__)
  const auto has = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
  };
  return {.dotprod = has("hw.optional.arm.FEAT_DotProd"),
          .i8mm = has("hw.optional.arm.FEAT_I8MM"),
          .bf16 = has("hw.optional.arm.FEAT_BF16"),
          .apple = true};
#elif defined(__linux__)
  // By number, since an older C library has no names for them all.
  constexpr int kCpuId = 11, kDotprod = 20, kI8mm = 13, kBf16 = 14, kAppleImplementer = 0x61;
  const auto has = [](int word, int bit) { return bool(getauxval(word) >> bit & 1); };
  unsigned long identity = 0;
  if (has(AT_HWCAP, kCpuId)) asm volatile("mrs %0, midr_el1" : "=r"(identity));
  return {.dotprod = has(AT_HWCAP, kDotprod),
          .i8mm = has(AT_HWCAP2, kI8mm),
          .bf16 = has(AT_HWCAP2, kBf16),
          .apple = (identity >> 24 & 0xff) == kAppleImplementer};
#else
  return {};
#endif
}

}  // namespace headrace

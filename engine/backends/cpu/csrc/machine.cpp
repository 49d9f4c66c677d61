#include "machine.h"

#include <stdexcept>
#include <utility>

#include "amx_set.h"
#include "arm_features.h"

namespace headrace {

#ifdef HEADRACE_EMULATE_AVX512
constexpr bool kEmulatesAvx512 = true;
#else
[[maybe_unused]] constexpr bool kEmulatesAvx512 = false;
#endif

std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  const bool bf16 = kEmulatesAvx512 || (vnni && __builtin_cpu_supports("avx512bf16"));
  if (bf16) sets.push_back({"avx512bf16", &kAvx512Bf16Kernels});
  if (kEmulatesAvx512 || vnni) sets.push_back({"avx512vnni", &kAvx512VnniKernels});
  // Intel's cores run vpdpwssd on both of their vector ports, which vdpbf16ps cannot beat.
  if (sets.size() == 2 && __builtin_cpu_is("intel")) std::swap(sets[0], sets[1]);
  if (const Kernels* amx = bf16 ? request_amx() : nullptr) sets.insert(sets.begin(), {"amx", amx});
  if (kEmulatesAvx512 || avx512) sets.push_back({"avx512", &kAvx512Kernels});
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    sets.push_back({"avx2", &kAvx2Kernels});
#endif
#ifdef __aarch64__
  const ArmFeatures arm = arm_features();
  if (arm.dotprod && arm.i8mm && arm.bf16) sets.push_back({"i8mm", &kI8mmKernels});
  if (arm.dotprod) sets.push_back({"dotprod", &kDotprodKernels});
  // Apple's cores get no more products a cycle from the matrix instructions.
  if (sets.size() == 2 && arm.apple) std::swap(sets[0], sets[1]);
#endif
  sets.push_back({"portable", &kPortableKernels});
  return sets;
}

static const Kernels& find_kernels(const std::string& name) {
  for (const auto& set : instruction_sets())
    if (set.name == name) return *set.kernels;
  throw std::invalid_argument("this processor cannot run the kernels for " + name);
}

Machine::Machine(const std::string& instruction_set, int threads, bool openmp)
    : kernels(find_kernels(instruction_set)), threads(threads), pool(threads, openmp) {}

}  // namespace headrace

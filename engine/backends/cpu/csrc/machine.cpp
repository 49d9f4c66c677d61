#include "machine.h"

#include "check.h"

namespace headrace {

#ifdef __x86_64__
static bool has_avx512() {
#ifdef HEADRACE_EMULATE_AVX512
  return true;
#endif
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl");
}
#endif

std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  if (has_avx512()) sets.push_back({"avx512", &kAvx512Kernels});
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    sets.push_back({"avx2", &kAvx2Kernels});
#endif
  sets.push_back({"portable", &kPortableKernels});
  return sets;
}

static const Kernels& find_kernels(const std::string& name) {
  for (const auto& set : instruction_sets())
    if (set.name == name) return *set.kernels;
  throw std::invalid_argument("this processor cannot run the kernels for " + name);
}

Machine::Machine(const std::string& instruction_set, int threads)
    : kernels(find_kernels(instruction_set)), threads(threads) {
  require(threads > 0, "there must be at least one thread");
}

}  // namespace headrace

#include "xla_ffi/cpu/instruction_sets.h"

#include <atomic>

namespace jaxnorm::cpu {

static std::atomic<const InstructionSet*> chosen;

const std::vector<InstructionSet>& InstructionSets() {
  static const auto sets = [] {
    std::vector<InstructionSet> found = {{"baseline", &kBaselinePasses, kBaselineRows}};
#ifdef __x86_64__
    // The flags in CMakeLists.txt, less F16C: every processor with AVX2 has it.
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
    found.push_back({"avx2", &kAvx2Passes, kAvx2Rows});
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      found.push_back({"avx512", &kAvx512Passes, kAvx512Rows});
    }
#endif
    return found;
  }();
  return sets;
}

const InstructionSet& ActiveInstructionSet() { return chosen ? *chosen : InstructionSets().back(); }

void UseInstructionSet(size_t index) { chosen = &InstructionSets().at(index); }

}  // namespace jaxnorm::cpu

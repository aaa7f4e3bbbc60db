#pragma once

#include <vector>

#include "xla_ffi/cpu/passes.h"
#include "xla_ffi/cpu/rows/task.h"

namespace jaxnorm::cpu {

struct InstructionSet {
  const char* name;
  const PassTable* passes;
  RowKernel rows;
};

// Those that this processor has, the best last.
const std::vector<InstructionSet>& InstructionSets();

// The one that every call in the process takes: the best, unless another was chosen.
const InstructionSet& ActiveInstructionSet();
void UseInstructionSet(size_t index);

}  // namespace jaxnorm::cpu

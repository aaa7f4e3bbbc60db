#include <nanobind/nanobind.h>

#include "xla_ffi/cpu/handlers.h"
#include "xla_ffi/cpu/instruction_sets.h"

namespace jaxnorm::cpu {

NB_MODULE(_cpu, module) {
  module.def("handlers", [] {
    nanobind::dict table;
    for (int i = 0; i < kOpCount; ++i) {
      const Op op = static_cast<Op>(i);
      table[OpName(op)] = nanobind::capsule(reinterpret_cast<void*>(HandlerOf(op)));
    }
    return table;
  });
  module.def("instruction_sets", [] {
    nanobind::list names;
    for (const auto& set : InstructionSets()) names.append(set.name);
    return names;
  });
  module.def("instruction_set", [] { return ActiveInstructionSet().name; });
  module.def("use_instruction_set", UseInstructionSet);
}

}  // namespace jaxnorm::cpu

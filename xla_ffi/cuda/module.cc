// jaxnorm._cuda: the handlers, and what Python must know to call them.
#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "xla_ffi/cuda/handlers.h"
#include "xla_ffi/cuda/launch.h"
#include "xla_ffi/cuda/probe.h"

namespace jaxnorm::cuda {
namespace {

Op OpAt(int ordinal) {
  if (ordinal < 0 || ordinal >= kOpCount) throw std::invalid_argument("the operation is unknown");
  return static_cast<Op>(ordinal);
}

// For each operation's name, the capsules of its stages.
nanobind::dict Handlers() {
  nanobind::dict table;
  for (int i = 0; i < kOpCount; ++i) {
    nanobind::dict stages;
    stages["initialize"] = nanobind::capsule(reinterpret_cast<void*>(Initializer));
    stages["execute"] = nanobind::capsule(reinterpret_cast<void*>(HandlerOf(OpAt(i))));
    table[OpName(OpAt(i))] = stages;
  }
  return table;
}

void Define(nanobind::module_& module) {
  module.def("handlers", Handlers);
  module.def("workspace_bytes", [](int op, int itemsize, int64_t samples, int64_t outer,
                                   int64_t channels, int64_t inner, int64_t pool, int64_t group) {
    return WorkspaceBytes(OpAt(op), itemsize, {samples, outer, channels, inner, pool, group});
  });
  module.def("planned_tier", [](int op, int itemsize, int64_t samples, int64_t outer,
                                int64_t channels, int64_t inner, int64_t pool, int64_t group,
                                bool residual, int architecture, int sms) {
    return TierName(PlannedTier(OpAt(op), itemsize, {samples, outer, channels, inner, pool, group},
                                residual, PublishedDevice(architecture, sms)));
  });
  module.def("probe", [](const std::vector<int>& devices) {
    const Images images{{JAXNORM_MACHINE_CODE_ARCHS}, JAXNORM_PTX_ARCH, CUDART_VERSION};
    return nanobind::str(Probe(images, devices).c_str());
  });
  module.def("force_tier", [](int tier) {
    if (tier < 0 || tier > int(Tier::kStreaming))
      throw std::invalid_argument("the tier is unknown");
    ForceTier(Tier(tier));
  });
  module.def("call_count", [](int op) { return CallCount(OpAt(op)); });
  module.def("last_tier", [](int op) { return TierName(LastTier(OpAt(op))); });
}

}  // namespace
}  // namespace jaxnorm::cuda

NB_MODULE(_cuda, module) { jaxnorm::cuda::Define(module); }

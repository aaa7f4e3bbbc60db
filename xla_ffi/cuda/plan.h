// The planner: tier and launch shape, from the problem and the device's properties alone.
#pragma once

#include <cstdint>
#include <vector>

#include "xla_ffi/cuda/device.h"
#include "xla_ffi/cuda/passes.h"

namespace jaxnorm::cuda {

enum class Tier { kNone, kBlock, kCluster, kStreaming };

const char* TierName(Tier tier);

// One on-chip pass, or the streaming passes in order.
struct Plan {
  Tier tier;
  std::vector<Pass> passes;
};

// The plan to launch, then those to try if the device refuses it. There is at least one if the
// problem has the workspace that WorkspaceBytes asks for.
std::vector<Plan> PlansFor(const Problem& problem, const Device& device, Tier forced);

// How many of its blocks the device runs at once.
int64_t WaveBlocks(const Problem& problem, const Device& device, const Pass& pass);

// Enough for any options, alignment and tier, on any device from sm_75 on.
int64_t WorkspaceBytes(Op op, int itemsize, const Shape& shape);

// The tier of a usual call: aligned arrays of one type, and one row of scale and bias wherever
// the shape allows it.
Tier PlannedTier(Op op, int itemsize, const Shape& shape, bool reads_residual,
                 const Device& device);

}  // namespace jaxnorm::cuda

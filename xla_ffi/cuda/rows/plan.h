// The planner for calls on rows.
#pragma once

#include <vector>

#include "xla_ffi/cuda/plan.h"
#include "xla_ffi/cuda/rows/kernels.h"

namespace jaxnorm::cuda {

// All of a Call that matters to its plan.
struct RowProblem {
  Shape shape;
  int64_t span;
  int itemsize;
  // Item sizes; 0 where the kernel has no such array. The addend is x's, or in the backward dy's.
  int addend, dy, dtotal, residual, scale, bias, dscale, dbias;
  bool aligned;  // every array but the statistics starts on a 16-byte boundary
  bool plain;    // see Form::kPlain at RowForwardKernel
  int64_t workspace_bytes;
};

struct RowPlan {
  Tier tier;
  RowTiling tiling;
  RowShared shared;
  bool in_registers;
};

// The plan to launch, then those to try if the device refuses it.
std::vector<RowPlan> RowPlansFor(const RowProblem& problem, const Device& device, Tier forced);

}  // namespace jaxnorm::cuda

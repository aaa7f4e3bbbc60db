// The ways in which one kernel can cover a problem. plan.h chooses among them.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "xla_ffi/call.h"
#include "xla_ffi/cuda/device.h"
#include "xla_ffi/cuda/kernels.h"

namespace jaxnorm::cuda {

// All of a Call that matters to its plan.
struct Problem {
  Op op;
  Shape shape;
  int itemsize;
  int dy_itemsize, residual_itemsize;  // 0 where there is none to read
  bool aligned;                        // every array like x starts on a 16-byte boundary
  bool signs;                          // which a forward writes, and a backward reads
  int gradients;                       // how many sums for each channel it writes
  int64_t grad_span;
  int64_t workspace_bytes;
  bool dy_addend = false;

  int RealBytes() const { return itemsize == 8 ? 8 : 4; }
  int64_t InputBytes() const {
    return shape.samples * shape.outer * shape.channels * shape.inner * itemsize;
  }
};

// Offsets into the workspace; kAbsent where blocks write the result itself.
struct WorkspaceLayout {
  static constexpr int64_t kAbsent = -1;
  int64_t statistic_parts = kAbsent, statistic_totals = kAbsent;
  int64_t gradient_parts = kAbsent;  // an array of gradient_bytes for each gradient
  int64_t gradient_bytes = 0;
  int64_t bytes = 0;
};

// What a planner is free to choose.
struct Choice {
  Layout layout;
  int threads;
  Axis channels;
  int cluster;  // for an on-chip kernel
  int steps;    // at most
};

struct Pass {
  Op kernel;
  Tiling tiling;
  SharedLayout shared;
  WorkspaceLayout workspace;
  Choice choice;
};

// The layouts that the problem allows, the fastest first.
std::vector<Layout> LayoutsOf(const Problem& problem);

// Ways to cut the channels, from tiles that are wide enough down to the narrowest.
std::vector<Axis> ChannelCuts(const Problem& problem, Op kernel, const Layout& layout, int threads);

// Nothing, if the choice cannot cover the problem within its workspace and the device's shared
// memory.
std::optional<Pass> MakePass(const Problem& problem, const Device& device, Op kernel,
                             const Choice& choice);

SharedLayout SharedLayoutOf(const Problem& problem, const Device& device, Op kernel,
                            const Tiling& tiling);

// How many bytes of x a block reads side by side.
int64_t ContiguousBytes(const Problem& problem, const Tiling& tiling);

}  // namespace jaxnorm::cuda

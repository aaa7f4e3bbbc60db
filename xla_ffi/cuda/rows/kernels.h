// What the row kernels are given, and how the launcher finds them.
//
// A team of threads takes one row at a time: a part of a warp, some warps of a block, or as many in
// each block of a cluster. A thread stays on the same channels from round to round, so that it can
// sum their gradients by itself.
#pragma once

#include "xla_ffi/cuda/device.h"
#include "xla_ffi/cuda/kernels.h"

namespace jaxnorm::cuda {

inline constexpr int kRowThreads = 512;               // the launch bound
inline constexpr int kRegisterBackwardThreads = 384;  // which leaves each 168 registers
inline constexpr int kRowTableBytes = kRowThreads / kWarp * sizeof(Moments<double>);

// The most vectors of a row for each thread that Form::kPlain has registers for.
JAXNORM_INLINE constexpr int RegisterSteps(bool backward, int itemsize) {
  return backward && itemsize == 2 ? 3 : 4;
}

// See Registers.
constexpr int RowRegisters(bool backward, bool in_registers) {
  if (in_registers) return backward ? 168 : 128;
  return backward ? 128 : 80;
}

JAXNORM_INLINE constexpr bool TakesStatistics(Op op) {
  return op == Op::kForward || op == Op::kBackward || op == Op::kMoments;
}

struct RowTiling {
  int vector;           // lanes
  Divisor run;          // vectors of a row at one position
  int vectors;          // of a row
  float share;          // one over its elements
  int team, cluster;    // a team's threads in each block, and its blocks
  int steps;            // vectors of a row for each thread
  int groups, samples;  // a block has a team for each pair of these
  int threads;
  int stages;  // rounds that have room in shared memory: with two, the next one loads meanwhile
  int64_t span, spans;  // see RowSpan
  int64_t tiles;        // of groups in a sample
  int64_t parts;        // clusters that share one tile of one span, and take turns in its samples
  int64_t rounds, blocks;
};

// Offsets into a block's shared memory. An array that is kAbsent here is used in global memory.
struct RowShared {
  static constexpr int kAbsent = SharedLayout::kAbsent;
  int x, addend, dy, dtotal, residual;  // a vector for each thread, step and stage
  int scale, bias;                      // one for each step and each thread of the first sample
  int dscale, dbias;                    // one for each step and thread
  int warps;                            // two tables, with an entry for each warp
  int bytes;
};

struct RowWork {
  Call call;
  RowTiling tiling;
  RowShared shared;
  // [parts * outer, spans, channels]: the results themselves, or what a merge kernel adds up.
  void *dscale, *dbias;
};

using RowKernel = void (*)(RowWork);

// Each serves the three operations of its direction. Form::kPlain keeps its rows in registers. It
// needs HasPlainRows, the parameters in shared memory, and an operation that takes the statistics.
RowKernel RowForwardKernel(Type type, Form form);
RowKernel RowBackwardKernel(Type type, Form form);

}  // namespace jaxnorm::cuda

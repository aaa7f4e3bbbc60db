// What the kernels are given, and how the launcher finds them.
#pragma once

#include <cstdint>

#include "xla_ffi/call.h"
#include "xla_ffi/cuda/tiling.h"
#include "xla_ffi/formulas.h"

namespace jaxnorm::cuda {

inline constexpr int kVectorBytes = 16;

// Of the widest vector. float64 has none: it is rare on a GPU, and its kernels are slow to compile.
JAXNORM_INLINE constexpr int MostLanes(int itemsize) {
  return itemsize == 8 ? 1 : kVectorBytes / itemsize;
}

// Launch bounds. Both leave a thread 128 registers, which the backward of eight lanes needs.
inline constexpr int kOnChipThreads = 512;
inline constexpr int kStreamingThreads = 256, kStreamingBlocksPerSm = 2;

JAXNORM_INLINE constexpr bool IsOnChip(Op kernel) {
  return kernel == Op::kForward || kernel == Op::kBackward;
}

// What nvcc gives a thread of each kernel's usual form, rounded up as an SM allots them. A test
// holds the machine code to these, and an error costs only speed.
constexpr int Registers(Op kernel, int itemsize) {
  if (kernel == Op::kForward) return itemsize == 2 ? 112 : 80;
  if (kernel == Op::kMoments) return 64;
  if (kernel == Op::kApply) return itemsize == 2 ? 80 : 64;
  return 128;
}

// What cannot be copied asynchronously, a thread loads for this many steps at once.
inline constexpr int kBatchSteps = 4;

// With them, a thread has one step fewer than this in flight. Kernels with one operand, or with
// few blocks on an SM, need more to cover the memory's latency.
JAXNORM_INLINE constexpr int PipelineDepth(Op kernel) {
  return kernel == Op::kMoments || IsOnChip(kernel) ? 8 : 4;
}

// The slots of shared memory that an operand cycles through, unless it stays on chip.
JAXNORM_INLINE constexpr int RingSlots(Op kernel, bool async_copies) {
  return async_copies ? PipelineDepth(kernel) : kBatchSteps;
}

// The mean is pivot + offset, unrounded, so that merging loses nothing however large it is.
template <typename T>
struct alignas(16) Moments {
  T count, pivot, offset;
  T squares;  // of the deviations from the mean
};

template <typename T>
struct alignas(2 * sizeof(T)) GradSums {
  T sum, dot;
};

template <typename T>
struct alignas(16) Coefficients {
  Affine<T> affine;
  Correction<T> correction;  // its shift is for x - center
  T inv_std;
};

// Of a cell's Coefficients in their table. The gaps put neighbouring threads' in different banks.
JAXNORM_INLINE constexpr int CoefficientsOffset(int cell, int size) {
  return cell * size + cell / 8 * kVectorBytes;
}

// Offsets into a block's shared memory; kAbsent for what the kernel lacks.
struct SharedLayout {
  static constexpr int kAbsent = -1;
  int x, dy, residual;  // slots of one vector for each thread
  int dy_addend;        // the same, in streaming; on chip it passes through x's slots
  int signs;            // slots of one byte for each thread
  int lanes;         // Moments or GradSums for each lane of each cell; it borrows the first slots
  int coefficients;  // for each cell
  int cells;         // GradSums for each cell
  int statistics;    // this block's Moments or GradSums for each statistic
  int totals;        // the same, of the whole cluster
  int warps;         // two values for each warp
  int bytes;
};

// The sums for each channel that a backward writes: dbias, dscale and dpre_bias or, for
// Op::kBackwardReduce, grad_sum, grad_dot and deviation_sum.
inline constexpr int kGradientCount = 3;

// The argument of the six tile kernels. Where blocks share a result, each writes its own row of
// a [parts, results] array in the workspace, and a merge kernel follows.
struct Work {
  Call call;
  Tiling tiling;
  Stride stride;
  SharedLayout shared;
  void* statistic_parts;                 // Moments, or GradSums times the gain
  const void* statistic_totals;          // of those GradSums; null unless the op is kBackward
  void* gradient_parts[kGradientCount];  // null where not wanted
};

// One array of parts to merge. A block takes `per_block` of the results.
struct Merge {
  const void* parts;
  void* totals;
  int64_t results;
  int part_count, per_block;
};

struct MergeWork {
  Call call;
  Merge merges[kGradientCount];  // indexed by blockIdx.y
};

inline constexpr int kMergeThreads = 256;
// A thread loads this many parts at once. Further ones cost it another wait for memory.
inline constexpr int kPartsPerMergeThread = 4;
inline constexpr int kMergeSharedBytes = 2 * kMergeThreads / kWarp * sizeof(Moments<double>);

using TileKernel = void (*)(Work);
using MergeKernel = void (*)(MergeWork);

// The versions in which each tile kernel is compiled.
enum class Form {
  kScalar,  // single elements, for odd shapes and addresses, and for float64
  kVector,  // 16-byte vectors
  // The same, with regular lanes, no mask, no float32 beside another type and no frozen statistics.
  // In half precision, just stepping over their code takes instructions that bandwidth needs.
  kPlain,
};

// A kernel goes by the operation that it does alone: kForward and kBackward are the on-chip ones.
TileKernel ForwardKernel(Op kernel, Type type, Form form);
TileKernel BackwardKernel(Op kernel, Type type, Form form);
MergeKernel MergeMomentsKernel(Type type);
MergeKernel MergeSumsKernel(Type type);

}  // namespace jaxnorm::cuda

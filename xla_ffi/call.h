// One checked kernel call, as plain data: what the CPU and the CUDA kernels are given.
#pragma once

#include <cstddef>
#include <cstdint>

#include "xla_ffi/formulas.h"

namespace jaxnorm {

// kForward and kBackward do a whole direction. The four passes serve statistics that are given,
// or that devices must exchange in between.
enum class Op {
  kForward,         // kMoments, then kApply
  kBackward,        // kBackwardReduce, the parameters' gradients, then kBackwardApply
  kMoments,         // count, mean, var
  kApply,           // y, signs
  kBackwardReduce,  // grad_sum, grad_dot, deviation_sum; with dy_addend, also dresidual
  kBackwardApply,   // dx, dresidual
};
inline constexpr int kOpCount = 6;

enum class Type { kF32, kBF16, kF16, kF64 };

JAXNORM_INLINE constexpr int ItemBytes(Type type) {
  return type == Type::kF64 ? 8 : type == Type::kF32 ? 4 : 2;
}

// Of the small arrays.
JAXNORM_INLINE constexpr int RealBytes(Type type) { return type == Type::kF64 ? 8 : 4; }

JAXNORM_INLINE constexpr int64_t Smaller(int64_t a, int64_t b) { return a < b ? a : b; }
JAXNORM_INLINE constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
JAXNORM_INLINE constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

// A call on rows has kernels of its own, which keep a statistic in registers. A row is one group
// of one sample; inner and pool are 1. The operations differ from the others thus:
//   kForward         writes the statistics only if their arrays are there
//   kBackward        reads none: it takes them again, while the row is at hand
//   kBackwardReduce  writes dmean, dvar, dscale and dbias
// There is no pre_bias, and there are no signs. The mask is shaped like x.
enum class Rows {
  kNo,
  kCentered,
  kUncentered,  // RMS norm: the mean is zero, and has no gradient
};

// In the order of jaxnorm/_core/activations.py. Exported programs hold these numbers.
enum class Activation {
  kNone,
  kRelu,
  kSilu,
  kLeakyRelu,
  kGelu,
  kGeluExact,
  kElu,
  kRelu6,
  kHardSwish,
  kMish,
  kEnd
};
inline constexpr int kActivationCount = static_cast<int>(Activation::kEnd);

// Whether one bit for each element tells the slope. See Call::signs.
JAXNORM_INLINE constexpr bool HasSigns(Activation activation) {
  return activation == Activation::kRelu || activation == Activation::kLeakyRelu;
}

// x is [samples, outer, channels, inner], row-major and not empty. One statistic covers `pool`
// consecutive samples, `group` consecutive channels, and all of outer and inner.
//
//                              samples  outer  inner  pool
//   batch norm, NHWC           1        N*H*W  1      1
//   batch norm, NCHW           1        N      H*W    1
//   the same, scale is [N, C]  N        1      H*W    N
//   group norm, NHWC           N        H*W    1      1
//   layer norm, NTC            N*T      1      1      1
struct Shape {
  int64_t samples, outer, channels, inner;
  int64_t pool, group;
};

// [samples / span, channels]: each row serves `span` consecutive samples. Null when absent.
struct Parameter {
  const void* data = nullptr;
  int64_t span = 1;
};

// Absent arrays are null. Small arrays are double for kF64 and float otherwise. Only the
// alignment of an element is promised.
struct Call {
  Op op;
  Shape shape;
  Type type;
  Activation activation;
  double slope;  // of leaky ReLU, below zero
  double epsilon;

  Rows rows = Rows::kNo;

  // Shaped like x. The two types are x's or float32; on rows, y can also be a half type where x is
  // float32.
  const void* x = nullptr;
  void* dx = nullptr;  // may be the same memory as dy, except on rows
  void* y = nullptr;
  const void* dy = nullptr;
  Type y_type = type;  // also of dy
  const void* residual = nullptr;
  void* dresidual = nullptr;
  Type residual_type = type;  // also of dresidual

  // Only on rows, and in x's type. The forward writes total = x + addend, and normalizes that.
  // The backward gets the total as its x, and adds dtotal to dx.
  const void* addend = nullptr;
  void* total = nullptr;
  const void* dtotal = nullptr;

  // The gradient is dy + dy_addend, rounded to their type as an add before the call would round
  // it. Both are in x's type. On rows, only the whole backward takes it. Elsewhere it comes with
  // ReLU, signs and a dresidual of that type, which holds all that a second pass needs of the two.
  const void* dy_addend = nullptr;

  // Bit i % 8 of byte i / 8 says whether element i took the slope-one side of a ReLU or leaky
  // ReLU. The forward writes it so that the backward needs no residual. Present only if 8 divides
  // the contiguous run: inner, or channels when inner is 1.
  uint8_t* signs = nullptr;

  // [samples, outer, inner]; nonzero where a position counts in the statistics. A masked
  // element whose dy is zero adds nothing to any sum and gets zero dx, whatever it holds.
  const uint8_t* mask = nullptr;

  Parameter scale{}, bias{};
  Parameter pre_bias{};  // only with pool 1

  // [samples / pool, channels / group]. kForward and kMoments write them; the others read them.
  // Statistics that the user gave have no count.
  void* count = nullptr;
  void* mean = nullptr;
  void* var = nullptr;
  void* mean_error = nullptr;  // see formulas.h; without it the mean is taken as exact

  // Shaped like mean; both or neither. kBackward adds them to the gradients that it derives.
  // kBackwardApply takes them as the totals, and without them the statistics are constants.
  void* dmean = nullptr;
  void* dvar = nullptr;

  // [samples / grad_span, channels], each optional. grad_span is 1 unless pool is.
  void* dscale = nullptr;
  void* dbias = nullptr;
  void* dpre_bias = nullptr;
  int64_t grad_span = 1;

  // [samples, channels]; see Sums in formulas.h. deviation_sum is optional.
  void* grad_sum = nullptr;
  void* grad_dot = nullptr;
  void* deviation_sum = nullptr;

  void* workspace = nullptr;  // uninitialized
  size_t workspace_bytes = 0;
};

JAXNORM_INLINE bool HasFrozenStatistics(const Call& call) {
  return call.op == Op::kBackwardApply && !call.dmean;
}

// Whether a call is a usual one, which both platforms compile apart.
JAXNORM_INLINE bool IsPlain(const Call& call) {
  return call.y_type == call.type && call.residual_type == call.type && !call.mask &&
         !HasFrozenStatistics(call);
}

// How many consecutive samples share a row of each parameter and of each gradient.
JAXNORM_INLINE int64_t RowSpan(const Call& call) {
  int64_t span = call.dscale || call.dbias ? call.grad_span : call.shape.samples;
  if (call.scale.data && call.scale.span < span) span = call.scale.span;
  return call.bias.data && call.bias.span < span ? call.bias.span : span;
}

// The same for rows, as a transformer has them.
JAXNORM_INLINE bool HasPlainRows(const Call& call) {
  return IsPlain(call) && call.shape.outer == 1 && !call.residual && !call.dresidual &&
         call.activation == Activation::kNone;
}

}  // namespace jaxnorm

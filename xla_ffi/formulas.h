// The per-channel arithmetic between the passes, shared by the CPU and the CUDA kernels. Rows have
// theirs in row_formulas.h. jaxnorm/_plain/ gives the same results in JAX, by steps of its own.
//
// A norm is y = activation(d * inv_std * scale + bias + residual), where the deviation d is
// x + pre_bias - the exact mean. The kernels never form x + pre_bias. They subtract a channel's
// center = mean - pre_bias from x, and multiply by its gain = inv_std * scale.
//
// Two roundings would show in the results when x is far from zero, so their errors are kept:
//   mean_error   = the exact mean - the stored mean
//   center_error = (the exact mean - pre_bias) - center, so that d = (x - center) - center_error
#pragma once

#include <math.h>

// Always inlined, so that no copy built for a wide instruction set reaches baseline code.
#ifdef __CUDACC__
#define JAXNORM_INLINE __host__ __device__ __forceinline__
#else
#define JAXNORM_INLINE inline __attribute__((always_inline))
#endif

namespace jaxnorm {

// What a set's mean, and its sum of squared deviations, gain when another set joins it. The other
// set's own squares come on top.
template <typename T>
struct Growth {
  T mean, squares;
};

// Chan's merge. The set has `count` values; the other has `share` of all, and a mean `gap` higher.
template <typename T>
JAXNORM_INLINE Growth<T> MergeGrowth(T count, T share, T gap) {
  const T move = gap * share;
  return {move, gap * move * count};
}

// A variance that has overflowed would make its inverse root 0, and y a plausible `bias`. As NaN it
// shows. T may be a vector.
template <typename T>
JAXNORM_INLINE T CheckedVariance(T var) {
  return (var < 0 ? T{} : var) + var * 0;
}

JAXNORM_INLINE float SquareRoot(float value) { return sqrtf(value); }
JAXNORM_INLINE double SquareRoot(double value) { return sqrt(value); }

template <typename T>
JAXNORM_INLINE T InverseStd(T count, T var, T epsilon) {
  const T inv_std = T(1) / SquareRoot(var + epsilon);
  return count > 0 ? inv_std : T(0);
}

// The activation's input is (x - center) * gain + offset + residual.
template <typename T>
struct Affine {
  T center, gain, offset;
  T center_error;  // the offset already makes up for it
};

template <typename T>
JAXNORM_INLINE Affine<T> MakeAffine(T mean, T mean_error, T inv_std, T scale, T bias, T pre_bias) {
  const T center = mean - pre_bias;
  // Knuth's two-sum, which gives a subtraction's rounding error exactly.
  const T taken = mean - center;
  const T center_error = ((mean - (center + taken)) + (taken - pre_bias)) + mean_error;
  const T gain = inv_std * scale;
  return {center, gain, bias - center_error * gain, center_error};
}

// Sums over one channel of one sample, where g is dy taken back through the activation.
template <typename T>
struct Sums {
  T grad_sum;       // of g: the bias's gradient
  T grad_dot;       // of g * d: times inv_std, the scale's gradient
  T deviation_sum;  // of d, over unmasked positions: only pre_bias needs it
};

// Turns sums taken with x - center in place of d into the above.
template <typename T>
JAXNORM_INLINE Sums<T> WithoutCenterError(Sums<T> sums, T center_error, T unmasked) {
  return {sums.grad_sum, sums.grad_dot - center_error * sums.grad_sum,
          sums.deviation_sum - center_error * unmasked};
}

// All that the backward knows of one statistic between its passes.
template <typename T>
struct StatisticGradients {
  T count, inv_std;
  T dmean, dvar;             // those that the call was given
  T gained_sum, gained_dot;  // totals over its channels of gain * grad_sum and gain * grad_dot
};

// What an unmasked element's dx gets through the statistics: dx = g * gain + d * slope + shift.
template <typename T>
struct Correction {
  T slope, shift;
};

template <typename T>
JAXNORM_INLINE Correction<T> MakeCorrection(const StatisticGradients<T>& of) {
  const T dmean = of.dmean - of.gained_sum;
  const T dvar = of.dvar + T(-0.5) * of.gained_dot * of.inv_std * of.inv_std;
  const T share = T(1) / (of.count > 0 ? of.count : T(1));
  return {2 * dvar * share, dmean * share};
}

// The shift to use with x - center in place of d.
template <typename T>
JAXNORM_INLINE T CenteredShift(Correction<T> correction, T center_error) {
  return correction.shift - center_error * correction.slope;
}

// The sum of dx over one channel of one sample.
template <typename T>
JAXNORM_INLINE T PreBiasGradient(Sums<T> sums, T gain, Correction<T> correction, T unmasked) {
  return gain * sums.grad_sum + correction.slope * sums.deviation_sum + correction.shift * unmasked;
}

}  // namespace jaxnorm

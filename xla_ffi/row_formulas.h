// The arithmetic of one row, shared by the CPU and the CUDA row kernels. V is a number on CUDA, and
// on the CPU a vector with a row in each lane.
//
// With n = (x - exact mean) * inv_std, a norm is y = activation(n * scale + bias + residual). Its
// backward takes dy through the activation to g, and through the scale to h = g * scale.
#pragma once

#include "xla_ffi/formulas.h"

namespace jaxnorm {

template <typename V>
JAXNORM_INLINE V AsDivisor(V count) {
  return count > 0 ? count : V{} + 1;
}

template <typename V>
struct RowSums {
  V first, second;
};

template <typename V>
struct RowStatistic {
  V count, mean, mean_error, var;
};

// From the sums of the deviations from `pivot`, and of their squares.
template <typename V>
JAXNORM_INLINE RowStatistic<V> AboutPivot(V count, V pivot, RowSums<V> sums) {
  const V shift = sums.first / AsDivisor(count), mean = pivot + shift;
  const V var = sums.second / AsDivisor(count) - shift * shift;
  return {count, mean, (pivot - mean) + shift, CheckedVariance(var)};
}

// RMS norm's sum of squares, negated if a term is infinite itself and has not just overflowed.
// `zeros` is the sum of the terms times 0, which is NaN then.
template <typename V>
JAXNORM_INLINE V MarkedSquares(V zeros, V squares) {
  return zeros == zeros ? squares : -squares;
}

// Beside an infinite element the others rightly become 0.
template <typename V>
JAXNORM_INLINE RowStatistic<V> AboutZero(V count, V marked_squares) {
  const V mean_square = marked_squares / AsDivisor(count);
  return {count, V{}, V{}, mean_square < 0 ? -mean_square : CheckedVariance(mean_square)};
}

template <typename V>
struct Normalizer {
  V mean, inv_std, offset;

  JAXNORM_INLINE V operator()(V x) const { return (x - mean) * inv_std + offset; }
};

// `std` is the root of var + epsilon.
template <typename V>
JAXNORM_INLINE Normalizer<V> MakeNormalizer(const RowStatistic<V>& of, V std) {
  const V inverse = 1 / std, inv_std = of.count > 0 ? inverse : V{};
  return {of.mean, inv_std, -of.mean_error * inv_std};
}

// The sums of h and of h * n, over the count. An unmasked element has
// dx = (h - level - n * tilt) * inv_std.
template <typename V>
struct RowCorrection {
  V level, tilt;

  JAXNORM_INLINE V operator()(V h, V n) const { return (h - level) - n * tilt; }
};

template <typename V>
JAXNORM_INLINE RowCorrection<V> CorrectionOfSums(V count, RowSums<V> sums) {
  return {sums.first / AsDivisor(count), sums.second / AsDivisor(count)};
}

// Devices exchange those sums as dmean and dvar.
template <typename V>
JAXNORM_INLINE RowSums<V> ToStatisticGradients(RowSums<V> sums, V inv_std) {
  return {-sums.first * inv_std, -sums.second * inv_std * inv_std / 2};
}

template <typename V>
JAXNORM_INLINE RowSums<V> FromStatisticGradients(V dmean, V dvar, V std) {
  return {-dmean * std, -2 * dvar * std * std};
}

}  // namespace jaxnorm

// Each activation's value and slope, for the CPU and the CUDA kernels alike.
//
// A Formula has Value(z), and Pull(z, dy), which is dy times the slope at z. NaN passes through
// Value, and at a kink the slope is that of the jax.nn function.
//
// M is a platform's arithmetic. M::Values is a number on CUDA and a vector on the CPU, of type
// M::Real, and M has these functions of it:
//   AtLeast(z, limit)    keeps a NaN
//   AtMost(z, limit)     likewise
//   Abs(z)
//   Reciprocal(z)        for z from 1 to 2^126
//   Exp(z)               for z up to kSaturated
//   ExpMinusOne(z)       for z up to 0
//   Sigmoid(z)
//   SigmoidWithSlope(z)  whose slope keeps its digits where 1 - sigmoid would cancel
#pragma once

#include <type_traits>

#include "xla_ffi/call.h"
#include "xla_ffi/formulas.h"

#ifdef __CUDACC__
#define JAXNORM_FORMULA __device__ __forceinline__
#else
#define JAXNORM_FORMULA JAXNORM_INLINE
#endif

namespace jaxnorm {

// Beyond this distance from zero, every activation is straight to within a double's rounding.
// Clamping to it keeps powers and exponentials of z finite.
inline constexpr int kSaturated = 40;

template <typename V>
struct WithSlope {
  V value, slope;
};

// Not defined, so that an activation without a formula does not compile.
template <Activation kActivation, typename M, typename V = typename M::Values,
          typename R = typename M::Real>
struct Formula;

template <typename M, typename V, typename R>
struct Formula<Activation::kNone, M, V, R> {
  JAXNORM_FORMULA V Value(V z) const { return z; }
  JAXNORM_FORMULA V Pull(V, V dy) const { return dy; }
};

// One that HasSigns also tells the sign, IsSteep(z), and can pull back by that alone.
template <typename M, typename V, typename R>
struct Formula<Activation::kRelu, M, V, R> {
  JAXNORM_FORMULA V Value(V z) const { return M::AtLeast(z, 0); }
  JAXNORM_FORMULA V Pull(V z, V dy) const { return PullBySign(IsSteep(z), dy); }
  JAXNORM_FORMULA auto IsSteep(V z) const { return z > 0; }
  template <typename Flags>
  JAXNORM_FORMULA V PullBySign(Flags steep, V dy) const {
    return steep ? dy : V{};
  }
};

template <typename M, typename V, typename R>
struct Formula<Activation::kLeakyRelu, M, V, R> {
  JAXNORM_FORMULA V Value(V z) const { return Pull(z, z); }
  JAXNORM_FORMULA V Pull(V z, V dy) const { return PullBySign(IsSteep(z), dy); }
  JAXNORM_FORMULA auto IsSteep(V z) const { return z >= 0; }
  template <typename Flags>
  JAXNORM_FORMULA V PullBySign(Flags steep, V dy) const {
    return steep ? dy : dy * slope;
  }
  R slope;
};

template <typename M, typename V, typename R>
struct Formula<Activation::kSilu, M, V, R> {
  JAXNORM_FORMULA V Value(V z) const { return z * M::Sigmoid(z); }
  JAXNORM_FORMULA V Pull(V z, V dy) const {
    const auto [sigmoid, slope] = M::SigmoidWithSlope(z);
    return dy * (sigmoid + z * slope);
  }
};

// The tanh form, as z * sigmoid(kLinear * z + kCubic * z^3).
template <typename M, typename V, typename R>
struct Formula<Activation::kGelu, M, V, R> {
  static constexpr R kLinear = 1.5957691216057307;  // sqrt(8 / pi)
  static constexpr R kCubic = 0.044715 * kLinear;

  JAXNORM_FORMULA V Value(V z) const { return z * M::Sigmoid(z * (kLinear + kCubic * (z * z))); }
  JAXNORM_FORMULA V Pull(V z, V dy) const {
    const V square = M::AtMost(z * z, kSaturated * kSaturated);
    const auto [sigmoid, slope] = M::SigmoidWithSlope(z * (kLinear + kCubic * square));
    return dy * (sigmoid + (z * slope) * (kLinear + 3 * kCubic * square));
  }
};

// The lowest power first.
template <typename R, typename V, typename... Higher>
JAXNORM_FORMULA V Polynomial(V at, double constant, double linear, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return R(constant) + at * R(linear);
  } else {
    return R(constant) + at * Polynomial<R>(at, linear, higher...);
  }
}

template <typename M, typename V, typename R>
struct Formula<Activation::kGeluExact, M, V, R> {
  JAXNORM_FORMULA V Value(V z) const { return z * NormalDistribution(z).value; }
  JAXNORM_FORMULA V Pull(V z, V dy) const {
    const auto [below, density] = NormalDistribution(z);
    return dy * (below + z * density);
  }

 private:
  static JAXNORM_FORMULA WithSlope<V> NormalDistribution(V z) {
    const V distance = M::AtMost(M::Abs(z), kSaturated), bell = M::Exp(R(-0.5) * (z * z));
    const V inverse = M::Reciprocal(distance + 4);
    const V tail = bell * inverse * ScaledTail((distance - 4) * inverse);
    return {z > 0 ? 1 - tail : tail, bell * R(0.3989422804014327)};  // 1 / sqrt(2 pi)
  }

  // (a + 4) * exp(a^2 / 2) * erfc(a / sqrt(2)) / 2, where s = (a - 4) / (a + 4). Interpolated at
  // Chebyshev's nodes in s, for a from 0 to where the bell underflows: 14 and 39.
  static JAXNORM_FORMULA V ScaledTail(V s) {
    if constexpr (sizeof(R) == 4) {
      return Polynomial<R>(s, 0.755285158, -0.607897199, 0.387135055, -0.186509805, 0.0604326042,
                           -0.00759589632, -0.00366897213, 0.00163653605, 0.0004497615);
    } else {
      return Polynomial<R>(s, 0.7552851304157515, -0.607896641971891, 0.3871374007422045,
                           -0.1865218579597736, 0.06039657489137532, -0.00754018896310587,
                           -0.003479692374410255, 0.0016308184055919227, 0.00013334436347723014,
                           -0.00023109452349699203, -1.9084176255120743e-06, 3.514272874233549e-05,
                           7.166154819147747e-07, -5.914380081034766e-06, -6.277422341697653e-07,
                           1.0109156422074605e-06, 2.654359145965975e-07, -1.4350074067758307e-07,
                           -7.548408794530701e-08, 7.275819365679484e-09, 1.1778492581634052e-08,
                           2.1976330925973466e-09);
    }
  }
};

template <typename M, typename V, typename R>
struct Formula<Activation::kElu, M, V, R> {
  JAXNORM_FORMULA V Value(V z) const {
    const V below = M::ExpMinusOne(M::AtMost(z, 0));
    return z > 0 ? z : below;
  }
  JAXNORM_FORMULA V Pull(V z, V dy) const { return dy * M::Exp(M::AtMost(z, 0)); }
};

template <typename M, typename V, typename R>
struct Formula<Activation::kRelu6, M, V, R> {
  JAXNORM_FORMULA V Value(V z) const { return M::AtMost(M::AtLeast(z, 0), 6); }
  JAXNORM_FORMULA V Pull(V z, V dy) const { return ((z > 0) & (z < 6)) ? dy : V{}; }
};

template <typename M, typename V, typename R>
struct Formula<Activation::kHardSwish, M, V, R> {
  using Gate = Formula<Activation::kRelu6, M>;
  static constexpr R kSixth = R(1) / 6;

  JAXNORM_FORMULA V Value(V z) const { return z * (Gate().Value(z + 3) * kSixth); }
  JAXNORM_FORMULA V Pull(V z, V dy) const {
    return dy * ((Gate().Value(z + 3) + Gate().Pull(z + 3, z)) * kSixth);
  }
};

template <typename M, typename V, typename R>
struct Formula<Activation::kMish, M, V, R> {
  JAXNORM_FORMULA V Value(V z) const { return z * TanhOfSoftplus(z).value; }
  JAXNORM_FORMULA V Pull(V z, V dy) const {
    const auto [gate, slope] = TanhOfSoftplus(z);
    return dy * (gate + M::AtMost(z, kSaturated) * slope);
  }

 private:
  // It is ((1 + e)^2 - 1) / ((1 + e)^2 + 1), with e = exp(z).
  static JAXNORM_FORMULA WithSlope<V> TanhOfSoftplus(V z) {
    const V e = M::Exp(M::AtMost(z, kSaturated)), numerator = e * (e + 2);
    const V inverse = M::Reciprocal(numerator + 2);
    return {numerator * inverse, (4 * inverse) * ((numerator - e) * inverse)};
  }
};

// `slope` is Call::slope.
template <Activation kActivation, typename M>
JAXNORM_FORMULA Formula<kActivation, M> MakeFormula([[maybe_unused]] typename M::Real slope) {
  if constexpr (kActivation == Activation::kLeakyRelu) {
    return {slope};
  } else {
    return {};
  }
}

template <Activation kActivation>
using Known = std::integral_constant<Activation, kActivation>;

// Returns visit(Known<activation>{}). It compiles `visit` for every activation from kFrom on.
template <int kFrom = 0, typename Visit>
JAXNORM_FORMULA auto WithActivation(Activation activation, Visit visit) {
  constexpr auto kCandidate = static_cast<Activation>(kFrom);
  if constexpr (kFrom + 1 < kActivationCount) {
    if (activation != kCandidate) return WithActivation<kFrom + 1>(activation, visit);
  }
  return visit(Known<kCandidate>{});
}

}  // namespace jaxnorm

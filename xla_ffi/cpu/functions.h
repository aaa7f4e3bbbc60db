// The functions that the activations are made of, in vector form.
#pragma once

#include <limits>

#include "xla_ffi/activations.h"
#include "xla_ffi/cpu/simd.h"

namespace jaxnorm::cpu {
namespace {

// Pade's approximant of exp(r) is p(r) / p(-r). This is p's coefficient of r^power.
constexpr long double PadeCoefficient(int degree, int power) {
  long double coefficient = 1;
  for (int i = degree; i > power; --i) {
    coefficient = coefficient * i * (2 * degree - i + 1) / (degree - i + 1);
  }
  return coefficient;
}

// Every other term of p from kPower on, over r^kPower.
template <typename A, int kDegree, int kPower>
JAXNORM_INLINE Vec<A> AlternateTerms(Vec<A> r_squared) {
  constexpr A kCoefficient = PadeCoefficient(kDegree, kPower);
  if constexpr (kPower + 2 > kDegree) {
    return Splat(kCoefficient);
  } else {
    return kCoefficient + r_squared * AlternateTerms<A, kDegree, kPower + 2>(r_squared);
  }
}

template <typename A>
using Bits = Vec<std::conditional_t<sizeof(A) == 4, uint32_t, uint64_t>>;

// exp(z) is power_of_two * (even + odd) / (even - odd). A formula can share that division.
template <typename A>
struct Exponential {
  Vec<A> power_of_two, even, odd;

  // Beyond these, the power of two is exactly 0 and infinity.
  static constexpr long double kLn2 = 0.693147180559945309417L;
  static constexpr int kBias = std::numeric_limits<A>::max_exponent - 1;
  static constexpr A kLeast = -kBias * kLn2, kMost = (kBias + 1) * kLn2;

  // exp(-z), for -z between the limits.
  static JAXNORM_INLINE Exponential OfMinus(Vec<A> z) {
    constexpr int kFractionBits = std::numeric_limits<A>::digits - 1;
    // Adding this rounds to an integer, and leaves the biased exponent in the low bits.
    constexpr A kRounder = A(int64_t{3} << (kFractionBits - 1)) + kBias;
    const Vec<A> rounded = z * A(-1 / kLn2) + kRounder;
    const Vec<A> r = (kRounder - rounded) * A(kLn2) - z;
    // Its error is below the rounding's, since |r| is at most ln(2) / 2.
    constexpr int kDegree = sizeof(A) == 4 ? 3 : 6;
    return {BitCast<Vec<A>>(BitCast<Bits<A>>(rounded) << kFractionBits),
            AlternateTerms<A, kDegree, 0>(r * r), r * AlternateTerms<A, kDegree, 1>(r * r)};
  }
};

// See M in activations.h.
template <typename A>
struct Math {
  using Real = A;
  using Values = Vec<A>;

  static JAXNORM_INLINE Values AtLeast(Values z, A limit) { return cpu::AtLeast(z, limit); }
  static JAXNORM_INLINE Values AtMost(Values z, A limit) { return cpu::AtMost(z, limit); }
  static JAXNORM_INLINE Values Abs(Values z) { return -MinusAbs(z); }
  static JAXNORM_INLINE Values Reciprocal(Values z) { return 1 / z; }

  static JAXNORM_INLINE Values Exp(Values z) {
    const auto [power, even, odd] = Exponential<A>::OfMinus(-AtLeast(z, Exponential<A>::kLeast));
    return power * ((even + odd) / (even - odd));
  }

  static JAXNORM_INLINE Values ExpMinusOne(Values z) {
    const auto [power, even, odd] = Exponential<A>::OfMinus(-AtLeast(z, Exponential<A>::kLeast));
    return (power - 1) + power * ((odd + odd) / (even - odd));
  }

  static JAXNORM_INLINE Values Sigmoid(Values z) {
    return LowSigmoid(AtMost(z, -Exponential<A>::kLeast));
  }

  static JAXNORM_INLINE WithSlope<Values> SigmoidWithSlope(Values z) {
    const Values low = LowSigmoid(MinusAbs(z)), high = 1 - low;
    return {z > 0 ? high : low, low * high};
  }

 private:
  static JAXNORM_INLINE Values MinusAbs(Values z) {
    return BitCast<Values>(BitCast<Bits<A>>(z) | BitCast<Bits<A>>(-Values{}));
  }

  // For a z that is known not to be large and positive.
  static JAXNORM_INLINE Values LowSigmoid(Values z) {
    const auto [power, even, odd] = Exponential<A>::OfMinus(AtLeast(z, -Exponential<A>::kMost));
    return (even - odd) / ((even - odd) + power * (even + odd));
  }
};

// For a value that is rounded to a half type at once. Its sigmoid is within 8e-5 of itself, a third
// of float16's rounding. A slope may not use it: the parameters' gradients are float32.
struct CoarseMath : Math<float> {
  static JAXNORM_INLINE Values Sigmoid(Values z) {
    using E = Exponential<float>;
    constexpr float kRounder = (3 << 22) + E::kBias, kLog2E = 1 / E::kLn2;
    z = AtLeast(AtMost(z, -E::kLeast), -E::kMost);
    const Values rounded = kRounder - z * kLog2E, rest = (kRounder - rounded) - z * kLog2E;
    // The cubic that is nearest to 2^rest from -1/2 to 1/2.
    const Values near = Polynomial<float>(rest, 0.99992807, 0.69326099, 0.24261112, 0.05517167);
    return 1 / (1 + BitCast<Values>(BitCast<Bits<float>>(rounded) << 23) * near);
  }
};

}  // namespace
}  // namespace jaxnorm::cpu

// The formula that a pass is compiled with: one activation's, or a choice among the rarer ones.
#pragma once

#include "xla_ffi/activations.h"
#include "xla_ffi/cpu/functions.h"

namespace jaxnorm::cpu {
namespace {

template <Activation kActivation, typename A>
struct FixedFormula : Formula<kActivation, Math<A>> {
  static constexpr bool kMayHaveSigns = HasSigns(kActivation), kMayBeCostly = IsCostly(kActivation);

  explicit FixedFormula(const Call& call)
      : Formula<kActivation, Math<A>>(MakeFormula<kActivation, Math<A>>(call.slope)) {}

  // For a result in a half type.
  JAXNORM_INLINE Vec<A> CoarseValue(Vec<A> z) const {
    if constexpr (IsCostly(kActivation)) return Formula<kActivation, CoarseMath>{}.Value(z);
    return this->Value(z);
  }
};

// This and all later activations can share one copy of the passes, which keeps the build short.
inline constexpr Activation kFirstShared = Activation::kLeakyRelu;

// Chooses among those from kFirst on for each vector, by a branch that always goes the same way.
template <typename A, Activation kFirst = kFirstShared>
class SharedFormula {
  using V = Vec<A>;
  using Relu = Formula<Activation::kRelu, Math<A>>;
  using Leaky = Formula<Activation::kLeakyRelu, Math<A>>;

 public:
  static constexpr bool kMayHaveSigns = true, kMayBeCostly = true;

  explicit SharedFormula(const Call& call) : activation_(call.activation), slope_(call.slope) {}

  JAXNORM_INLINE V Value(V z) const {
    return With([&](auto formula) JAXNORM_LAMBDA { return formula.Value(z); });
  }
  JAXNORM_INLINE V Pull(V z, V dy) const {
    return With([&](auto formula) JAXNORM_LAMBDA { return formula.Pull(z, dy); });
  }
  JAXNORM_INLINE Flags<A> IsSteep(V z) const {
    return IsRelu() ? Relu{}.IsSteep(z) : Leaky{slope_}.IsSteep(z);
  }
  JAXNORM_INLINE V PullBySign(Flags<A> steep, V dy) const {
    return IsRelu() ? Relu{}.PullBySign(steep, dy) : Leaky{slope_}.PullBySign(steep, dy);
  }

 private:
  JAXNORM_INLINE bool IsRelu() const {
    return kFirst <= Activation::kRelu && activation_ == Activation::kRelu;
  }

  template <typename Visit>
  JAXNORM_INLINE V With(Visit visit) const {
    return WithActivation<int(kFirst)>(activation_, [&](auto known) JAXNORM_LAMBDA {
      constexpr Activation kActivation = decltype(known)::value;
      static_assert(HasSigns(kActivation) ==
                    (kActivation == Activation::kRelu || kActivation == Activation::kLeakyRelu));
      return visit(MakeFormula<kActivation, Math<A>>(slope_));
    });
  }

  Activation activation_;
  A slope_;
};

// Serves every activation. All but ReLU cost a call, so that they are compiled once for all passes.
template <typename A>
class AnyFormula {
  using V = Vec<A>;
  using Relu = Formula<Activation::kRelu, Math<A>>;

 public:
  explicit AnyFormula(const Call& call) : activation_(call.activation), slope_(call.slope) {}

  bool IsIdentity() const { return activation_ == Activation::kNone; }
  JAXNORM_INLINE V Value(V z) const {
    if (IsIdentity()) return z;
    return activation_ == Activation::kRelu ? Relu{}.Value(z) : ValueOf(activation_, slope_, z);
  }
  JAXNORM_INLINE V Pull(V z, V dy) const {
    return activation_ == Activation::kRelu ? Relu{}.Pull(z, dy)
                                            : PullOf(activation_, slope_, z, dy);
  }

 private:
  __attribute__((noinline)) static V ValueOf(Activation activation, A slope, V z) {
    return WithActivation(activation, [&](auto known) JAXNORM_LAMBDA {
      return MakeFormula<decltype(known)::value, Math<A>>(slope).Value(z);
    });
  }
  __attribute__((noinline)) static V PullOf(Activation activation, A slope, V z, V dy) {
    return WithActivation(activation, [&](auto known) JAXNORM_LAMBDA {
      return MakeFormula<decltype(known)::value, Math<A>>(slope).Pull(z, dy);
    });
  }

  Activation activation_;
  A slope_;
};

}  // namespace
}  // namespace jaxnorm::cpu

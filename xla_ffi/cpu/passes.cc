// Built once for each instruction set; JAXNORM_PASS_TABLE names the table that it then defines.
#include "xla_ffi/cpu/passes.h"

#include "xla_ffi/cpu/columns.h"
#include "xla_ffi/cpu/planes.h"

namespace jaxnorm::cpu {
namespace {

template <typename Walk, typename X, typename F, Options kOptions>
Passes<Arithmetic<X>> Instantiate(const Call& call) {
  using E = Elements<X, F, kOptions>;
  return {call.mask ? Walk::template Moments<X, true> : Walk::template Moments<X, false>,
          Walk::template Apply<E>, Walk::template BackwardReduce<E>,
          Walk::template BackwardApply<E>};
}

// Only what is common gets passes of its own, since each copy adds to the build time.
template <typename Walk, typename X, Activation kActivation>
Passes<Arithmetic<X>> ByOptions(const Call& call) {
  using Fixed = FixedFormula<kActivation, Arithmetic<X>>;
  using General = std::conditional_t<
      kHasOneCopy, SharedFormula<Arithmetic<X>, Activation::kNone>,
      std::conditional_t<(kActivation < kFirstShared), Fixed, SharedFormula<Arithmetic<X>>>>;
  [[maybe_unused]] const Options options = OptionsOf(call);
  // In half precision these two wait for arithmetic, and models have them with channels last.
  constexpr bool kTight =
      sizeof(X) == 2 && std::is_same_v<Walk, Columns> &&
      (kActivation == Activation::kGelu || kActivation == Activation::kHardSwish);
  if constexpr (kSpecializes<X> && (kActivation <= Activation::kLeakyRelu || kTight)) {
    if (options == Options::kNone) return Instantiate<Walk, X, Fixed, Options::kNone>(call);
  }
  if constexpr (kSpecializes<X> && kActivation == Activation::kRelu) {
    if (options == Options::kResidual) return Instantiate<Walk, X, Fixed, Options::kResidual>(call);
  }
  return Instantiate<Walk, X, General, Options::kAll>(call);
}

template <typename X, Activation kActivation>
Passes<Arithmetic<X>> ByLayout(const Call& call, Layout layout) {
  return layout == Layout::kColumns ? ByOptions<Columns, X, kActivation>(call)
                                    : ByOptions<Planes, X, kActivation>(call);
}

template <typename X>
Passes<Arithmetic<X>> ByActivation(const Call& call, Layout layout) {
  return WithActivation(call.activation, [&](auto known) {
    return ByLayout<X, decltype(known)::value>(call, layout);
  });
}

Passes<float> ByType(const Call& call, Layout layout) {
  if (call.type == Type::kBF16) return ByActivation<BFloat16>(call, layout);
  if (call.type == Type::kF16) return ByActivation<Float16>(call, layout);
  return ByActivation<float>(call, layout);
}

}  // namespace

const PassTable JAXNORM_PASS_TABLE = {ByType, ByActivation<double>};

}  // namespace jaxnorm::cpu

// What the passes do to one vector of elements, whatever the layout.
#pragma once

#include "xla_ffi/cpu/activate.h"
#include "xla_ffi/cpu/convert.h"
#include "xla_ffi/cpu/passes.h"

namespace jaxnorm::cpu {
namespace {

template <typename A>
struct VectorCoefficients {
  Vec<A> center, gain, offset, slope, shift;

  // Of consecutive lanes. The compiler drops the loads that a pass does not use.
  static JAXNORM_INLINE VectorCoefficients Across(const Coefficients<A>& all, int64_t lane) {
    return {Load<A>(all.center + lane), Load<A>(all.gain + lane), Load<A>(all.offset + lane),
            Load<A>(all.slope + lane), Load<A>(all.shift + lane)};
  }

  static JAXNORM_INLINE VectorCoefficients Of(const Coefficients<A>& all, int64_t lane) {
    return {Splat(all.center[lane]), Splat(all.gain[lane]), Splat(all.offset[lane]),
            Splat(all.slope[lane]), Splat(all.shift[lane])};
  }
};

template <typename A>
struct VectorSums {
  Vec<A> grad{}, dot{}, deviation{};
};

// The options that an instantiation checks for at run time. Each level includes the one before.
enum class Options { kNone, kResidual, kAll };

inline Options OptionsOf(const Call& call) {
  if (!IsPlain(call)) return Options::kAll;
  return call.residual || call.dresidual || call.signs ? Options::kResidual : Options::kNone;
}

// A copy of the call's pointers, which stays in registers however the stores may alias.
// F is a formula from activate.h.
template <typename X, typename F, Options kOptions>
class Elements {
 public:
  using Stored = X;
  using A = Arithmetic<X>;
  using V = Vec<A>;
  static constexpr bool kMayAdd = kOptions != Options::kNone;
  static constexpr bool kGeneral = kOptions == Options::kAll;

  Elements(const Call& call, const Block& block)
      : formula_(call),
        x_(static_cast<const X*>(call.x)),
        dx_(static_cast<X*>(call.dx)),
        y_(call.y),
        dy_(call.dy),
        residual_(call.residual),
        dresidual_(call.dresidual),
        signs_(call.signs),
        y_is_f32_(call.y_type != call.type),
        residual_is_f32_(call.residual_type != call.type),
        masked_(call.mask),
        frozen_(HasFrozenStatistics(call)),
        cached_(block.stores == Stores::kCached),
        kept_(block.kept) {}

  JAXNORM_INLINE void PrefetchForward(int64_t i) const {
    Prefetch(x_, i);
    if (kMayAdd && residual_) PrefetchEither(residual_, residual_is_f32_, i);
  }

  JAXNORM_INLINE void PrefetchBackward(int64_t i) const {
    PrefetchForward(i);
    PrefetchEither(dy_, y_is_f32_, i);
  }

  // Kept gradients stand in for dy and the residual.
  JAXNORM_INLINE void PrefetchAgain(int64_t i, int64_t kept) const {
    if (!Keeps()) return PrefetchBackward(i);
    Prefetch(x_, i);
    Prefetch(kept_, kept);
  }

  // A result that goes through the cache must fetch its lines too.
  JAXNORM_INLINE void PrefetchY(int64_t i) const {
    if (cached_) PrefetchEither(y_, y_is_f32_, i);
  }

  JAXNORM_INLINE void PrefetchDx(int64_t i) const {
    if (!cached_) return;
    Prefetch(dx_, i);
    if (kMayAdd && dresidual_) PrefetchEither(dresidual_, residual_is_f32_, i);
  }

  template <typename Count>
  JAXNORM_INLINE void Apply(int64_t i, Count count, const VectorCoefficients<A>& with,
                            bool stream) const {
    const V z = Preactivation(i, count, Load<A>(x_ + i, count) - with.center, with);
    if constexpr (sizeof(X) == 2 && !kGeneral) {
      Store<A>(static_cast<X*>(y_) + i, formula_.CoarseValue(z), count, stream);
    } else {
      StoreEither(y_, y_is_f32_, i, formula_.Value(z), count, stream);
    }
    if constexpr (kMayHaveSigns) {
      if (signs_) StoreSigns(i, count, ToBits<A>(formula_.IsSteep(z)));
    }
  }

  // `unmasked` is read only if the call has a mask. `kept` is the index in Block::kept.
  template <typename Count>
  JAXNORM_INLINE void Reduce(int64_t i, int64_t kept, Count count,
                             const VectorCoefficients<A>& with, Flags<A> unmasked,
                             VectorSums<A>& sums) const {
    auto [gradient, centered] = Pull(i, count, with, unmasked);
    if (Keeps()) Store<A>(kept_ + kept, gradient, count);
    if constexpr (!kIsFull<Count>) {
      const Flags<A> inside = LaneNumbers<A>() < count;
      gradient = inside ? gradient : V{};
      centered = inside ? centered : V{};
    }
    sums.grad += gradient;
    sums.dot += gradient * centered;
    sums.deviation += kGeneral && masked_ ? (unmasked ? centered : V{}) : centered;
  }

  template <typename Count>
  JAXNORM_INLINE void Backward(int64_t i, int64_t kept, Count count,
                               const VectorCoefficients<A>& with, Flags<A> unmasked,
                               bool stream) const {
    const auto [gradient, centered] =
        Keeps() ? Pulled{Load<A>(kept_ + kept, count), Load<A>(x_ + i, count) - with.center}
                : Pull(i, count, with, unmasked);
    V correction = centered * with.slope + with.shift;
    if (kGeneral && masked_) correction = unmasked ? correction : V{};
    if (kGeneral && frozen_) correction = V{};
    Store<A>(dx_ + i, gradient * with.gain + correction, count, stream);
    if (!kMayAdd || !dresidual_) return;
    if constexpr (kGeneral) {
      StoreEither(dresidual_, residual_is_f32_, i, gradient, count, stream);
    } else {  // only ReLU has such passes, and it leaves dy or zero
      StoreExact<A>(static_cast<X*>(dresidual_) + i, gradient, count, stream);
    }
  }

 private:
  static constexpr bool kMayHaveSigns = kMayAdd && F::kMayHaveSigns;

  JAXNORM_INLINE bool Keeps() const { return F::kMayBeCostly && sizeof(X) <= 4 && kept_; }

  struct Pulled {
    V gradient;  // dy taken back through the activation
    V centered;  // x - center
  };

  template <typename Count>
  JAXNORM_INLINE V Preactivation(int64_t i, Count count, V centered,
                                 const VectorCoefficients<A>& with) const {
    const V z = centered * with.gain + with.offset;
    return kMayAdd && residual_ ? z + LoadEither(residual_, residual_is_f32_, i, count) : z;
  }

  template <typename Count>
  JAXNORM_INLINE V ThroughActivation(int64_t i, Count count, V centered,
                                     const VectorCoefficients<A>& with, V dy) const {
    if constexpr (kMayHaveSigns) {
      if (signs_) return formula_.PullBySign(FromBits<A>(LoadSigns(i, count)), dy);
    }
    return formula_.Pull(Preactivation(i, count, centered, with), dy);
  }

  template <typename Count>
  JAXNORM_INLINE Pulled Pull(int64_t i, Count count, const VectorCoefficients<A>& with,
                             Flags<A> unmasked) const {
    const V centered = Load<A>(x_ + i, count) - with.center;
    const V dy = LoadEither(dy_, y_is_f32_, i, count);
    const V gradient = ThroughActivation(i, count, centered, with, dy);
    if (!(kGeneral && masked_)) return {gradient, centered};
    const Flags<A> used = unmasked | (dy != 0);
    return {used ? gradient : V{}, used ? centered : V{}};
  }

  template <typename Count>
  JAXNORM_INLINE V LoadEither(const void* array, bool is_f32, int64_t i, Count count) const {
    if (kGeneral && is_f32) return Load<A>(static_cast<const float*>(array) + i, count);
    return Load<A>(static_cast<const X*>(array) + i, count);
  }

  template <typename Count>
  JAXNORM_INLINE void StoreEither(void* array, bool is_f32, int64_t i, V value, Count count,
                                  bool stream) const {
    if (kGeneral && is_f32) return Store<A>(static_cast<float*>(array) + i, value, count, stream);
    Store<A>(static_cast<X*>(array) + i, value, count, stream);
  }

  static JAXNORM_INLINE void PrefetchEither(const void* array, bool is_f32, int64_t i) {
    if (kGeneral && is_f32) return Prefetch(static_cast<const float*>(array), i);
    Prefetch(static_cast<const X*>(array), i);
  }

  // With signs, rows are whole bytes long, so only a vector of 16 can be partial.
  template <typename Count>
  JAXNORM_INLINE uint32_t LoadSigns(uint64_t i, Count) const {
    if constexpr (kWidth<A> == 16 && kIsFull<Count>) return signs_[i / 8] | signs_[i / 8 + 1] << 8;
    return signs_[i / 8] >> i % 8;
  }

  template <typename Count>
  JAXNORM_INLINE void StoreSigns(uint64_t i, Count, uint32_t bits) const {
    if constexpr (kWidth<A> < 8) bits = i % 8 ? signs_[i / 8] | bits << i % 8 : bits;
    signs_[i / 8] = bits;
    if constexpr (kWidth<A> == 16 && kIsFull<Count>) signs_[i / 8 + 1] = bits >> 8;
  }

  F formula_;
  const X* x_;
  X* dx_;
  void* y_;
  const void* dy_;
  const void* residual_;
  void* dresidual_;
  uint8_t* signs_;
  bool y_is_f32_, residual_is_f32_, masked_, frozen_, cached_;
  float* kept_;
};

// Whether the pivot of a run is over one standard deviation from its mean. More than half of
// `second` would then cancel, and magnify its rounding, so the run is summed again about the mean.
template <typename V, typename A>
JAXNORM_INLINE auto PivotIsAstray(V first, V second, A count) {
  return first * first > second * (count / 2);
}

// Merges a run of `added` values into the moments of `count` earlier ones. The run is given by the
// sums of its deviations from `pivot`, and of their squares.
template <typename A>
class RunMerger {
 public:
  RunMerger(int64_t count, int64_t added)
      : count_(count), per_value_(Wide<A>(1) / added), share_(Wide<A>(added) / (count + added)) {}

  JAXNORM_INLINE void Merge(A pivot, A first, A second, Wide<A>& mean, Wide<A>& squares) const {
    const Wide<A> shift = first * per_value_;
    const Growth<Wide<A>> growth = MergeGrowth(count_, share_, (pivot - mean) + shift);
    mean += growth.mean;
    squares += (second - first * shift) + growth.squares;
  }

 private:
  Wide<A> count_, per_value_, share_;
};

}  // namespace
}  // namespace jaxnorm::cpu

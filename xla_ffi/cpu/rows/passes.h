// The passes over one batch of rows. Each array of the call is read or written by one of them.
#pragma once

#include <limits>

#include "xla_ffi/cpu/activate.h"
#include "xla_ffi/cpu/convert.h"
#include "xla_ffi/cpu/rows/batch.h"

namespace jaxnorm::cpu {
namespace {

// What a thread holds while it works. All are aligned and padded to whole vectors.
template <typename A>
struct RowScratch {
  A *scale, *bias, *dscale, *dbias;  // for a line; the last three are null unless needed
  // For a batch: x, which the backward turns into n; and h. Plain rows may have neither, and
  // read their operands again, which leaves more of them in cache. A total is always kept.
  A *values, *pulled;
};

// The lambdas copy what they use, so that it stays in registers however the stores may alias.
template <typename X, RowForm kForm>
class RowPasses {
  static constexpr bool kGeneral = kForm != RowForm::kPlain;

 public:
  using A = Arithmetic<X>;
  using V = Vec<A>;
  using Batch = RowBatch<X, kForm>;

  RowPasses(const Call& call, const RowScratch<A>& scratch) : call_(call), scratch_(scratch) {}

  void Run(const Batch& batch) const {
    const Op op = call_.op;
    const bool takes_statistic = op == Op::kForward || op == Op::kBackward || op == Op::kMoments;
    RowSums<V> about_zero{};
    if (takes_statistic || scratch_.values)
      about_zero = call_.addend ? Fetch<true>(batch) : Fetch<false>(batch);
    const RowStatistic<V> statistic = takes_statistic ? Take(batch, about_zero) : Given(batch);
    if (takes_statistic) {
      Write(batch, call_.count, statistic.count);
      Write(batch, call_.mean, statistic.mean);
      Write(batch, call_.mean_error, statistic.mean_error);
      Write(batch, call_.var, statistic.var);
    }
    if (op == Op::kMoments) return;
    const V std = SquareRoots<A>(statistic.var + A(call_.epsilon));
    const Normalizer<V> normalizer = MakeNormalizer(statistic, std);
    if (call_.y) return Apply(batch, normalizer);

    RowSums<V> sums = Pull(batch, normalizer);
    if (op == Op::kBackwardApply) {
      sums = FromStatisticGradients(Read(batch, call_.dmean), Read(batch, call_.dvar), std);
    }
    if (call_.rows == Rows::kUncentered) sums.first = V{};
    if (op != Op::kBackwardReduce) {
      return Finish(batch, normalizer, CorrectionOfSums(statistic.count, sums));
    }
    sums = ToStatisticGradients(sums, normalizer.inv_std);
    Write(batch, call_.dmean, sums.first);
    Write(batch, call_.dvar, sums.second);
  }

 private:
  // Elements; far enough ahead to hide the memory's latency.
  static constexpr int64_t kLookahead = 4096 / sizeof(X);

  static V Read(const Batch& batch, const void* array, A absent = 0) {
    V values = Splat(absent);
    if (!array) return values;
    batch.ForEachRow([&](int lane, int64_t row) { values[lane] = ((const A*)array)[row]; });
    return values;
  }

  static void Write(const Batch& batch, void* array, V values) {
    if (array) batch.ForEachRow([&](int lane, int64_t row) { ((A*)array)[row] = values[lane]; });
  }

  RowStatistic<V> Given(const Batch& batch) const {
    return {Read(batch, call_.count, 1), Read(batch, call_.mean), Read(batch, call_.mean_error),
            Read(batch, call_.var)};
  }

  // Zero where an element is masked, or beyond the count.
  template <typename Count>
  static JAXNORM_INLINE V Counted(V values, const uint8_t* mask, Place at, Count count) {
    if (kGeneral && mask) return LoadFlags<A>(mask + at.index, count) ? values : V{};
    if constexpr (!kIsFull<Count>) return LaneNumbers<A>() < count ? values : V{};
    return values;
  }

  // Copies x, or makes the total. Returns the sums about a pivot of zero, which mostly serves.
  template <bool kAdds>
  RowSums<V> Fetch(const Batch& batch) const {
    const X *x = static_cast<const X*>(call_.x), *addend = static_cast<const X*>(call_.addend);
    X* total = static_cast<X*>(call_.total);
    const A weight = call_.rows == Rows::kCentered;  // see MarkedSquares
    const auto visit = [=, mask = call_.mask, values = scratch_.values](Place at,
                                                                        auto count) JAXNORM_LAMBDA {
      Prefetch(x, at.index + kLookahead);
      V value = Load<A>(x + at.index, count);
      if constexpr (kAdds) {
        Prefetch(addend, at.index + kLookahead);
        value = StoreRounded<A>(total + at.index, value + Load<A>(addend + at.index, count), count,
                                at.stream);
      }
      if (kGeneral || kAdds || values) Store<A>(values + at.kept, value);
      if (kGeneral && mask) value = Counted(value, mask, at, count);
      return RowSums<V>{value * weight, value * value};
    };
    return batch.Sum([&](auto) JAXNORM_LAMBDA { return visit; });
  }

  // After Fetch.
  auto Fetched() const {
    return [x = static_cast<const X*>(call_.x), values = scratch_.values](
               Place at, auto count) JAXNORM_LAMBDA {
      return kGeneral || values ? Load<A>(values + at.kept) : Load<A>(x + at.index, count);
    };
  }

  RowSums<V> SumsAbout(const Batch& batch, V pivots) const {
    return batch.Sum([&](auto spread) JAXNORM_LAMBDA {
      return [pivot = spread(pivots), mask = call_.mask, fetched = Fetched()](Place at, auto count)
                 JAXNORM_LAMBDA {
                   const V deviation = Counted(fetched(at, count) - pivot, mask, at, count);
                   return RowSums<V>{deviation, deviation * deviation};
                 };
    });
  }

  V Counts(const Batch& batch) const {
    if (!kGeneral || !call_.mask) return Splat(A(batch.RowSize()));
    const auto visit = [mask = call_.mask](Place at, auto count) JAXNORM_LAMBDA {
      return RowSums<V>{Counted(Splat(A(1)), mask, at, count), V{}};
    };
    return batch.Sum([&](auto) JAXNORM_LAMBDA { return visit; }).first;
  }

  // Where the pivot is over one standard deviation from the mean, more than half of the squares
  // would cancel, so the row is summed again about the mean. A second time makes that mean exact.
  RowStatistic<V> Take(const Batch& batch, RowSums<V> sums) const {
    const V count = Counts(batch);
    if (call_.rows == Rows::kUncentered)
      return AboutZero(count, MarkedSquares(sums.first, sums.second));
    V pivot{};
    for (int retries = 0;; ++retries) {
      const RowStatistic<V> statistic = AboutPivot(count, pivot, sums);
      const V shift = statistic.mean - pivot;
      constexpr A kLargest = std::numeric_limits<A>::max();
      const Flags<A> astray = (shift * shift > statistic.var) | (sums.second > kLargest);
      if (retries == 2 || !ToBits<A>(astray)) return statistic;
      pivot = astray ? statistic.mean : pivot;
      sums = SumsAbout(batch, pivot);
    }
  }

  template <typename Spread>
  static JAXNORM_INLINE Normalizer<V> ForStrip(const Normalizer<V>& all, Spread spread) {
    return {spread(all.mean), spread(all.inv_std), spread(all.offset)};
  }

  // Calls visit(array, with its element type), where that may differ from x's.
  template <typename Void, typename Visit>
  static JAXNORM_INLINE auto Typed(Void* array, Type type, Visit visit) {
    void* data = const_cast<void*>(static_cast<const void*>(array));
    if constexpr (kGeneral && std::is_same_v<X, float>) {
      if (type == Type::kBF16) return visit(static_cast<BFloat16*>(data));
      if (type == Type::kF16) return visit(static_cast<Float16*>(data));
    } else if constexpr (kGeneral) {
      if (type == Type::kF32) return visit(static_cast<float*>(data));
    }
    return visit(static_cast<X*>(data));
  }

  template <typename Count>
  static JAXNORM_INLINE V LoadTyped(const void* array, Type type, Place at, Count count) {
    return Typed(array, type, [&](auto* data) JAXNORM_LAMBDA {
      Prefetch(data, at.index + kLookahead);
      return Load<A>(data + at.index, count);
    });
  }

  auto Storer(void* array, Type type) const {
    return [=](Place at, auto count, V values) JAXNORM_LAMBDA {
      Typed(array, type, [&](auto* data) JAXNORM_LAMBDA {
        Store<A>(data + at.index, values, count, at.stream);
      });
    };
  }

  auto Preactivation() const {
    return [scale = scratch_.scale, bias = scratch_.bias, residual = call_.residual,
            type = call_.residual_type](Place at, auto count, V normalized) JAXNORM_LAMBDA {
      const V gain = Load<A>(scale + at.column);
      const V z = bias ? normalized * gain + Load<A>(bias + at.column) : normalized * gain;
      return kGeneral && residual ? z + LoadTyped(residual, type, at, count) : z;
    };
  }

  void Apply(const Batch& batch, const Normalizer<V>& all) const {
    batch.Walk([&](auto spread) JAXNORM_LAMBDA {
      return [normalize = ForStrip(all, spread), fetched = Fetched(),
              preactivation = Preactivation(), formula = AnyFormula<A>(call_),
              store = Storer(call_.y, call_.y_type)](Place at, auto count) JAXNORM_LAMBDA {
        const V z = preactivation(at, count, normalize(fetched(at, count)));
        store(at, count, kGeneral ? formula.Value(z) : z);
      };
    });
  }

  // Adds to the parameters' gradients, and sums h and h * n.
  RowSums<V> Pull(const Batch& batch, const Normalizer<V>& all) const {
    const auto visit = [scratch = scratch_, x = static_cast<const X*>(call_.x), dy = call_.dy,
                        type = call_.y_type, mask = call_.mask, preactivation = Preactivation(),
                        formula = AnyFormula<A>(call_), has_residual = call_.dresidual != nullptr,
                        store = Storer(call_.dresidual, call_.residual_type)](
                           const Normalizer<V>& normalize, Place at, auto count) JAXNORM_LAMBDA {
      const bool copies = kGeneral || scratch.values;
      V n = normalize(copies ? Load<A>(scratch.values + at.kept) : Load<A>(x + at.index, count));
      const V given = LoadTyped(dy, type, at, count);
      V g = given;
      if (kGeneral && !formula.IsIdentity()) g = formula.Pull(preactivation(at, count, n), g);
      if (kGeneral && mask) {
        const Flags<A> used = LoadFlags<A>(mask + at.index, count) | (given != 0);
        g = used ? g : V{}, n = used ? n : V{};
      } else {
        g = Counted(g, nullptr, at, count), n = Counted(n, nullptr, at, count);
      }
      if (kGeneral && has_residual) store(at, count, g);
      if (A* sum = scratch.dscale) Store<A>(sum + at.column, Load<A>(sum + at.column) + g * n);
      if (A* sum = scratch.dbias) Store<A>(sum + at.column, Load<A>(sum + at.column) + g);
      const V h = g * Load<A>(scratch.scale + at.column);
      if (copies) Store<A>(scratch.values + at.kept, n), Store<A>(scratch.pulled + at.kept, h);
      return RowSums<V>{h, h * n};
    };
    return batch.Sum([&](auto spread) JAXNORM_LAMBDA {
      return [&, normalize = ForStrip(all, spread)](Place at, auto count)
                 JAXNORM_LAMBDA { return visit(normalize, at, count); };
    });
  }

  void Finish(const Batch& batch, const Normalizer<V>& all, const RowCorrection<V>& by) const {
    const auto visit = [scratch = scratch_, mask = call_.mask, frozen = HasFrozenStatistics(call_),
                        x = static_cast<const X*>(call_.x), dy = static_cast<const X*>(call_.dy),
                        dtotal = static_cast<const X*>(call_.dtotal),
                        dx = static_cast<X*>(call_.dx)](const Normalizer<V>& normalize,
                                                        const RowCorrection<V>& correct, Place at,
                                                        auto count) JAXNORM_LAMBDA {
      const bool copies = kGeneral || scratch.values;
      const V n =
          copies ? Load<A>(scratch.values + at.kept) : normalize(Load<A>(x + at.index, count));
      const V h = copies ? Load<A>(scratch.pulled + at.kept)
                         : Load<A>(dy + at.index, count) * Load<A>(scratch.scale + at.column);
      V result = kGeneral && frozen ? h : correct(h, n);
      if (kGeneral && mask) result = LoadFlags<A>(mask + at.index, count) ? result : h;
      result *= normalize.inv_std;
      if (dtotal) {
        Prefetch(dtotal, at.index + kLookahead);
        result += Load<A>(dtotal + at.index, count);
      }
      Store<A>(dx + at.index, result, count, at.stream);
    };
    batch.Walk([&](auto spread) JAXNORM_LAMBDA {
      const RowCorrection<V> correct{spread(by.level), spread(by.tilt)};
      return [&, correct, normalize = ForStrip(all, spread)](Place at, auto count)
                 JAXNORM_LAMBDA { visit(normalize, correct, at, count); };
    });
  }

  const Call& call_;
  const RowScratch<A> scratch_;
};

}  // namespace
}  // namespace jaxnorm::cpu

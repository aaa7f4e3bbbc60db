// The row kernels. A row stays in shared memory between its passes, unless it is too wide.
#include "xla_ffi/cuda/activate.cuh"
#include "xla_ffi/cuda/rows/walker.cuh"
#include "xla_ffi/row_formulas.h"

namespace jaxnorm::cuda {
namespace {

template <typename W>
JAXNORM_DEVICE bool IsCentered(const W& walker) {
  return walker.work.call.rows == Rows::kCentered;
}

// The sums of a vector's unmasked deviations from the pivot times `weight`, and of their squares.
template <typename R, int V>
JAXNORM_DEVICE GradSums<R> Deviations(const Array<R, V>& x, R pivot, unsigned unmasked,
                                      R weight = 1) {
  GradSums<R> own{};
#pragma unroll
  for (int k = 0; k < V; ++k) {
    const R deviation = unmasked >> k & 1 ? x[k] - pivot : R(0);
    own = {own.sum + deviation * weight, own.dot + deviation * deviation};
  }
  return own;
}

// The first pass makes the total, and gives RMS norm its squares and layer norm a pivot.
template <typename W, typename R = typename W::R>
JAXNORM_DEVICE RowStatistic<R> TakeStatistic(W& walker) {
  const Call& call = walker.work.call;
  const bool centered = IsCentered(walker);
  // About one of its own elements, a thread's sum stays exact in a row that is nearly constant.
  R origin = 0, count = 0;
  GradSums<R> sums = walker.Sum([&](const RowStep& step) {
    const auto x = call.addend ? walker.Add(step) : walker.X(step);
    const unsigned unmasked = walker.Unmasked(step);
#pragma unroll
    for (int k = 0; k < (W::kPlain ? 1 : W::V); ++k) {
      if (!(unmasked >> k & 1)) continue;
      if (centered && count == 0) origin = x[k];
      count += W::kPlain ? W::V : 1;
    }
    return Deviations(x, origin, unmasked, R(centered));
  });
  R total = centered ? origin * count + sums.sum : MarkedSquares(sums.sum, sums.dot);
  if (walker.HasMask()) {
    const GradSums<R> both = walker.TeamSum(GradSums<R>{total, count});
    total = both.sum, count = both.dot;
  } else {
    total = walker.TeamSum(total), count = R(call.shape.outer * call.shape.group);
  }
  if (!centered) return AboutZero(count, total);

  const R pivot = total / AsDivisor(count);
  sums = walker.Sum([&](const RowStep& step) {
    return Deviations(walker.X(step), pivot, walker.Unmasked(step));
  });
  sums = walker.TeamSum(sums);
  return AboutPivot<R>(count, pivot, {sums.sum, sums.dot});
}

template <typename W, typename R = typename W::R>
JAXNORM_DEVICE R Given(const W& walker, const void* array, R absent = 0) {
  return array && walker.has_row ? Read<R>(array, walker.Row()) : absent;
}

template <typename W, typename R = typename W::R>
JAXNORM_DEVICE void Give(const W& walker, void* array, R value) {
  if (array && walker.LeadsRow()) Write(array, walker.Row(), value);
}

template <typename W, typename R = typename W::R>
JAXNORM_DEVICE RowStatistic<R> StatisticOf(W& walker) {
  const Call& call = walker.work.call;
  if (call.op != Op::kForward && call.op != Op::kBackward && call.op != Op::kMoments) {
    return {Given(walker, call.count, R(1)), Given(walker, call.mean),
            Given(walker, call.mean_error), Given(walker, call.var)};
  }
  const RowStatistic<R> statistic = TakeStatistic(walker);
  Give(walker, call.count, statistic.count);
  Give(walker, call.mean, statistic.mean);
  Give(walker, call.mean_error, statistic.mean_error);
  Give(walker, call.var, statistic.var);
  return statistic;
}

template <typename W, typename R = typename W::R>
JAXNORM_DEVICE auto Normalized(const W& walker, const RowStep& step,
                               const Normalizer<R>& normalize) {
  auto values = walker.X(step);
#pragma unroll
  for (int k = 0; k < W::V; ++k) values[k] = normalize(values[k]);
  return values;
}

template <typename W, typename Values>
JAXNORM_DEVICE Values Scaled(const W& walker, const RowStep& step, Values values) {
  const RowWork& work = walker.work;
  if (!work.call.scale.data) return values;
  const Values scale = walker.Of(work.call.scale, work.shared.scale, step);
#pragma unroll
  for (int k = 0; k < W::V; ++k) values[k] *= scale[k];
  return values;
}

template <typename R, int V>
JAXNORM_DEVICE Array<R, V> Plus(Array<R, V> values, const Array<R, V>& more) {
#pragma unroll
  for (int k = 0; k < V; ++k) values[k] += more[k];
  return values;
}

template <typename W, typename Values>
JAXNORM_DEVICE Values Preactivation(const W& walker, const RowStep& step, const Values& n) {
  const Call& call = walker.work.call;
  const RowShared& shared = walker.work.shared;
  Values z = Scaled(walker, step, n);
  if (call.bias.data) z = Plus(z, walker.Of(call.bias, shared.bias, step));
  if (W::kPlain || !call.residual) return z;
  return Plus(z, walker.Operand(call.residual, shared.residual, call.residual_type, step));
}

template <typename F>
__global__ void __launch_bounds__(kRowThreads, 1) RowForward(const __grid_constant__ RowWork work) {
  using R = typename F::Value;
  const Call& call = work.call;
  RowWalker<F> walker(work);
  walker.ForEachRound([&] {
    const RowStatistic<R> statistic = StatisticOf(walker);
    if (!call.y) return;
    const auto normalize = MakeNormalizer(statistic, SquareRoot(statistic.var + R(call.epsilon)));
    walker.Walk([&](const RowStep& step) {
      auto z = Preactivation(walker, step, Normalized(walker, step, normalize));
      if constexpr (!F::kPlain) z = Activate(call.activation, R(call.slope), z);
      walker.Result(call.y, call.y_type, step, z);
    });
  });
}

template <typename Values>
struct Pulled {
  Values n, g;  // see row_formulas.h
};

template <typename W, typename R = typename W::R>
JAXNORM_DEVICE auto PullBack(const W& walker, const RowStep& step, const Normalizer<R>& normalize,
                             bool is_first_walk) {
  const Call& call = walker.work.call;
  const auto dy = walker.Dy(step, is_first_walk);
  Pulled<typename W::Values> pulled{Normalized(walker, step, normalize), dy};
  if constexpr (!W::kPlain) {
    if (call.activation != Activation::kNone) {
      pulled.g = Pull(call.activation, R(call.slope), Preactivation(walker, step, pulled.n), dy);
    }
    const unsigned unmasked = walker.Unmasked(step);
#pragma unroll
    for (int k = 0; k < W::V; ++k) {
      if (!(unmasked >> k & 1) && dy[k] == 0) pulled.n[k] = pulled.g[k] = 0;
    }
  }
  return pulled;
}

// One parameter's gradient, which each thread sums over its own rows.
template <typename W>
struct Gradient {
  using Values = typename W::Values;
  using R = typename W::R;

  JAXNORM_DEVICE void Clear() const {
    if (!parts || !W::IsHeld(region)) return;
    walker.ForEachStep([&](const RowStep& step) { W::Hold(region, step.index, blockDim.x, {}); });
  }

  JAXNORM_DEVICE void Add(const RowStep& step, const Values& terms) const {
    if (W::IsHeld(region)) {
      return W::Hold(region, step.index, blockDim.x, Plus(terms, Of(step, threadIdx.x)));
    }
    // Then a block has one sample at a time, so no other thread has this part.
    const int64_t offset = Offset(step);
    Store<R>(parts, false, offset,
             walker.is_first_round ? terms : Plus(terms, W::template Load<R>(parts, offset)));
  }

  // Adds up the block's samples, half of them at a time. All its threads must call it.
  JAXNORM_DEVICE void Finish() const {
    if (!parts || !W::IsHeld(region)) return;
#pragma unroll 1
    for (int left = walker.work.tiling.samples; left > 1; left = (left + 1) / 2) {
      __syncthreads();
      if (walker.seat >= left / 2) continue;
      const int other = threadIdx.x + (left + 1) / 2 * walker.Columns();
      walker.ForEachStep([&](const RowStep& step) { Add(step, Of(step, other)); });
    }
    if (walker.seat != 0) return;
    walker.ForEachStep(
        [&](const RowStep& step) { Store<R>(parts, false, Offset(step), Of(step, threadIdx.x)); });
  }

  JAXNORM_DEVICE Values Of(const RowStep& step, int thread) const {
    return W::Held(region, step.index, blockDim.x, thread);
  }

  JAXNORM_DEVICE int64_t Offset(const RowStep& step) const {
    const Shape& shape = walker.work.call.shape;
    const int64_t row = (walker.part * shape.outer + step.position) * walker.work.tiling.spans;
    return (row + walker.span) * shape.channels + step.channel;
  }

  const W& walker;
  void* parts;
  int region;
};

// The row's sums of h and of h * n.
template <typename W, typename R = typename W::R>
JAXNORM_DEVICE RowSums<R> SumGradients(W& walker, const Normalizer<R>& normalize,
                                       const Gradient<W>& dscale, const Gradient<W>& dbias) {
  GradSums<R> sums = walker.Sum([&](const RowStep& step) {
    auto [n, g] = PullBack(walker, step, normalize, /*is_first_walk=*/true);
    const auto h = Scaled(walker, step, g);
    GradSums<R> own{};
#pragma unroll
    for (int k = 0; k < W::V; ++k) {
      own = {own.sum + h[k], own.dot + h[k] * n[k]};
      n[k] *= g[k];
    }
    if (dscale.parts) dscale.Add(step, n);
    if (dbias.parts) dbias.Add(step, g);
    return own;
  });
  sums = walker.TeamSum(sums);
  return {sums.sum, sums.dot};
}

template <typename W, typename R = typename W::R>
JAXNORM_DEVICE void WriteDx(const W& walker, const Normalizer<R>& normalize,
                            const RowCorrection<R>& correct) {
  const Call& call = walker.work.call;
  walker.Walk([&](const RowStep& step) {
    const auto [n, g] = PullBack(walker, step, normalize, /*is_first_walk=*/false);
    if (!W::kPlain && call.dresidual) walker.Result(call.dresidual, call.residual_type, step, g);
    const unsigned corrected = !W::kPlain && HasFrozenStatistics(call) ? 0 : walker.Unmasked(step);
    auto dx = Scaled(walker, step, g);
#pragma unroll
    for (int k = 0; k < W::V; ++k) {
      dx[k] = (corrected >> k & 1 ? correct(dx[k], n[k]) : dx[k]) * normalize.inv_std;
    }
    if (call.dtotal) dx = Plus(dx, walker.Operand(call.dtotal, walker.work.shared.dtotal, step));
    Store<typename W::T>(call.dx, false, walker.Offset(step), dx);
  });
}

template <typename F>
__global__ void __launch_bounds__(kRowThreads, 1)
    RowBackward(const __grid_constant__ RowWork work) {
  using R = typename F::Value;
  const Call& call = work.call;
  RowWalker<F> walker(work);
  const Gradient<RowWalker<F>> dscale{walker, work.dscale, work.shared.dscale};
  const Gradient<RowWalker<F>> dbias{walker, work.dbias, work.shared.dbias};
  dscale.Clear();
  dbias.Clear();
  walker.ForEachRound([&] {
    const RowStatistic<R> statistic = StatisticOf(walker);
    const R std = SquareRoot(statistic.var + R(call.epsilon));
    const Normalizer<R> normalize = MakeNormalizer(statistic, std);
    RowSums<R> sums =
        call.op == Op::kBackwardApply
            ? FromStatisticGradients(Given(walker, call.dmean), Given(walker, call.dvar), std)
            : SumGradients(walker, normalize, dscale, dbias);
    if (!IsCentered(walker)) sums.first = 0;
    if (call.dx) return WriteDx(walker, normalize, CorrectionOfSums(statistic.count, sums));
    sums = ToStatisticGradients(sums, normalize.inv_std);
    Give(walker, call.dmean, sums.first);
    Give(walker, call.dvar, sums.second);
  });
  dscale.Finish();
  dbias.Finish();
}

}  // namespace

RowKernel RowForwardKernel(Type type, Form form) {
  return ChooseKernel(type, form, [](auto f) -> RowKernel { return RowForward<decltype(f)>; });
}

RowKernel RowBackwardKernel(Type type, Form form) {
  return ChooseKernel(type, form, [](auto f) -> RowKernel { return RowBackward<decltype(f)>; });
}

}  // namespace jaxnorm::cuda

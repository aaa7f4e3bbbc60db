// The general row kernels. A row stays in shared memory between its passes, unless it is too wide.
#include "xla_ffi/cuda/activate.cuh"
#include "xla_ffi/cuda/rows/registers.cuh"
#include "xla_ffi/cuda/rows/walker.cuh"

namespace jaxnorm::cuda {
namespace {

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
  const bool centered = walker.IsCentered();
  // About one of its own elements, a thread's sum stays exact in a row that is nearly constant.
  R origin = 0, count = 0;
  GradSums<R> sums = walker.Sum([&](const RowStep& step) {
    const auto x = call.addend ? walker.Add(step) : walker.X(step);
    const unsigned unmasked = walker.Unmasked(step);
#pragma unroll
    for (int k = 0; k < W::V; ++k) {
      if (!(unmasked >> k & 1)) continue;
      if (centered && count == 0) origin = x[k];
      count += 1;
    }
    return Deviations(x, origin, unmasked, R(centered));
  });
  R total = centered ? origin * count + sums.sum : MarkedSquares(sums.sum, sums.dot);
  // A cluster's barrier is slow. So there each warp has its own pivot, and they meet only once.
  const bool by_warps = centered && walker.work.tiling.cluster > 1;
  const GradSums<R> own{total, count}, all = by_warps ? walker.WarpSum(own) : walker.TeamSum(own);
  const R whole = call.shape.outer * call.shape.group;  // a sum of counts would round
  count = by_warps || walker.HasMask() ? all.dot : whole;
  if (!centered) return AboutZero(count, all.sum);

  const R pivot = all.sum / AsDivisor(count);
  sums = walker.Sum([&](const RowStep& step) {
    return Deviations(walker.X(step), pivot, walker.Unmasked(step));
  });
  if (!by_warps) {
    sums = walker.TeamSum(sums);
    return AboutPivot<R>(count, pivot, {sums.sum, sums.dot});
  }
  const Moments<R> row = walker.TeamMoments(MomentsAbout(count, pivot, walker.WarpSum(sums)));
  const Statistic<R> statistic = StatisticOf(row, walker.HasMask() ? row.count : whole);
  return {statistic.count, statistic.mean, statistic.mean_error, statistic.var};
}

template <typename W, typename R = typename W::R>
JAXNORM_DEVICE RowStatistic<R> RowStatisticOf(W& walker) {
  if (!TakesStatistics(walker.work.call.op)) return walker.GivenStatistic();
  const RowStatistic<R> statistic = TakeStatistic(walker);
  walker.GiveStatistic(statistic);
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
JAXNORM_DEVICE Values Preactivation(const W& walker, const RowStep& step, const Values& n) {
  const Call& call = walker.work.call;
  const RowShared& shared = walker.work.shared;
  const Values z = walker.Affine(step, n);
  if (!call.residual) return z;
  return W::Plus(z, walker.Operand(call.residual, shared.residual, call.residual_type, step));
}

template <typename F>
__global__ void __launch_bounds__(kRowThreads, 1) RowForward(const __grid_constant__ RowWork work) {
  using R = typename F::Value;
  const Call& call = work.call;
  RowWalker<F> walker(work);
  walker.ForEachRound([&] {
    const RowStatistic<R> statistic = RowStatisticOf(walker);
    if (!call.y) return;
    const auto normalize = MakeNormalizer(statistic, SquareRoot(statistic.var + R(call.epsilon)));
    walker.Walk([&](const RowStep& step) {
      auto z = Preactivation(walker, step, Normalized(walker, step, normalize));
      z = Activate(call.activation, R(call.slope), z);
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
  if (call.activation != Activation::kNone) {
    pulled.g = Pull(call.activation, R(call.slope), Preactivation(walker, step, pulled.n), dy);
  }
  const unsigned unmasked = walker.Unmasked(step);
#pragma unroll
  for (int k = 0; k < W::V; ++k) {
    if (!(unmasked >> k & 1) && dy[k] == 0) pulled.n[k] = pulled.g[k] = 0;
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
      return W::Hold(region, step.index, blockDim.x,
                     W::Plus(terms, W::Held(region, step.index, blockDim.x, threadIdx.x)));
    }
    // Then a block has one sample at a time, so no other thread has this part.
    const int64_t offset = walker.PartOffset(step);
    Store<R>(parts, false, offset,
             walker.is_first_round ? terms : W::Plus(terms, W::template Load<R>(parts, offset)));
  }

  JAXNORM_DEVICE void Finish() const {
    if (parts && W::IsHeld(region)) walker.StoreGradient(parts, region);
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
    const auto h = walker.Scaled(step, g);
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
    if (call.dresidual) walker.Result(call.dresidual, call.residual_type, step, g);
    const unsigned corrected = HasFrozenStatistics(call) ? 0 : walker.Unmasked(step);
    auto dx = walker.Scaled(step, g);
#pragma unroll
    for (int k = 0; k < W::V; ++k) {
      dx[k] = (corrected >> k & 1 ? correct(dx[k], n[k]) : dx[k]) * normalize.inv_std;
    }
    if (call.dtotal) dx = W::Plus(dx, walker.Operand(call.dtotal, walker.work.shared.dtotal, step));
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
    const RowStatistic<R> statistic = RowStatisticOf(walker);
    const R std = SquareRoot(statistic.var + R(call.epsilon));
    const Normalizer<R> normalize = MakeNormalizer(statistic, std);
    RowSums<R> sums =
        call.op == Op::kBackwardApply
            ? FromStatisticGradients(walker.Given(call.dmean), walker.Given(call.dvar), std)
            : SumGradients(walker, normalize, dscale, dbias);
    if (!walker.IsCentered()) sums.first = 0;
    if (call.dx) return WriteDx(walker, normalize, CorrectionOfSums(statistic.count, sums));
    sums = ToStatisticGradients(sums, normalize.inv_std);
    walker.Give(call.dmean, sums.first);
    walker.Give(call.dvar, sums.second);
  });
  dscale.Finish();
  dbias.Finish();
}

}  // namespace

RowKernel RowForwardKernel(Type type, Form form) {
  return ChooseKernel(type, form, [](auto flavor) -> RowKernel {
    using F = decltype(flavor);
    if constexpr (F::kPlain) {
      return RegisterRowForward<F>;
    } else {
      return RowForward<F>;
    }
  });
}

RowKernel RowBackwardKernel(Type type, Form form) {
  return ChooseKernel(type, form, [](auto flavor) -> RowKernel {
    using F = decltype(flavor);
    if constexpr (F::kPlain) {
      return RegisterRowBackward<F>;
    } else {
      return RowBackward<F>;
    }
  });
}

}  // namespace jaxnorm::cuda

// The backward kernels. The on-chip one is the two streaming passes with nothing read twice.
#include "xla_ffi/cuda/affine.cuh"

namespace jaxnorm::cuda {
namespace {

// One vector on its way back.
template <typename W>
struct Pulled {
  typename W::Values centered;
  typename W::Values grad;  // dy, taken back through the activation
  unsigned unmasked;
  unsigned unused;  // masked, and dy is zero: both values are zero, whatever x held
};

template <typename W>
JAXNORM_DEVICE Pulled<W> PullBack(const W& walker, const Step& step,
                                  const LaneAffines<W>& affines) {
  constexpr int V = W::kLanes;
  auto centered = Centered(walker, step, affines);
  auto grad = walker.Dy(step);
  const unsigned unmasked = walker.Unmasked(step);
  unsigned unused = 0;
  if (unmasked != W::kAllLanes) {
#pragma unroll
    for (int k = 0; k < V; ++k) unused |= unsigned{grad[k] == 0} << k;
    unused &= ~unmasked;
  }

  const Activation activation = step.options.activation;
  const typename W::Value slope = walker.work.call.slope;
  if (step.options.signs) {
    grad = PullBySigns(activation, slope, walker.Signs(step), grad);
  } else if (activation != Activation::kNone) {
    grad = Pull(activation, slope, ActivationInput(walker, step, affines, centered), grad);
  }

  if (unused) {
#pragma unroll
    for (int k = 0; k < V; ++k) {
      if (unused >> k & 1) centered[k] = grad[k] = 0;
    }
  }
  return {centered, grad, unmasked, unused};
}

// Streaming's way with dy_addend: the sum goes back through ReLU into dresidual, for the second
// pass, and into dy's slot, so that the sums are of the same rounded values.
template <typename W>
JAXNORM_DEVICE void WriteSummedDy(const W& walker, const Step& step) {
  const auto grad = PullBySigns(Activation::kRelu, typename W::Value{}, walker.Signs(step),
                                walker.SummedDy(walker.work.shared.dy_addend, step.index));
  walker.ReplaceDy(step.index, grad);
  walker.StoreDresidual(step, grad);
}

// Sums over each cell's lanes and calls put(cell, total).
template <typename Entry, typename W, typename Put>
JAXNORM_DEVICE void SumCells(const W& walker, const Array<Entry, W::kLanes>& lanes, Put put) {
  const int per_cell = walker.work.tiling.LanesPerCell();
  walker.Tabulate(lanes, /*by_statistics=*/false, [&](const Entry* table) {
    Reduce<Entry, kTableLoads>(
        walker.work.tiling.Cells(), per_cell, walker.work.shared.warps,
        [&](int cell, int lane) { return table[cell * per_cell + lane]; }, put);
  });
}

// Sums value_of(cell) over the samples that share a row of gradients, and calls
// put(index, total) with the index in this block's part.
template <typename Entry, typename W, typename ValueOf, typename Put>
JAXNORM_DEVICE void SumRows(const W& walker, ValueOf value_of, Put put) {
  const Call& call = walker.work.call;
  const Tiling& tiling = walker.work.tiling;
  auto cell_at = [&](int index) { return CellOf(tiling, walker.tile, index); };
  Reduce<Entry>(
      tiling.sums_samples ? tiling.channels.tile : tiling.Cells(),
      tiling.sums_samples ? walker.tile.samples : 1, walker.work.shared.warps,
      [&](int first, int sample) {
        return cell_at(first).exists ? value_of(first + sample * tiling.channels.tile) : Entry{};
      },
      [&](int first, Entry total) {
        const Cell cell = cell_at(first);
        if (!cell.exists) return;
        const int64_t row =
            walker.tile.gradient_part * Quotient(call.shape.samples, call.grad_span) +
            Quotient(cell.sample, call.grad_span);
        put(row * call.shape.channels + cell.channel, total);
      });
}

// Only this block comes back to an index, and barriers separate its rounds.
template <typename R>
JAXNORM_DEVICE void Accumulate(void* array, int64_t index, int round, R value) {
  if (array) Write(array, index, round > 0 ? Read<R>(array, index) + value : value);
}

// Writes this block's part of the third sum for each channel.
template <typename W>
JAXNORM_DEVICE void WriteThirdSum(const W& walker, int round, const typename W::Values& lanes) {
  using R = typename W::Value;
  R* cells = Shared<R>(walker.work.shared.cells);
  SumCells(walker, lanes, [&](int cell, R total) { cells[cell] = total; });
  SumRows<R>(
      walker, [&](int cell) { return cells[cell]; },
      [&](int64_t index, R total) {
        Accumulate(walker.work.gradient_parts[2], index, round, total);
      });
}

// The first pass: leaves each cell's GradSums in shared memory, and writes this block's part of
// the first two sums for each channel.
template <typename W>
JAXNORM_DEVICE void TakeSums(W& walker, int round) {
  using R = typename W::Value;
  const Work& work = walker.work;
  const auto affines = AffinesOf(walker);
  Array<GradSums<R>, W::kLanes> lanes{};
  walker.Walk([&](const Step& step) {
    if (W::kStreams && step.options.dy_addend) WriteSummedDy(walker, step);
    const Pulled<W> pulled = PullBack(walker, step, affines);
#pragma unroll
    for (int k = 0; k < W::kLanes; ++k) {
      lanes[k].sum += pulled.grad[k];
      lanes[k].dot += pulled.grad[k] * pulled.centered[k];
    }
  });

  GradSums<R>* cells = Shared<GradSums<R>>(work.shared.cells);
  SumCells(walker, lanes, [&](int cell, GradSums<R> total) {
    if (!CellOf(work.tiling, walker.tile, cell).exists) return;
    const Sums<R> sums = WithoutCenterError<R>({total.sum, total.dot, 0},
                                               CoefficientsOf(walker, cell).affine.center_error, 0);
    cells[cell] = {sums.grad_sum, sums.grad_dot};
  });
  SumRows<GradSums<R>>(
      walker,
      [&](int cell) {
        const R factor =
            work.call.op == Op::kBackward ? CoefficientsOf(walker, cell).inv_std : R(1);
        return GradSums<R>{cells[cell].sum, cells[cell].dot * factor};
      },
      [&](int64_t index, GradSums<R> total) {
        Accumulate(work.gradient_parts[0], index, round, total.sum);
        Accumulate(work.gradient_parts[1], index, round, total.dot);
      });
}

// Calls put(statistic, GradSums) with this block's share of each statistic's gained sums.
template <typename W, typename Put>
JAXNORM_DEVICE void SumStatistics(const W& walker, Put put) {
  using R = typename W::Value;
  const Work& work = walker.work;
  Reduce<GradSums<R>>(
      work.tiling.statistics, work.tiling.Members(), work.shared.warps,
      [&](int statistic, int member) {
        const int cell = work.tiling.Member(statistic, member);
        if (!CellOf(work.tiling, walker.tile, cell).exists) return GradSums<R>{};
        const GradSums<R> sums = Shared<GradSums<R>>(work.shared.cells)[cell];
        const R gain = CoefficientsOf(walker, cell).affine.gain;
        return GradSums<R>{gain * sums.sum, gain * sums.dot};
      },
      put);
}

// Only pre_bias across devices needs these, so they get a walk of their own and cost the usual
// one no registers.
template <typename W>
JAXNORM_DEVICE void SumDeviations(W& walker) {
  const auto affines = AffinesOf(walker);
  typename W::Values lanes{};
  walker.Rewind();
  walker.Walk([&](const Step& step) {
    const auto centered = Centered(walker, step, affines);
    const unsigned unmasked = walker.Unmasked(step);
#pragma unroll
    for (int k = 0; k < W::kLanes; ++k) {
      if (unmasked >> k & 1) lanes[k] += centered[k] - affines[k].center_error;
    }
  });
  WriteThirdSum(walker, 0, lanes);
}

// Fills in each cell's correction; gained_of(index, statistic) gives its statistic's gained sums.
template <typename W, typename GainedOf>
JAXNORM_DEVICE void PrepareCorrection(const W& walker, GainedOf gained_of) {
  using R = typename W::Value;
  const Call& call = walker.work.call;
  walker.ForEachCell([&](int index, const Cell& cell) {
    Coefficients<R>& coefficients = CoefficientsOf(walker, index);
    const int64_t statistic = StatisticIndex(call.shape, cell);
    const auto gained = call.op == Op::kBackward ? gained_of(index, statistic) : GradSums<R>{};
    auto or_zero = [&](const void* array) { return ReadOr(array, statistic, R(0)); };
    const auto correction =
        MakeCorrection<R>({ReadOr(call.count, statistic, R(1)), coefficients.inv_std,
                           or_zero(call.dmean), or_zero(call.dvar), gained.sum, gained.dot});
    coefficients.correction = {correction.slope,
                               CenteredShift(correction, coefficients.affine.center_error)};
  });
  __syncthreads();
}

// The second pass: dx, dresidual and, as the sum of dx, dpre_bias. walk(visit) takes the steps.
template <typename W, typename Walk>
JAXNORM_DEVICE void WriteGradients(const W& walker, int round, Walk walk) {
  using R = typename W::Value;
  constexpr int V = W::kLanes;
  const Call& call = walker.work.call;
  const auto affines = AffinesOf(walker);
  const auto corrections =
      LaneCoefficients(walker, [](const Coefficients<R>& cell) { return cell.correction; });
  typename W::Values dx_sums{};
  walk([&](const Step& step) {
    const Pulled<W> pulled = PullBack(walker, step, affines);
    if (step.options.dresidual) walker.StoreDresidual(step, pulled.grad);
    const unsigned corrected = W::kPlain || !HasFrozenStatistics(call) ? pulled.unmasked : 0;
    typename W::Values dx;
#pragma unroll
    for (int k = 0; k < V; ++k) {
      const R correction = pulled.centered[k] * corrections[k].slope + corrections[k].shift;
      dx[k] = pulled.grad[k] * affines[k].gain + (corrected >> k & 1 ? correction : R(0));
      if (pulled.unused >> k & 1) dx[k] = 0;
    }
    walker.StoreDx(step, dx);
#pragma unroll
    for (int k = 0; k < V; ++k) dx_sums[k] += dx[k];
  });
  if (call.dpre_bias) WriteThirdSum(walker, round, dx_sums);
}

template <typename F>
__global__ void __launch_bounds__(kStreamingThreads, kStreamingBlocksPerSm)
    StreamBackwardReduce(const __grid_constant__ Work work) {
#pragma unroll 1
  for (int round = 0; round < work.tiling.rounds; ++round) {
    Walker<F, Op::kBackwardReduce> walker(work, round);
    PrepareGivenAffines(walker);
    TakeSums(walker, round);
    if (work.call.deviation_sum) SumDeviations(walker);
    if (!work.statistic_parts) continue;
    SumStatistics(walker, [&](int statistic, GradSums<typename F::Value> gained) {
      const int64_t index = walker.GlobalStatistic(statistic);
      const int64_t row = walker.tile.statistic_part * StatisticCount(work.call.shape);
      if (index >= 0) Write(work.statistic_parts, row + index, gained);
    });
  }
}

template <typename R>
__global__ void __launch_bounds__(kMergeThreads, 2)
    MergeSums(const __grid_constant__ MergeWork work) {
  const Merge& merge = work.merges[blockIdx.y];
  MergeParts<R>(merge, [&](int64_t index, R total) { Write(merge.totals, index, total); });
}

template <typename F>
__global__ void __launch_bounds__(kStreamingThreads, kStreamingBlocksPerSm)
    StreamBackwardApply(const __grid_constant__ Work work) {
#pragma unroll 1
  for (int round = 0; round < work.tiling.rounds; ++round) {
    if (round > 0) __syncthreads();  // the last round's coefficients have been read
    Walker<F, Op::kBackwardApply> walker(work, round);
    PrepareGivenAffines(walker);
    PrepareCorrection(walker, [&](int, int64_t statistic) {
      return Read<GradSums<typename F::Value>>(work.statistic_totals, statistic);
    });
    WriteGradients(walker, round, [&](auto visit) { walker.Walk(visit); });
  }
}

template <typename F>
__global__ void __launch_bounds__(kOnChipThreads, 1)
    OnChipBackward(const __grid_constant__ Work work) {
  using Total = GradSums<typename F::Value>;
#pragma unroll 1
  for (int round = 0; round < work.tiling.rounds; ++round) {
    if (round > 0) __syncthreads();  // the last round's coefficients have been read
    Walker<F, Op::kBackward> walker(work, round);
    PrepareGivenAffines(walker);
    TakeSums(walker, round);
    SumStatistics(walker, [&](int statistic, Total gained) {
      Shared<Total>(work.shared.statistics)[statistic] = gained;
    });
    const Total* totals = ClusterTotals<Total>(work);
    PrepareCorrection(walker,
                      [&](int cell, int64_t) { return totals[work.tiling.StatisticOf(cell)]; });
    WriteGradients(walker, round, [&](auto visit) { walker.WalkAgain(visit); });
  }
}

}  // namespace

TileKernel BackwardKernel(Op kernel, Type type, Form form) {
  return ChooseKernel(type, form, [kernel](auto flavor) -> TileKernel {
    using F = decltype(flavor);
    if (kernel == Op::kBackwardReduce) return StreamBackwardReduce<F>;
    if (kernel == Op::kBackwardApply) return StreamBackwardApply<F>;
    return OnChipBackward<F>;
  });
}

MergeKernel MergeSumsKernel(Type type) {
  if (type == Type::kF64) return MergeSums<double>;
  return MergeSums<float>;
}

}  // namespace jaxnorm::cuda

// The forward kernels. The on-chip one is the two streaming passes with nothing read twice.
#include "xla_ffi/cuda/affine.cuh"

namespace jaxnorm::cuda {
namespace {

// One lane's moments, as sums about a pivot that follows the mean. No term is ever much larger
// than the deviation, even if the first element is an outlier.
template <typename R>
struct RunningMoments {
  R pivot, sum, squares;
  R recent_squares;  // kept apart, or small terms would vanish in a large total

  JAXNORM_DEVICE void Add(R value) {
    const R deviation = value - pivot;
    sum += deviation;
    recent_squares += deviation * deviation;
  }

  JAXNORM_DEVICE R Offset(R count) const { return sum * FastDivide(R(1), Max(count, R(1))); }

  JAXNORM_DEVICE void Recenter(R count) {
    const R moved = pivot + Offset(count);
    const R move = moved - pivot;
    const R rest = sum - count * move;
    *this = {moved, rest, squares + (recent_squares - move * (sum + rest)), 0};
  }

  JAXNORM_DEVICE Moments<R> Total(R count) const {
    const R offset = Offset(count);
    return {count, pivot, offset, squares + (recent_squares - sum * offset)};
  }
};

// Cancellation is bounded by the factor by which the count has grown since the pivot last moved.
// So it moves whenever the count doubles or, as a mask hides when that is, every few steps.
JAXNORM_DEVICE bool TimeToRecenter(int steps, bool masked) {
  return steps % 4 == 0 && (masked || (steps & (steps - 1)) == 0);
}

template <typename W>
JAXNORM_DEVICE auto LaneMoments(W& walker) {
  using R = typename W::Value;
  constexpr int V = W::kLanes;
  constexpr int kCounts = W::kPlain ? 1 : V;  // only a mask makes them differ
  Array<RunningMoments<R>, V> lanes{};
  Array<R, kCounts> counts{};
  walker.Walk([&](const Step& step) {
    const auto x = walker.X(step);
    const unsigned unmasked = walker.Unmasked(step);
    if (step.index == 0 || walker.HasMask()) {
#pragma unroll
      for (int k = 0; k < V; ++k) {
        if (unmasked >> k & 1 && counts[k % kCounts] == 0) lanes[k].pivot = x[k];
      }
    }
#pragma unroll
    for (int k = 0; k < V; ++k) {
      if (!(unmasked >> k & 1)) continue;
      lanes[k].Add(x[k]);
      if (k < kCounts) counts[k] += 1;
    }
    if (TimeToRecenter(step.index + 1, walker.HasMask())) {
#pragma unroll
      for (int k = 0; k < V; ++k) lanes[k].Recenter(counts[k % kCounts]);
    }
  });

  Array<Moments<R>, V> totals;
#pragma unroll
  for (int k = 0; k < V; ++k) totals[k] = lanes[k].Total(counts[k % kCounts]);
  const Call& call = walker.work.call;
  if (call.pre_bias.data && walker.seat.steps > 0) {
    const int64_t row = Quotient(walker.tile.sample + walker.seat.sample, call.pre_bias.span);
    const int64_t first = row * call.shape.channels + walker.tile.channel;
    walker.ForEachLane([&](int k, const Lane& lane) {
      totals[k] = Shifted(totals[k], Read<R>(call.pre_bias.data, first + lane.channel));
    });
  }
  return totals;
}

// Calls put(statistic, Moments) with this block's share of each, which a barrier follows.
template <typename W, typename Put>
JAXNORM_DEVICE void TakeMoments(W& walker, Put put) {
  using R = typename W::Value;
  const Tiling& tiling = walker.work.tiling;
  const int members = tiling.Members() * tiling.LanesPerCell();
  walker.Tabulate(LaneMoments(walker), /*by_statistics=*/true, [&](const Moments<R>* table) {
    Reduce<Moments<R>, kTableLoads>(
        tiling.statistics, members, walker.work.shared.warps,
        [&](int statistic, int member) { return table[statistic * members + member]; }, put);
  });
}

template <typename R>
JAXNORM_DEVICE Statistic<R> Finish(const Call& call, const Moments<R>& moments) {
  const Shape& shape = call.shape;
  const R whole = shape.pool * shape.outer * shape.group * shape.inner;
  return StatisticOf(moments, call.mask ? moments.count : whole);
}

template <typename R>
JAXNORM_DEVICE void WriteStatistic(const Call& call, int64_t index, const Moments<R>& moments) {
  const Statistic<R> statistic = Finish(call, moments);
  Write(call.count, index, statistic.count);
  Write(call.mean, index, statistic.mean);
  Write(call.var, index, statistic.var);
  if (call.mean_error) Write(call.mean_error, index, statistic.mean_error);
}

// The tiling puts the 8 / V vectors of one byte in neighbouring threads of a warp.
template <int V>
JAXNORM_DEVICE void WriteSigns(uint8_t* signs, const Step& step, unsigned bits) {
#pragma unroll
  for (int distance = 1; distance * V < 8; distance *= 2) {
    bits |= ShuffleXor(bits, distance) << (distance * V);
  }
  if (step.inside && (step.offset & 7) == 0) Write<uint8_t>(signs, step.offset >> 3, bits);
}

template <typename F>
constexpr Steps kApplySteps = F::kLanes < 8 ? Steps::kAll : Steps::kOwn;  // for WriteSigns

template <typename W>
JAXNORM_DEVICE void ApplyStep(const W& walker, const Step& step, const LaneAffines<W>& affines) {
  const Call& call = walker.work.call;
  unsigned signs = 0;
  if (step.inside) {
    const auto z = ActivationInput(walker, step, affines, Centered(walker, step, affines));
    if (call.signs) signs = SignsOf(call.activation, z);
    walker.StoreY(step, Activate(call.activation, typename W::Value(call.slope), z));
  }
  if (call.signs) WriteSigns<W::kLanes>(call.signs, step, signs);
}

template <typename F>
__global__ void __launch_bounds__(kStreamingThreads, kStreamingBlocksPerSm)
    StreamMoments(const __grid_constant__ Work work) {
  Walker<F, Op::kMoments> walker(work);
  TakeMoments(walker, [&](int statistic, const Moments<typename F::Value>& moments) {
    const int64_t index = walker.GlobalStatistic(statistic);
    if (index < 0) return;
    if (work.statistic_parts) {
      const int64_t row = walker.tile.statistic_part * StatisticCount(work.call.shape);
      Write(work.statistic_parts, row + index, moments);
    } else {
      WriteStatistic(work.call, index, moments);
    }
  });
}

template <typename R>
__global__ void __launch_bounds__(kMergeThreads, 2)
    MergeMoments(const __grid_constant__ MergeWork work) {
  MergeParts<Moments<R>>(work.merges[0], [&](int64_t index, const Moments<R>& moments) {
    WriteStatistic(work.call, index, moments);
  });
}

template <typename F>
__global__ void __launch_bounds__(kStreamingThreads, kStreamingBlocksPerSm)
    StreamApply(const __grid_constant__ Work work) {
  Walker<F, Op::kApply> walker(work);
  PrepareGivenAffines(walker);
  const auto affines = AffinesOf(walker);
  walker.template Walk<kApplySteps<F>>([&](const Step& step) { ApplyStep(walker, step, affines); });
}

template <typename F>
__global__ void __launch_bounds__(kOnChipThreads, 1)
    OnChipForward(const __grid_constant__ Work work) {
  using Total = Moments<typename F::Value>;
  Walker<F, Op::kForward> walker(work);
  walker.ForEachCell([&](int index, const Cell& cell) { FetchParameters(walker, index, cell); });
  TakeMoments(walker, [&](int statistic, const Total& moments) {
    Shared<Total>(work.shared.statistics)[statistic] = moments;
  });
  const Total* totals = ClusterTotals<Total>(work);

  if (walker.tile.statistic_part == 0) {
#pragma unroll 1
    for (int i = threadIdx.x; i < work.tiling.statistics; i += blockDim.x) {
      const int64_t index = walker.GlobalStatistic(i);
      if (index >= 0) WriteStatistic(work.call, index, totals[i]);
    }
  }
  walker.ForEachCell([&](int index, const Cell&) {
    PrepareAffine(walker, index, Finish(work.call, totals[work.tiling.StatisticOf(index)]));
  });
  __syncthreads();
  const auto affines = AffinesOf(walker);
  walker.template WalkAgain<kApplySteps<F>>(
      [&](const Step& step) { ApplyStep(walker, step, affines); });
}

}  // namespace

TileKernel ForwardKernel(Op kernel, Type type, Form form) {
  return ChooseKernel(type, form, [kernel](auto flavor) -> TileKernel {
    using F = decltype(flavor);
    if (kernel == Op::kMoments) return StreamMoments<F>;
    if (kernel == Op::kApply) return StreamApply<F>;
    return OnChipForward<F>;
  });
}

MergeKernel MergeMomentsKernel(Type type) {
  if (type == Type::kF64) return MergeMoments<double>;
  return MergeMoments<float>;
}

}  // namespace jaxnorm::cuda

// From statistics and parameters to the activation: what the forward and the backward share.
#pragma once

#include "xla_ffi/cuda/activate.cuh"
#include "xla_ffi/cuda/reduce.cuh"
#include "xla_ffi/cuda/walker.cuh"

namespace jaxnorm::cuda {

template <typename R>
JAXNORM_DEVICE R ReadOr(const void* array, int64_t index, R absent) {
  return array ? Read<R>(array, index) : absent;
}

template <typename R>
JAXNORM_DEVICE Statistic<R> GivenStatistic(const Call& call, const Cell& cell) {
  const int64_t index = StatisticIndex(call.shape, cell);
  return {ReadOr(call.count, index, R(1)), Read<R>(call.mean, index),
          ReadOr(call.mean_error, index, R(0)), Read<R>(call.var, index)};
}

template <typename R>
JAXNORM_DEVICE R ParameterAt(const Call& call, const Parameter& parameter, const Cell& cell,
                             R absent) {
  if (!parameter.data) return absent;
  return Read<R>(parameter.data,
                 Quotient(cell.sample, parameter.span) * call.shape.channels + cell.channel);
}

template <typename W>
JAXNORM_DEVICE auto& CoefficientsOf(const W& walker, unsigned cell) {
  using Entry = Coefficients<typename W::Value>;
  return *Shared<Entry>(walker.work.shared.coefficients + CoefficientsOffset(cell, sizeof(Entry)));
}

// Leaves each cell's parameters where its map will be, so that they load while x does.
template <typename W>
JAXNORM_DEVICE void FetchParameters(const W& walker, int index, const Cell& cell) {
  using R = typename W::Value;
  const Call& call = walker.work.call;
  CoefficientsOf(walker, index).affine = {ParameterAt(call, call.pre_bias, cell, R(0)),
                                          ParameterAt(call, call.scale, cell, R(1)),
                                          ParameterAt(call, call.bias, cell, R(0)), 0};
}

// Makes a cell's affine map of what FetchParameters left.
template <typename W, typename R = typename W::Value>
JAXNORM_DEVICE void PrepareAffine(const W& walker, int index, const Statistic<R>& statistic) {
  Coefficients<R>& coefficients = CoefficientsOf(walker, index);
  const auto [pre_bias, scale, bias, unused] = coefficients.affine;
  const R inv_std = InverseStd(statistic.count, statistic.var, R(walker.work.call.epsilon));
  coefficients.inv_std = inv_std;
  coefficients.affine =
      MakeAffine(statistic.mean, statistic.mean_error, inv_std, scale, bias, pre_bias);
}

// It ends with a barrier.
template <typename W>
JAXNORM_DEVICE void PrepareGivenAffines(const W& walker) {
  walker.ForEachCell([&](int index, const Cell& cell) {
    FetchParameters(walker, index, cell);
    PrepareAffine(walker, index, GivenStatistic<typename W::Value>(walker.work.call, cell));
  });
  __syncthreads();
}

// Each lane's pick(coefficients of its cell), to keep in registers. A thread with no steps may get
// anything at all.
template <typename W, typename Pick>
JAXNORM_DEVICE auto LaneCoefficients(const W& walker, Pick pick) {
  Array<decltype(pick(CoefficientsOf(walker, 0))), W::kLanes> lanes{};
  if constexpr (W::kPlain) {  // its cells are one, or lie between two of the table's gaps
    const auto* first = &CoefficientsOf(walker, walker.CellIndex(walker.seat.first));
    const int stride = !walker.work.tiling.layout.runs;
#pragma unroll
    for (int k = 0; k < W::kLanes; ++k) lanes[k] = pick(first[k * stride]);
  } else if (walker.seat.steps > 0) {
    walker.ForEachLane([&](int k, const Lane& lane) {
      lanes[k] = pick(CoefficientsOf(walker, walker.CellIndex(lane)));
    });
  }
  return lanes;
}

template <typename W>
using LaneAffines = Array<Affine<typename W::Value>, W::kLanes>;

template <typename W>
JAXNORM_DEVICE LaneAffines<W> AffinesOf(const W& walker) {
  using R = typename W::Value;
  return LaneCoefficients(walker, [](const Coefficients<R>& cell) { return cell.affine; });
}

template <typename W>
JAXNORM_DEVICE auto Centered(const W& walker, const Step& step, const LaneAffines<W>& affines) {
  auto values = walker.X(step);
#pragma unroll
  for (int k = 0; k < W::kLanes; ++k) values[k] -= affines[k].center;
  return values;
}

template <typename W>
JAXNORM_DEVICE auto ActivationInput(const W& walker, const Step& step,
                                    const LaneAffines<W>& affines, typename W::Values centered) {
#pragma unroll
  for (int k = 0; k < W::kLanes; ++k) {
    centered[k] = centered[k] * affines[k].gain + affines[k].offset;
  }
  if (step.options.residual) {
    const auto residual = walker.Residual(step);
#pragma unroll
    for (int k = 0; k < W::kLanes; ++k) centered[k] += residual[k];
  }
  return centered;
}

}  // namespace jaxnorm::cuda

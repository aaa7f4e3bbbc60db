// What both kinds of row kernel share: a thread's place, the parameters, and its team's sums.
#pragma once

#include "xla_ffi/cuda/reduce.cuh"
#include "xla_ffi/cuda/rows/kernels.h"
#include "xla_ffi/row_formulas.h"

namespace jaxnorm::cuda {

// One of a thread's vectors.
struct RowStep {
  int index;
  int position;
  int64_t channel;
};

template <typename F>
class RowSeat {
 public:
  using T = typename F::Element;
  using R = typename F::Value;
  static constexpr int V = F::kLanes;
  using Values = Array<R, V>;

  JAXNORM_DEVICE explicit RowSeat(const RowWork& given) : work(given) {
    const RowTiling& tiling = work.tiling;
    const int team = threadIdx.x / tiling.team;
    const unsigned tiles = tiling.tiles, parts = tiling.parts;
    const unsigned cluster = blockIdx.x / tiling.cluster;
    first_vector_ = blockIdx.x % tiling.cluster * tiling.team + threadIdx.x % tiling.team;
    group_ = int64_t{cluster % tiles} * tiling.groups + team % tiling.groups;
    seat = team / tiling.groups;
    part = cluster / tiles % parts;
    span = cluster / tiles / parts;
    const bool seated = seat < tiling.samples && group_ * Width() < work.call.shape.channels;
    steps = seated ? (tiling.vectors - first_vector_ + Stride() - 1) / Stride() : 0;
    column_ = threadIdx.x % Columns();
    const int warps = tiling.team / kWarp;
    const int lane = threadIdx.x & ((1 << FloorLog2(Max(2 * warps - 1, 1))) - 1);
    own_warp_ = lane < warps ? team * warps + lane : -1;
  }

  // Vectors from one of a thread's steps to the next.
  JAXNORM_DEVICE int Stride() const { return work.tiling.team * work.tiling.cluster; }

  // Threads that have the same sample.
  JAXNORM_DEVICE int Columns() const { return work.tiling.groups * work.tiling.team; }

  JAXNORM_DEVICE bool IsCentered() const { return work.call.rows == Rows::kCentered; }

  JAXNORM_DEVICE RowStep StepAt(int index) const {
    unsigned vector = first_vector_ + index * Stride();
    if (F::kPlain) return {index, 0, group_ * Width() + vector * V};
    const int64_t within = work.tiling.run.TakeDigit(vector);
    return {index, int(vector), group_ * Width() + within * V};
  }

  template <typename Body>
  JAXNORM_DEVICE void ForEachStep(Body body) const {
#pragma unroll 1
    for (int index = 0; index < steps; ++index) body(StepAt(index));
  }

  JAXNORM_DEVICE void GoTo(int64_t round) {
    const RowTiling& tiling = work.tiling;
    const int64_t within = (round * tiling.parts + part) * tiling.samples + seat;
    sample_ = span * tiling.span + within;
    start_ = sample_ * work.call.shape.outer * work.call.shape.channels;
    has_row = within < tiling.span && steps > 0;
  }

  JAXNORM_DEVICE int64_t Offset(const RowStep& step) const {
    return start_ + step.position * work.call.shape.channels + step.channel;
  }

  // In a table of the parameters' gradients.
  JAXNORM_DEVICE int64_t PartOffset(const RowStep& step) const {
    const Shape& shape = work.call.shape;
    const int64_t row = (part * shape.outer + step.position) * work.tiling.spans;
    return (row + span) * shape.channels + step.channel;
  }

  // These two read and write the row's element of a statistic's array, if there is one.
  JAXNORM_DEVICE R Given(const void* array, R absent = 0) const {
    return array && has_row ? Read<R>(array, Row()) : absent;
  }
  JAXNORM_DEVICE void Give(void* array, R value) const {
    if (array && has_row && first_vector_ == 0) Write(array, Row(), value);
  }

  JAXNORM_DEVICE RowStatistic<R> GivenStatistic() const {
    const Call& call = work.call;
    return {Given(call.count, R(1)), Given(call.mean), Given(call.mean_error), Given(call.var)};
  }

  JAXNORM_DEVICE void GiveStatistic(const RowStatistic<R>& statistic) const {
    Give(work.call.count, statistic.count);
    Give(work.call.mean, statistic.mean);
    Give(work.call.mean_error, statistic.mean_error);
    Give(work.call.var, statistic.var);
  }

  static JAXNORM_DEVICE bool IsHeld(int region) {
    return F::kPlain || region != RowShared::kAbsent;
  }

  // It ends with a barrier.
  JAXNORM_DEVICE void HoldParameters() const {
    HoldParameter(work.call.scale, work.shared.scale);
    HoldParameter(work.call.bias, work.shared.bias);
    __syncthreads();
  }

  // The parameter must be there.
  JAXNORM_DEVICE Values Of(const Parameter& parameter, int region, const RowStep& step) const {
    if (IsHeld(region)) return Held(region, step.index, Columns(), column_);
    return Load<R>(parameter.data, RowStart(parameter) + step.channel);
  }

  JAXNORM_DEVICE Values Scaled(const RowStep& step, Values values) const {
    if (!work.call.scale.data) return values;
    const Values scale = Of(work.call.scale, work.shared.scale, step);
#pragma unroll
    for (int k = 0; k < V; ++k) values[k] *= scale[k];
    return values;
  }

  JAXNORM_DEVICE Values Affine(const RowStep& step, const Values& n) const {
    const Values z = Scaled(step, n);
    return work.call.bias.data ? Plus(z, Of(work.call.bias, work.shared.bias, step)) : z;
  }

  static JAXNORM_DEVICE Values Plus(Values values, const Values& more) {
#pragma unroll
    for (int k = 0; k < V; ++k) values[k] += more[k];
    return values;
  }

  // Small arrays in shared memory have a vector for each step and each of `threads`.
  static JAXNORM_DEVICE Values Held(int region, int step, int threads, int thread) {
    Reals vector;
#pragma unroll
    for (int i = 0; i < Reals::kChunks; ++i)
      vector.chunks[i] = Chunk(region, step, i, threads)[thread];
    return Unpack<R>(vector);
  }

  static JAXNORM_DEVICE void Hold(int region, int step, int threads, const Values& values) {
    const Reals vector = Pack<R>(values);
#pragma unroll
    for (int i = 0; i < Reals::kChunks; ++i)
      Chunk(region, step, i, threads)[threadIdx.x] = vector.chunks[i];
  }

  // Adds up the sums of a gradient that the block's threads hold, half of its samples at a time,
  // and stores this block's part. All its threads must call it.
  JAXNORM_DEVICE void StoreGradient(void* parts, int region) const {
    auto of = [&](const RowStep& step, int thread) {
      return Held(region, step.index, blockDim.x, thread);
    };
#pragma unroll 1
    for (int left = work.tiling.samples; left > 1; left = (left + 1) / 2) {
      __syncthreads();
      if (seat >= left / 2) continue;
      const int other = threadIdx.x + (left + 1) / 2 * Columns();
      ForEachStep([&](const RowStep& step) {
        Hold(region, step.index, blockDim.x, Plus(of(step, threadIdx.x), of(step, other)));
      });
    }
    if (seat != 0) return;
    ForEachStep([&](const RowStep& step) {
      Store<R>(parts, false, PartOffset(step), of(step, threadIdx.x));
    });
  }

  template <typename U>
  static JAXNORM_DEVICE Vector<U, V> LoadVector(const void* array, int64_t offset) {
    Vector<U, V> vector;
#pragma unroll
    for (int i = 0; i < vector.kChunks; ++i) {
      vector.chunks[i] =
          Read<typename Vector<U, V>::Chunk>(static_cast<const U*>(array) + offset, i);
    }
    return vector;
  }

  template <typename U>
  static JAXNORM_DEVICE Values Load(const void* array, int64_t offset) {
    return Unpack<R>(LoadVector<U>(array, offset));
  }

  template <typename Value>
  JAXNORM_DEVICE Value WarpSum(Value value) const {
    return AcrossLanes(value, work.tiling.team);
  }

  // Every thread of the cluster must call these two. All those of one team get the same bits.
  template <typename Value>
  JAXNORM_DEVICE Value TeamSum(Value value) {
    value = WarpSum(value);
    if (work.tiling.team <= kWarp && work.tiling.cluster == 1) return value;
    return OverWarps(Exchange(value), [](const Value& each) { return each; });
  }

  JAXNORM_DEVICE Moments<R> TeamMoments(const Moments<R>& of_warp) {
    const Moments<R>* table = Exchange(of_warp);
    return Pool<R>([&](auto terms) { return OverWarps(table, terms); });
  }

  // No block may exit while another reads its memory.
  JAXNORM_DEVICE void Leave() const {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
    if (work.tiling.cluster > 1) cooperative_groups::this_cluster().sync();
#endif
  }

  const RowWork& work;
  int seat;            // which of the block's samples is this thread's
  int steps;           // its vectors in a row
  int64_t part, span;  // which of each is its cluster's
  bool has_row = false;

 private:
  using Reals = Vector<R, V>;

  JAXNORM_DEVICE int64_t Width() const { return work.call.shape.group; }

  JAXNORM_DEVICE int64_t Row() const {
    return sample_ * (work.call.shape.channels / Width()) + group_;
  }

  // Each warp posts a value. Two tables take turns: whoever writes one again has seen all pass the
  // other's barrier.
  template <typename Value>
  JAXNORM_DEVICE Value* Exchange(const Value& value) {
    table_ = kRowTableBytes - table_;
    Value* table = Shared<Value>(work.shared.warps + table_);
    if (threadIdx.x % kWarp == 0) table[threadIdx.x / kWarp] = value;
    if (work.tiling.cluster == 1) {
      __syncthreads();
    } else {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
      cooperative_groups::this_cluster().sync();
#else
      __trap();  // the launcher gives no cluster to code built for these
#endif
    }
    return table;
  }

  template <typename Value, typename Terms>
  JAXNORM_DEVICE auto OverWarps(const Value* table, Terms terms) const {
    decltype(terms(*table)) total{};
    if (own_warp_ >= 0 && work.tiling.cluster == 1) total = terms(table[own_warp_]);
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
    if (own_warp_ >= 0 && work.tiling.cluster > 1) {
#pragma unroll 1
      for (int rank = 0; rank < work.tiling.cluster; ++rank) {
        const auto cluster = cooperative_groups::this_cluster();
        Value* own = const_cast<Value*>(table) + own_warp_;
        total = Combine(total, terms(*cluster.map_shared_rank(own, rank)));
      }
    }
#endif
    return AcrossLanes(total, work.tiling.team / kWarp);
  }

  JAXNORM_DEVICE int64_t RowStart(const Parameter& parameter) const {
    return Quotient(span * work.tiling.span, parameter.span) * work.call.shape.channels;
  }

  JAXNORM_DEVICE void HoldParameter(const Parameter& parameter, int region) const {
    if (region == RowShared::kAbsent || seat != 0) return;
    const int64_t start = RowStart(parameter);
    ForEachStep([&](const RowStep& step) {
      Hold(region, step.index, Columns(), Load<R>(parameter.data, start + step.channel));
    });
  }

  static JAXNORM_DEVICE auto* Chunk(int region, int step, int chunk, int threads) {
    return Shared<typename Reals::Chunk>(region) + (step * Reals::kChunks + chunk) * threads;
  }

  int first_vector_, column_, table_ = 0;
  int own_warp_;  // whose entry this lane fetches from a table; negative if none
  int64_t group_, sample_ = 0, start_ = 0;
};

}  // namespace jaxnorm::cuda

// A thread's way through its rows: its place, its operands, and the sums over its team.
#pragma once

#include "xla_ffi/cuda/reduce.cuh"
#include "xla_ffi/cuda/rows/kernels.h"

namespace jaxnorm::cuda {

// One of a thread's vectors.
struct RowStep {
  int index;
  int position;
  int64_t channel;
};

template <typename F>
class RowWalker {
 public:
  using T = typename F::Element;
  using R = typename F::Value;
  static constexpr int V = F::kLanes;
  static constexpr bool kPlain = F::kPlain;
  using Values = Array<R, V>;

  JAXNORM_DEVICE explicit RowWalker(const RowWork& given) : work(given) {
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
    const int stride = tiling.team * tiling.cluster;
    steps_ = seated ? (tiling.vectors - first_vector_ + stride - 1) / stride : 0;
  }

  // Calls body() for each round, once its operands are there. All threads of a cluster do.
  template <typename Body>
  JAXNORM_DEVICE void ForEachRound(Body body) {
    const RowTiling& tiling = work.tiling;
    const int ahead = tiling.stages - 1;
    HoldParameters();
#pragma unroll 1
    for (int64_t next = 0; next < tiling.rounds + ahead; ++next) {
      GoTo(next);
      FetchOperands();
      if (next < ahead) continue;
      if (HasAsyncCopies(JAXNORM_ARCHITECTURE)) {
        if (ahead) {
          __pipeline_wait_prior(1);
        } else {
          __pipeline_wait_prior(0);
        }
      }
      GoTo(next - ahead);
      body();
    }
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
    // No block may exit while another reads its memory.
    if (tiling.cluster > 1) cooperative_groups::this_cluster().sync();
#endif
  }

  // Calls body(step) for this thread's vectors of the row, if it has one in this round.
  template <typename Body>
  JAXNORM_DEVICE void Walk(Body body) const {
    if (has_row) ForEachStep(body);
  }

  // Adds up terms(step) over a walk. A long one goes on in double, as one running sum would drift.
  template <typename Terms>
  JAXNORM_DEVICE GradSums<R> Sum(Terms terms) const {
    constexpr int kRun = 64;  // more than a plain row, which shared memory holds, can have
    GradSums<R> recent{};
    GradSums<double> earlier{};
    Walk([&](const RowStep& step) {
      recent = Combine(recent, terms(step));
      if (kPlain || step.index % kRun != kRun - 1) return;
      earlier = Combine(earlier, {recent.sum, recent.dot});
      recent = {};
    });
    if (kPlain || steps_ < kRun) return recent;
    return {R(earlier.sum + recent.sum), R(earlier.dot + recent.dot)};
  }

  template <typename Body>
  JAXNORM_DEVICE void ForEachStep(Body body) const {
#pragma unroll 1
    for (int index = 0; index < steps_; ++index) body(StepAt(index));
  }

  JAXNORM_DEVICE int64_t Offset(const RowStep& step) const {
    return start_ + step.position * work.call.shape.channels + step.channel;
  }

  // In the statistics' arrays.
  JAXNORM_DEVICE int64_t Row() const {
    return sample_ * (work.call.shape.channels / Width()) + group_;
  }
  JAXNORM_DEVICE bool LeadsRow() const { return has_row && first_vector_ == 0; }

  static JAXNORM_DEVICE bool IsHeld(int region) { return kPlain || region != RowShared::kAbsent; }

  template <typename U = T>
  JAXNORM_DEVICE Values Operand(const void* array, int region, const RowStep& step) const {
    if (IsHeld(region)) return Fetched<U, V, R>(false, region, slot_ + step.index);
    return Load<U>(array, Offset(step));
  }

  JAXNORM_DEVICE Values Operand(const void* array, int region, Type type,
                                const RowStep& step) const {
    return WithType(type, [&](auto item) { return Operand<decltype(item)>(array, region, step); });
  }

  // The total, once Add has made it.
  JAXNORM_DEVICE Values X(const RowStep& step) const {
    return Operand(work.call.total ? work.call.total : work.call.x, work.shared.x, step);
  }

  JAXNORM_DEVICE Values Add(const RowStep& step) const {
    const Values total = WithAddend(work.call.x, work.shared.x, work.call.addend, step);
    Store<T>(work.call.total, false, Offset(step), total);
    return total;
  }

  // With its addend, which the first walk over a row adds once and for all if dy is held.
  JAXNORM_DEVICE Values Dy(const RowStep& step, bool is_first_walk) const {
    const Call& call = work.call;
    if (call.dy_addend && (is_first_walk || !IsHeld(work.shared.dy))) {
      return WithAddend(call.dy, work.shared.dy, call.dy_addend, step);
    }
    return Operand(call.dy, work.shared.dy, call.y_type, step);
  }

  JAXNORM_DEVICE void Result(void* array, Type type, const RowStep& step,
                             const Values& values) const {
    WithType(type, [&](auto item) { Store<decltype(item)>(array, false, Offset(step), values); });
  }

  JAXNORM_DEVICE bool HasMask() const { return !kPlain && work.call.mask; }

  // Bit k is lane k's.
  JAXNORM_DEVICE unsigned Unmasked(const RowStep& step) const {
    if (!HasMask()) return ~0u;
    struct alignas(V) Bytes {
      uint8_t of[V];
    };
    const Bytes bytes = Read<Bytes>(work.call.mask + Offset(step), 0);
    unsigned bits = 0;
#pragma unroll
    for (int k = 0; k < V; ++k) bits |= unsigned{bytes.of[k] != 0} << k;
    return bits;
  }

  // The parameter must be there.
  JAXNORM_DEVICE Values Of(const Parameter& parameter, int region, const RowStep& step) const {
    if (IsHeld(region)) return Held(region, step.index, Columns(), column_);
    return Load<R>(parameter.data, RowStart(parameter) + step.channel);
  }

  // Threads that have the same sample.
  JAXNORM_DEVICE int Columns() const { return work.tiling.groups * work.tiling.team; }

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

  template <typename U>
  static JAXNORM_DEVICE Values Load(const void* array, int64_t offset) {
    Vector<U, V> vector;
#pragma unroll
    for (int i = 0; i < vector.kChunks; ++i) {
      vector.chunks[i] =
          Read<typename Vector<U, V>::Chunk>(static_cast<const U*>(array) + offset, i);
    }
    return Unpack<R>(vector);
  }

  // Every thread of the cluster must call it. All those of one team get the same bits.
  template <typename Value>
  JAXNORM_DEVICE Value TeamSum(Value value) {
    const RowTiling& tiling = work.tiling;
    value = AcrossLanes(value, Min(tiling.team, kWarp));
    if (tiling.team <= kWarp && tiling.cluster == 1) return value;

    // Two tables take turns. Whoever writes one again has seen all pass the other's barrier.
    table_ = kRowThreads / kWarp - table_;
    auto* table = reinterpret_cast<Value*>(Shared<GradSums<R>>(work.shared.warps) + table_);
    if (threadIdx.x % kWarp == 0) table[threadIdx.x / kWarp] = value;
    const int warps = tiling.team / kWarp, lane = threadIdx.x % (kWarp / 2);
    Value* own = table + threadIdx.x / tiling.team * warps + lane;
    value = {};
    if (tiling.cluster == 1) {
      __syncthreads();
      if (lane < warps) value = *own;
    } else {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
      const auto cluster = cooperative_groups::this_cluster();
      cluster.sync();
#pragma unroll 1
      for (int rank = 0; lane < warps && rank < tiling.cluster; ++rank) {
        value = Combine(value, *cluster.map_shared_rank(own, rank));
      }
#else
      __trap();  // the launcher gives no cluster to code built for these
#endif
    }
    static_assert(kRowThreads / kWarp <= kWarp / 2);
    return AcrossLanes(value, kWarp / 2);
  }

  const RowWork& work;
  int seat;            // which of the block's samples is this thread's
  int64_t part, span;  // which of each is its cluster's
  bool has_row = false, is_first_round = false;

 private:
  using Reals = Vector<R, V>;

  JAXNORM_DEVICE int64_t Width() const { return work.call.shape.group; }

  JAXNORM_DEVICE RowStep StepAt(int index) const {
    unsigned vector = first_vector_ + index * work.tiling.team * work.tiling.cluster;
    if (kPlain) return {index, 0, group_ * Width() + vector * V};
    const int64_t within = work.tiling.run.TakeDigit(vector);
    return {index, int(vector), group_ * Width() + within * V};
  }

  // The sum, rounded to x's type. It takes the array's place in shared memory.
  JAXNORM_DEVICE Values WithAddend(const void* array, int region, const void* addend,
                                   const RowStep& step) const {
    Values sum = Operand(array, region, step);
    const Values more = Operand(addend, work.shared.addend, step);
#pragma unroll
    for (int k = 0; k < V; ++k) sum[k] += more[k];
    if (IsHeld(region)) Keep<T>(region, slot_ + step.index, sum);
    return Unpack<R>(Pack<T>(sum));
  }

  JAXNORM_DEVICE void GoTo(int64_t round) {
    const RowTiling& tiling = work.tiling;
    const int64_t within = (round * tiling.parts + part) * tiling.samples + seat;
    sample_ = span * tiling.span + within;
    start_ = sample_ * work.call.shape.outer * work.call.shape.channels;
    slot_ = (round & (tiling.stages - 1)) * tiling.steps;
    has_row = within < tiling.span && steps_ > 0;
    is_first_round = round == 0;
  }

  // Calls visit(an element of that type), which is x's or one that a call may have beside it.
  template <typename Visit>
  static JAXNORM_DEVICE auto WithType([[maybe_unused]] Type type, Visit visit) {
    if constexpr (!kPlain && std::is_same_v<T, float>) {
      if (type == Type::kBF16) return visit(__nv_bfloat16{});
      if (type == Type::kF16) return visit(__half{});
    } else if constexpr (!kPlain) {
      if (type == Type::kF32) return visit(float{});
    }
    return visit(T{});
  }

  template <typename U = T>
  JAXNORM_DEVICE void FetchOperand(const void* array, int region) const {
    if (!array || !IsHeld(region) || !has_row) return;
    if constexpr (sizeof(U) * V >= 4) {
      if (HasAsyncCopies(JAXNORM_ARCHITECTURE)) {
        return ForEachStep([&](const RowStep& step) {
          Fetch<U, V>(array, false, Offset(step), region, slot_ + step.index);
        });
      }
    }
#pragma unroll 1
    for (int first = 0; first < steps_; first += kBatchSteps) {
      Array<Transfer, kBatchSteps> batch;
#pragma unroll
      for (int i = 0; i < kBatchSteps; ++i) {
        const int index = Min(first + i, steps_ - 1);
        batch[i] = {Offset(StepAt(index)), slot_ + index};
      }
      FetchBatch<U, V>(array, false, batch, region);
    }
  }

  JAXNORM_DEVICE void FetchOperands() const {
    const Call& call = work.call;
    const RowShared& shared = work.shared;
    FetchOperand(call.x, shared.x);
    FetchOperand(call.addend ? call.addend : call.dy_addend, shared.addend);
    FetchOperand(call.dtotal, shared.dtotal);
    WithType(call.y_type, [&](auto item) { FetchOperand<decltype(item)>(call.dy, shared.dy); });
    if constexpr (!kPlain) {
      WithType(call.residual_type,
               [&](auto item) { FetchOperand<decltype(item)>(call.residual, shared.residual); });
    }
    if (HasAsyncCopies(JAXNORM_ARCHITECTURE)) __pipeline_commit();
  }

  JAXNORM_DEVICE int64_t RowStart(const Parameter& parameter) const {
    return span * work.tiling.span / parameter.span * work.call.shape.channels;
  }

  JAXNORM_DEVICE void HoldParameter(const Parameter& parameter, int region) const {
    if (region == RowShared::kAbsent || seat != 0) return;
    const int64_t start = RowStart(parameter);
    ForEachStep([&](const RowStep& step) {
      Hold(region, step.index, Columns(), Load<R>(parameter.data, start + step.channel));
    });
  }

  JAXNORM_DEVICE void HoldParameters() {
    column_ = threadIdx.x % Columns();
    HoldParameter(work.call.scale, work.shared.scale);
    HoldParameter(work.call.bias, work.shared.bias);
    __syncthreads();
  }

  static JAXNORM_DEVICE auto* Chunk(int region, int step, int chunk, int threads) {
    return Shared<typename Reals::Chunk>(region) + (step * Reals::kChunks + chunk) * threads;
  }

  template <typename Value>
  static JAXNORM_DEVICE Value AcrossLanes(Value value, int lanes) {
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2) {
      value = Combine(value, ShuffleXor(value, distance));
    }
    return value;
  }

  int first_vector_, steps_, column_ = 0, slot_ = 0, table_ = 0;
  int64_t group_, sample_ = 0, start_ = 0;
};

}  // namespace jaxnorm::cuda

// A thread's way through rows of any width and with any options, whose operands it keeps in shared
// memory as far as they fit.
#pragma once

#include "xla_ffi/cuda/rows/seat.cuh"

namespace jaxnorm::cuda {

template <typename F>
class RowWalker : public RowSeat<F> {
  using Seat = RowSeat<F>;

 public:
  using Seat::ForEachStep, Seat::IsHeld, Seat::Offset, Seat::Seat, Seat::V;
  using Seat::has_row, Seat::steps, Seat::work;
  using typename Seat::R;
  using typename Seat::T;
  using typename Seat::Values;

  // Calls body() for each round, once its operands are there. All threads of a cluster do.
  template <typename Body>
  JAXNORM_DEVICE void ForEachRound(Body body) {
    const RowTiling& tiling = work.tiling;
    const int ahead = tiling.stages - 1;
    this->HoldParameters();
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
    this->Leave();
  }

  // Calls body(step) for this thread's vectors of the row, if it has one in this round.
  template <typename Body>
  JAXNORM_DEVICE void Walk(Body body) const {
    if (has_row) ForEachStep(body);
  }

  // Adds up terms(step) over a walk. A long one goes on in double, as one running sum would drift.
  template <typename Terms>
  JAXNORM_DEVICE GradSums<R> Sum(Terms terms) const {
    constexpr int kRun = 64;
    GradSums<R> recent{};
    GradSums<double> earlier{};
    Walk([&](const RowStep& step) {
      recent = Combine(recent, terms(step));
      if (step.index % kRun != kRun - 1) return;
      earlier = Combine(earlier, {recent.sum, recent.dot});
      recent = {};
    });
    if (steps < kRun) return recent;
    return {R(earlier.sum + recent.sum), R(earlier.dot + recent.dot)};
  }

  template <typename U = T>
  JAXNORM_DEVICE Values Operand(const void* array, int region, const RowStep& step) const {
    if (IsHeld(region)) return Fetched<U, V, R>(false, region, slot_ + step.index);
    return Seat::template Load<U>(array, Offset(step));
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

  JAXNORM_DEVICE bool HasMask() const { return work.call.mask; }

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

  bool is_first_round = false;

 private:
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
    Seat::GoTo(round);
    slot_ = (round & (tiling.stages - 1)) * tiling.steps;
    is_first_round = round == 0;
  }

  // Calls visit(an element of that type), which is x's or one that a call may have beside it.
  template <typename Visit>
  static JAXNORM_DEVICE auto WithType(Type type, Visit visit) {
    if constexpr (std::is_same_v<T, float>) {
      if (type == Type::kBF16) return visit(__nv_bfloat16{});
      if (type == Type::kF16) return visit(__half{});
    } else {
      if (type == Type::kF32) return visit(float{});
    }
    return visit(T{});
  }

  template <typename U = T>
  JAXNORM_DEVICE void FetchOperand(const void* array, int region) const {
    if (!array || !IsHeld(region) || !has_row) return;
    const bool is_async = sizeof(U) * V >= 4 && HasAsyncCopies(JAXNORM_ARCHITECTURE);
    if constexpr (sizeof(U) * V >= 4) {
      if (is_async) {
        ForEachStep([&](const RowStep& step) {
          Fetch<U, V>(array, false, Offset(step), region, slot_ + step.index);
        });
      }
    }
#pragma unroll 1
    for (int first = 0; !is_async && first < steps; first += kBatchSteps) {
      Array<Transfer, kBatchSteps> batch;
#pragma unroll
      for (int i = 0; i < kBatchSteps; ++i) {
        const int index = Min(first + i, steps - 1);
        batch[i] = {Offset(this->StepAt(index)), slot_ + index};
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
    WithType(call.residual_type,
             [&](auto item) { FetchOperand<decltype(item)>(call.residual, shared.residual); });
    if (HasAsyncCopies(JAXNORM_ARCHITECTURE)) __pipeline_commit();
  }

  int slot_ = 0;
};

}  // namespace jaxnorm::cuda

// The row kernels for a transformer's rows. A row, and the sums of the parameters' gradients, stay
// in registers. An operand's next row is asked for as soon as the present one is unpacked, so it
// is in flight during the reductions.
#pragma once

#include "xla_ffi/cuda/rows/seat.cuh"

namespace jaxnorm::cuda {

// A thread's rows, each of at most S vectors.
template <typename F, int S>
class RegisterRows : public RowSeat<F> {
  using Seat = RowSeat<F>;

 public:
  using typename Seat::R;
  using typename Seat::T;
  using typename Seat::Values;
  using Packed = Array<Vector<T, Seat::V>, S>;
  using Row = Array<Values, S>;

  JAXNORM_DEVICE explicit RegisterRows(const RowWork& work) : Seat(work) {
    this->GoTo(0);
    const RowTiling& tiling = work.tiling;
    next_steps_ = this->has_row ? this->steps : 0;
    next_ = this->Offset(this->StepAt(0));
    this->GoTo(tiling.rounds - 1);
    own_rounds_ = tiling.rounds - !this->has_row;
  }

  // Calls body(round) for each round. All threads of a cluster do.
  template <typename Body>
  JAXNORM_DEVICE void ForEachRound(Body body) {
    const RowWork& work = this->work;
    const int64_t jump = work.tiling.parts * work.tiling.samples * work.call.shape.channels;
    this->HoldParameters();
#pragma unroll 1
    for (int round = 0; round < work.tiling.rounds; ++round) {
      here_ = next_, steps_ = next_steps_;
      next_ += jump, next_steps_ = round + 1 < own_rounds_ ? steps_ : 0;
      body(round);
    }
    this->Leave();
  }

  // Calls visit(index) for each of this thread's vectors of the present row.
  template <typename Visit>
  JAXNORM_DEVICE void Walk(Visit visit) const {
#pragma unroll
    for (int i = 0; i < S; ++i) {
      if (i < steps_) visit(i);
    }
  }

  JAXNORM_DEVICE void FetchNext(const void* array, Packed& packed) const {
    Fetch(array, next_, next_steps_, packed);
  }
  JAXNORM_DEVICE void FetchPresent(const void* array, Packed& packed) const {
    Fetch(array, here_, steps_, packed);
  }

  JAXNORM_DEVICE void Put(void* array, int index, const Values& values) const {
    Store<T>(static_cast<T*>(array) + here_, false, Within(index), values);
  }

  // Rounded, as an add before the call would round it.
  JAXNORM_DEVICE void Add(Packed& packed, const Packed& more) const {
    Walk([&](int i) { packed[i] = Pack<T>(Seat::Plus(Unpack<R>(packed[i]), Unpack<R>(more[i]))); });
  }

  static JAXNORM_DEVICE Row Unpacked(const Packed& packed) {
    Row row;
#pragma unroll
    for (int i = 0; i < S; ++i) row[i] = Unpack<R>(packed[i]);
    return row;
  }

  // Near the row's mean, or zero for RMS norm.
  JAXNORM_DEVICE R Pivot(const Row& x) {
    if (!this->IsCentered()) return 0;
    // About one of its own elements, a thread's sum stays exact in a row that is nearly constant.
    // A half type leaves it digits enough.
    const R origin = sizeof(T) > 2 && steps_ > 0 ? x[0][0] : R(0);
    R sum = 0;
    Walk([&](int i) {
#pragma unroll
      for (int k = 0; k < Seat::V; ++k) sum += sizeof(T) > 2 ? x[i][k] - origin : x[i][k];
    });
    return this->TeamSum(sum + origin * R(steps_ * Seat::V)) / R(int(this->work.call.shape.group));
  }

  // Subtracts the pivot. For RMS norm the first sum is of zeros; see MarkedSquares.
  JAXNORM_DEVICE GradSums<R> Center(Row& x, R pivot) const {
    const R weight = this->IsCentered();
    GradSums<R> sums{};
    Walk([&](int i) {
#pragma unroll
      for (int k = 0; k < Seat::V; ++k) {
        x[i][k] -= pivot;
        sums = {sums.sum + x[i][k] * weight, sums.dot + x[i][k] * x[i][k]};
      }
    });
    return sums;
  }

 private:
  JAXNORM_DEVICE void Fetch(const void* array, int64_t offset, int steps, Packed& packed) const {
    const T* start = static_cast<const T*>(array) + offset;
#pragma unroll
    for (int i = 0; i < S; ++i) {
      if (i < steps) packed[i] = Seat::template LoadVector<T>(start, Within(i));
    }
  }

  JAXNORM_DEVICE unsigned Within(int index) const { return index * this->Stride() * Seat::V; }

  int64_t here_ = 0, next_;  // offsets of the thread's first vector
  int steps_ = 0, next_steps_, own_rounds_;
};

template <typename F>
__global__ void __launch_bounds__(kRowThreads, 1)
    RegisterRowForward(const __grid_constant__ RowWork work) {
  using R = typename F::Value;
  using Rows = RegisterRows<F, RegisterSteps(false, sizeof(typename F::Element))>;
  const Call& call = work.call;
  Rows rows(work);
  typename Rows::Packed next_x{}, next_addend{};
  rows.FetchNext(call.x, next_x);
  if (call.addend) rows.FetchNext(call.addend, next_addend);
  rows.ForEachRound([&](int round) {
    if (call.addend) rows.Add(next_x, next_addend);
    auto x = Rows::Unpacked(next_x);
    rows.FetchNext(call.x, next_x);
    if (call.addend) {
      rows.FetchNext(call.addend, next_addend);
      rows.Walk([&](int i) { rows.Put(call.total, i, x[i]); });
    }
    const R pivot = rows.Pivot(x), count = int(call.shape.group);
    const auto [first, second] = rows.TeamSum(rows.Center(x, pivot));
    const RowStatistic<R> statistic = rows.IsCentered()
                                          ? AboutPivot<R>(count, pivot, {first, second})
                                          : AboutZero(count, MarkedSquares(first, second));
    if (call.mean) {
      rows.GoTo(round);
      rows.GiveStatistic(statistic);
    }
    if (!call.y) return;
    const R inv_std = 1 / SquareRoot(statistic.var + R(call.epsilon));
    const R shift = (statistic.mean - pivot) + statistic.mean_error;
    rows.Walk([&](int i) {
#pragma unroll
      for (int k = 0; k < F::kLanes; ++k) x[i][k] = (x[i][k] - shift) * inv_std;
      rows.Put(call.y, i, rows.Affine({i, 0, 0}, x[i]));
    });
  });
}

// All that the backward sums over a row once it has a pivot, so that one reduction serves.
template <typename R>
struct alignas(16) BackwardSums {
  GradSums<R> of_x, of_h;  // of h and of h times x less the pivot
};

template <typename R>
JAXNORM_DEVICE BackwardSums<R> Combine(BackwardSums<R> a, BackwardSums<R> b) {
  return {Combine(a.of_x, b.of_x), Combine(a.of_h, b.of_h)};
}

template <typename Rows>
JAXNORM_DEVICE void StoreSums(const Rows& rows, void* parts, const typename Rows::Row& sums) {
  if (!parts) return;
  const int region = rows.work.shared.dscale;
  const bool is_alone = rows.work.tiling.samples == 1;
#pragma unroll
  for (int i = 0; i < int(sizeof(sums) / sizeof(sums[0])); ++i) {
    if (i >= rows.steps) break;
    if (is_alone) Store<typename Rows::R>(parts, false, rows.PartOffset(rows.StepAt(i)), sums[i]);
    if (!is_alone) Rows::Hold(region, i, blockDim.x, sums[i]);
  }
  if (!is_alone) rows.StoreGradient(parts, region);
}

template <typename F>
__global__ void __launch_bounds__(kRegisterBackwardThreads, 1)
    RegisterRowBackward(const __grid_constant__ RowWork work) {
  using R = typename F::Value;
  using Rows = RegisterRows<F, RegisterSteps(true, sizeof(typename F::Element))>;
  const Call& call = work.call;
  Rows rows(work);
  typename Rows::Packed next_x{}, next_dy{};
  typename Rows::Packed term{};  // dy's addend between rounds, and dtotal during one
  typename Rows::Row dscale{}, dbias{};
  rows.FetchNext(call.x, next_x);
  rows.FetchNext(call.dy, next_dy);
  if (call.dy_addend) rows.FetchNext(call.dy_addend, term);
  rows.ForEachRound([&](int) {
    auto x = Rows::Unpacked(next_x);
    auto dy = next_dy;
    if (call.dy_addend) rows.Add(dy, term);
    if (call.dtotal) rows.FetchPresent(call.dtotal, term);
    rows.FetchNext(call.x, next_x);
    rows.FetchNext(call.dy, next_dy);

    BackwardSums<R> sums{rows.Center(x, rows.Pivot(x)), {}};
    rows.Walk([&](int i) {
      const auto h = rows.Scaled({i, 0, 0}, Unpack<R>(dy[i]));
#pragma unroll
      for (int k = 0; k < F::kLanes; ++k) {
        sums.of_h = {sums.of_h.sum + h[k], sums.of_h.dot + h[k] * x[i][k]};
      }
    });
    const auto [of_x, of_h] = rows.TeamSum(sums);

    // The formulas of row_formulas.h, without their divisions: a narrow row has no time for them.
    const R share = work.tiling.share, shift = rows.IsCentered() ? of_x.sum * share : R(0);
    const R var = of_x.dot * share - shift * shift;
    const bool has_infinity = !rows.IsCentered() && of_x.sum != of_x.sum;
    const R inv_std = rsqrtf((has_infinity ? var : CheckedVariance(var)) + R(call.epsilon));
    const R level = rows.IsCentered() ? of_h.sum * share : R(0);
    const RowCorrection<R> correct{level, (of_h.dot * share - level * shift) * inv_std};
    rows.Walk([&](int i) {
      const auto g = Unpack<R>(dy[i]);
      auto dx = rows.Scaled({i, 0, 0}, g);
#pragma unroll
      for (int k = 0; k < F::kLanes; ++k) {
        const R n = (x[i][k] - shift) * inv_std;
        dscale[i][k] += g[k] * n;
        dbias[i][k] += g[k];
        dx[k] = correct(dx[k], n) * inv_std;
      }
      rows.Put(call.dx, i, call.dtotal ? Rows::Plus(dx, Unpack<R>(term[i])) : dx);
    });
    if (call.dy_addend) rows.FetchNext(call.dy_addend, term);
  });
  StoreSums(rows, work.dscale, dscale);
  __syncthreads();  // the two pass through the same memory
  StoreSums(rows, work.dbias, dbias);
}

}  // namespace jaxnorm::cuda

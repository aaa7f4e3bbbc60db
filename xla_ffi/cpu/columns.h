// The passes for Layout::kColumns: a vector spans neighbouring lanes of one row.
#pragma once

#include "xla_ffi/cpu/elements.h"

namespace jaxnorm::cpu {
namespace {

struct Columns {
  // Rows summed in registers, then in A, before the sums move to Wide<A>. A run's pivot is the mean
  // of its first band, unless that proves astray.
  static constexpr int64_t kBandRows = 8;
  static constexpr int64_t kRunRows = 128;

  // Far enough ahead to hide the memory's latency, in whole steps of so many rows.
  static int64_t RowsAhead(const Block& block, int64_t step) {
    return CeilDiv(1024, step * block.lanes) * step;
  }

  // Calls body(first row, end row, lane, count) for each vector of each band of the rows.
  template <typename A, typename Body>
  static JAXNORM_INLINE void ForEachBand(int64_t begin, int64_t end, int64_t lanes, Body body) {
    for (int64_t band = begin; band < end; band += kBandRows) {
      const int64_t band_end = Smaller(band + kBandRows, end);
      ForEachVector<A>(lanes, [&](int64_t lane, auto count)
                                  JAXNORM_LAMBDA { body(band, band_end, lane, count); });
    }
  }

  template <typename A>
  static JAXNORM_INLINE void Add(A* sums, Vec<A> more) {
    Store<A>(sums, Load<A>(sums) + more);
  }

  template <typename A>
  static JAXNORM_INLINE void Clear(A* sums, int64_t lanes) {
    for (int64_t lane = 0; lane < lanes; lane += kWidth<A>) Store<A>(sums + lane, Vec<A>{});
  }

  template <typename E>
  static JAXNORM_INLINE auto Unmasked(const Block& block, int64_t row) {
    return Flags<typename E::A>{} - (E::kGeneral && block.mask && block.mask[row]);
  }

  template <typename X, bool kMasked, typename A = Arithmetic<X>>
  static int64_t Moments(const Call& call, const Block& shared, Wide<A>* mean, Wide<A>* squares) {
    const Block block = shared;
    const X* x = static_cast<const X*>(call.x) + block.start;
    const int64_t ahead = RowsAhead(block, kBandRows) * block.row_stride;
    alignas(64) A pivot[kMaxLanes], first[kMaxLanes], second[kMaxLanes];
    for (int64_t lane = 0; lane < block.lanes; ++lane) mean[lane] = squares[lane] = 0;
    int64_t total = 0;
    for (int64_t run = 0; run < block.rows; run += kRunRows) {
      const int64_t run_end = Smaller(run + kRunRows, block.rows);
      int64_t added = run_end - run;
      int64_t kept[kMasked ? kRunRows : 1];
      if constexpr (kMasked) {
        added = 0;
        for (int64_t row = run; row < run_end; ++row) {
          kept[added] = row;
          added += block.mask[row] != 0;
        }
        if (!added) continue;
      }
      auto start_of = [&](int64_t i) { return (kMasked ? kept[i] : run + i) * block.row_stride; };

      const int64_t probed = Smaller(added, kBandRows);
      ForEachVector<A>(block.lanes, [&](int64_t lane, auto count) JAXNORM_LAMBDA {
        const Vec<A> origin = Load<A>(x + start_of(0) + lane, count);
        Vec<A> sum{};
        for (int64_t i = 1; i < probed; ++i) sum += Load<A>(x + start_of(i) + lane, count) - origin;
        Store<A>(pivot + lane, origin + sum * (A(1) / probed));
      });
      auto add_band = [&](int64_t begin, int64_t end, int64_t lane, auto count) JAXNORM_LAMBDA {
        const Vec<A> center = Load<A>(pivot + lane);
        Vec<A> sum{}, sum_of_squares{};
        for (int64_t i = begin; i < end; ++i) {
          Prefetch(x, start_of(i) + lane + ahead);
          const Vec<A> deviation = Load<A>(x + start_of(i) + lane, count) - center;
          sum += deviation;
          sum_of_squares += deviation * deviation;
        }
        Add(first + lane, sum);
        Add(second + lane, sum_of_squares);
      };
      Clear(first, block.lanes);
      Clear(second, block.lanes);
      ForEachBand<A>(0, added, block.lanes, add_band);
      auto recenter = [&](int64_t lane, auto count) JAXNORM_LAMBDA {
        const Vec<A> sum = Load<A>(first + lane);
        const Flags<A> astray = PivotIsAstray(sum, Load<A>(second + lane), A(added));
        if (SumLanes<A>(astray ? Splat(A(1)) : Vec<A>{}) == 0) return;
        // The other lanes keep their pivots, so that no channel's bits depend on its neighbours.
        Add(pivot + lane, astray ? sum / A(added) : Vec<A>{});
        Store<A>(first + lane, Vec<A>{});
        Store<A>(second + lane, Vec<A>{});
        for (int64_t band = 0; band < added; band += kBandRows) {
          add_band(band, Smaller(band + kBandRows, added), lane, count);
        }
      };
      if (added > probed) ForEachVector<A>(block.lanes, recenter);
      const RunMerger<A> merger(total, added);
      for (int64_t lane = 0; lane < block.lanes; ++lane) {
        merger.Merge(pivot[lane], first[lane], second[lane], mean[lane], squares[lane]);
      }
      total += added;
    }
    return total;
  }

  template <typename E, typename A = typename E::A>
  static void Apply(const Call& call, const Block& shared, Coefficients<A> all) {
    const Block block = shared;
    const E elements(call, block);
    const int64_t ahead = RowsAhead(block, 1) * block.row_stride;
    for (int64_t row = 0; row < block.rows; ++row) {
      const int64_t start = block.start + row * block.row_stride;
      auto visit = [&](int64_t lane, auto count, bool stream) JAXNORM_LAMBDA {
        elements.PrefetchForward(start + lane + ahead);
        elements.PrefetchY(start + lane + ahead);
        elements.Apply(start + lane, count, VectorCoefficients<A>::Across(all, lane), stream);
      };
      ForEachResult<typename E::Stored>(start, block.lanes, block.stores, visit);
    }
    FinishStreaming(block.stores);
  }

  template <typename E, typename A = typename E::A>
  static void BackwardReduce(const Call& call, const Block& shared, Coefficients<A> all,
                             LaneSums<A> totals) {
    const Block block = shared;
    const E elements(call, block);
    const int64_t ahead = RowsAhead(block, kBandRows) * block.row_stride;
    alignas(64) A grad[kMaxLanes], dot[kMaxLanes], deviation[kMaxLanes];
    for (int64_t run = 0; run < block.rows; run += kRunRows) {
      Clear(grad, block.lanes);
      Clear(dot, block.lanes);
      Clear(deviation, block.lanes);
      ForEachBand<A>(run, Smaller(run + kRunRows, block.rows), block.lanes,
                     [&](int64_t begin, int64_t end, int64_t lane, auto count) JAXNORM_LAMBDA {
                       const auto with = VectorCoefficients<A>::Across(all, lane);
                       VectorSums<A> sums;
                       for (int64_t row = begin; row < end; ++row) {
                         const int64_t i = block.start + row * block.row_stride + lane;
                         elements.PrefetchBackward(i + ahead);
                         elements.Reduce(i, row * block.lanes + lane, count, with,
                                         Unmasked<E>(block, row), sums);
                       }
                       Add(grad + lane, sums.grad);
                       Add(dot + lane, sums.dot);
                       Add(deviation + lane, sums.deviation);
                     });
      for (int64_t lane = 0; lane < block.lanes; ++lane) totals.grad[lane] += grad[lane];
      for (int64_t lane = 0; lane < block.lanes; ++lane) totals.dot[lane] += dot[lane];
      if (!totals.deviation) continue;
      for (int64_t lane = 0; lane < block.lanes; ++lane) totals.deviation[lane] += deviation[lane];
    }
  }

  template <typename E, typename A = typename E::A>
  static void BackwardApply(const Call& call, const Block& shared, Coefficients<A> all) {
    const Block block = shared;
    const E elements(call, block);
    const int64_t ahead = RowsAhead(block, 1);
    for (int64_t row = 0; row < block.rows; ++row) {
      const int64_t start = block.start + row * block.row_stride;
      const Flags<A> unmasked = Unmasked<E>(block, row);
      auto visit = [&](int64_t lane, auto count, bool stream) JAXNORM_LAMBDA {
        const int64_t i = start + lane, kept = row * block.lanes + lane;
        elements.PrefetchAgain(i + ahead * block.row_stride, kept + ahead * block.lanes);
        elements.PrefetchDx(i + ahead * block.row_stride);
        elements.Backward(i, kept, count, VectorCoefficients<A>::Across(all, lane), unmasked,
                          stream);
      };
      ForEachResult<typename E::Stored>(start, block.lanes, block.stores, visit);
    }
    FinishStreaming(block.stores);
  }
};

}  // namespace
}  // namespace jaxnorm::cpu

// Shares a few long rows among threads. A task takes one range of the channels in all the rows, so
// it needs no partial sums of the parameters' gradients. The cuts depend on the shape alone.
#pragma once

#include <vector>

#include "xla_ffi/cpu/merge.h"
#include "xla_ffi/cpu/plan.h"
#include "xla_ffi/cpu/run.h"

namespace jaxnorm::cpu {

// A piece's parameters and their sums stay in cache from row to row.
inline constexpr int64_t kPieceChannels = 8 << 10;

// Whole rows of this length leave the cache between their passes anyway.
inline bool HasFewLongRows(const Shape& shape) {
  const bool one_row = shape.outer == 1 && shape.group == shape.channels;
  return one_row && shape.channels >= 8 * kPieceChannels && shape.samples < 128;
}

template <typename A>
class Pieces {
 public:
  Pieces(const Call& call, RowKernel kernel, const Workers& workers, Stores stores)
      : call_(call),
        kernel_(kernel),
        workers_(workers),
        stores_(stores),
        rows_(call.shape.samples),
        pieces_(CeilDiv(call.shape.channels, kPieceChannels)),
        parts_(kValues * pieces_ * rows_),
        totals_((kValues + 2) * rows_) {}

  void Run() {
    const Op op = call_.op;
    if (op == Op::kForward || op == Op::kBackward || op == Op::kMoments) TakeStatistics();
    if (op == Op::kBackward || op == Op::kBackwardReduce) SumGradients();
    if (op == Op::kMoments || op == Op::kBackwardReduce) return;
    ForEachPiece(call_.y ? Op::kApply : Op::kBackwardApply,
                 [](Call& call, int64_t) { call.dscale = call.dbias = nullptr; });
  }

 private:
  static constexpr int kValues = 4;  // of a statistic

  // prepare(call, piece) makes the call that of one piece.
  template <typename Prepare>
  void ForEachPiece(Op op, Prepare prepare) const {
    workers_.ForEach(pieces_, [&](int64_t piece) {
      Call call = call_;
      call.op = op;
      prepare(call, piece);
      const Range channels = Piece(piece, kPieceChannels, call.shape.channels);
      kernel_(call, {0, rows_, call.dscale, call.dbias, stores_, channels.begin, channels.size()});
    });
  }

  A* Part(int64_t piece, int value) { return &parts_[(piece * kValues + value) * rows_]; }

  // The call's own array, or else one that lasts as long as it.
  A* Total(void*& array, int value) {
    if (!array) array = &totals_[value * rows_];
    return static_cast<A*>(array);
  }

  void TakeStatistics() {
    ForEachPiece(Op::kMoments, [&](Call& call, int64_t piece) {
      call.y = call.dscale = call.dbias = nullptr;
      call.count = Part(piece, 0), call.mean = Part(piece, 1);
      call.mean_error = Part(piece, 2), call.var = Part(piece, 3);
    });
    if (call_.addend) call_.x = call_.total, call_.addend = call_.total = nullptr;
    A *count = Total(call_.count, 0), *mean = Total(call_.mean, 1);
    A *error = Total(call_.mean_error, 2), *var = Total(call_.var, 3);
    for (int64_t row = 0; row < rows_; ++row) {
      Wide<A> seen = 0, origin = 0, shift = 0, squares = 0;
      for (int64_t piece = 0; piece < pieces_; ++piece) {
        auto of = [&](int value) -> Wide<A> { return Part(piece, value)[row]; };
        if (of(0) == 0) continue;
        if (seen == 0) origin = of(1);
        const Wide<A> gap = (of(1) - origin) + of(2) - shift;
        const Growth<Wide<A>> growth = MergeGrowth(seen, of(0) / (seen + of(0)), gap);
        seen += of(0), shift += growth.mean, squares += of(0) * of(3) + growth.squares;
      }
      count[row] = seen, mean[row] = origin + shift, error[row] = (origin - mean[row]) + shift;
      var[row] = seen > 0 ? squares / seen : 0;
      // RMS norm's pieces have told an infinite element from an overflow already.
      if (call_.rows == Rows::kCentered) var[row] = CheckedVariance(var[row]);
    }
  }

  void SumGradients() {
    ForEachPiece(Op::kBackwardReduce, [&](Call& call, int64_t piece) {
      call.dx = call.dresidual = nullptr;
      call.dmean = Part(piece, 0), call.dvar = Part(piece, 1);
    });
    if (call_.op == Op::kBackward) call_.dmean = call_.dvar = nullptr;
    A* const totals[] = {Total(call_.dmean, kValues), Total(call_.dvar, kValues + 1)};
    for (int value : {0, 1}) {
      Merge(Part(0, value), pieces_, kValues * rows_, {0, rows_}, totals[value]);
    }
  }

  Call call_;
  const RowKernel kernel_;
  const Workers& workers_;
  const Stores stores_;
  const int64_t rows_, pieces_;
  std::vector<A> parts_, totals_;
};

}  // namespace jaxnorm::cpu

// Takes one slab through a call: the first pass, the per-channel arithmetic, and the second pass
// while the slab is still in cache.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "xla_ffi/cpu/plan.h"
#include "xla_ffi/formulas.h"

namespace jaxnorm::cpu {

// Serves all the slabs of one task, which share a channel range.
template <typename A>
class Slab {
  using W = Wide<A>;

 public:
  // Where a task adds up dscale, dbias and dpre_bias if samples share them; else null.
  struct Gradients {
    W *scale, *bias, *pre_bias;
  };

  Slab(const Call& call, const Plan& plan, const Passes<A>& passes, Range channels,
       Gradients shared)
      : call_(call),
        plan_(plan),
        passes_(passes),
        channels_(channels),
        shared_(shared),
        width_(channels.size()),
        pool_(call.shape.pool),
        group_(call.shape.group),
        sample_tiles_(plan.TilesPerSample()),
        tiles_(plan.TilesPerSlab()),
        lanes_(plan.Lanes(width_)),
        stride_(CeilDiv(lanes_, kAlignment) * kAlignment),
        tile_size_(plan.tile_rows * plan.tile_length * width_),
        coefficients_(pool_ * 5 * stride_ / kAlignment + 1),
        per_channel_(kChannelArrays * width_),
        center_errors_(pool_ * width_),
        counts_(tiles_),
        partials_(new W[(tiles_ * 3 + 2) * width_]),
        kept_(plan.keeps_gradients ? new KeptLine[CeilDiv(tiles_ * tile_size_, kAlignment)]
                                   : nullptr) {
    std::fill_n(Channels(kOnes), width_, A(1));
  }

  static bool HasFirstPass(Op op) { return op != Op::kApply && op != Op::kBackwardApply; }
  static bool HasSecondPass(Op op) { return op != Op::kMoments && op != Op::kBackwardReduce; }

  int64_t width() const { return width_; }

  // The steps, in order. Threads may share the tiles of a pass, and the channels of their merge.
  // `row` is that of the statistics.
  void Begin(int64_t row) {
    row_ = row;
    if (!TakesMoments()) PrepareAffine();
  }

  void FirstPass(int64_t tile) {
    if (HasFirstPass(call_.op)) TakesMoments() ? TileMoments(tile) : TileSums(tile);
  }

  // `channels` count from the slab's first.
  void MergeTiles(Range channels) {
    if (HasFirstPass(call_.op)) TakesMoments() ? MergeMoments(channels) : MergeSums(channels);
  }

  void BetweenPasses() {
    const Op op = call_.op;
    if (TakesMoments()) WriteMoments();
    if (op == Op::kForward) PrepareAffine();
    if (op == Op::kBackward || op == Op::kBackwardReduce) CenterSums();
    if (op == Op::kBackwardReduce) WriteSums();
    if (call_.dx) PrepareCorrection();
    if (op == Op::kBackward) WriteGradients();
  }

  void SecondPass(int64_t tile) {
    if (!HasSecondPass(call_.op)) return;
    const auto pass = call_.y ? passes_.apply : passes_.backward_apply;
    const Coefficients<A> all = CoefficientsOf(tile / sample_tiles_);
    ForEachBlock(tile,
                 [&](const Block& block, int64_t lane) { pass(call_, block, all.From(lane)); });
  }

 private:
  struct alignas(64) Line {
    A values[kAlignment];
  };
  struct alignas(64) KeptLine {
    float values[kAlignment];
  };
  enum ChannelArray {
    kOnes,
    kZeros,
    kUnused,
    kMean,
    kMeanError,
    kInvStd,
    kSlope,
    kShift,
    kChannelArrays
  };

  bool TakesMoments() const { return call_.op == Op::kForward || call_.op == Op::kMoments; }

  A* Channels(ChannelArray array) { return &per_channel_[array * width_]; }
  // Tile t's partial sums; a sample's first tile ends up with its totals.
  W* Partial(int64_t tile, int which) { return &partials_[(tile * 3 + which) * width_]; }

  Coefficients<A> CoefficientsOf(int64_t member) {
    A* first = reinterpret_cast<A*>(coefficients_.data()) + member * 5 * stride_;
    return {first, first + stride_, first + 2 * stride_, first + 3 * stride_, first + 4 * stride_};
  }

  // The slab's part of an array shaped like the statistics.
  A* Statistic(void* array, ChannelArray absent = kUnused) {
    if (!array) return Channels(absent);
    return static_cast<A*>(array) + (row_ * call_.shape.channels + channels_.begin) / group_;
  }

  // Calls body(group, its first channel, its size). Groups of one are taken a vector at a time.
  template <typename Body>
  void ForEachGroup(Body body) const {
    const int64_t width = width_, size = group_;
    if (size > 1) {
      for (int64_t first = 0, g = 0; first < width; first += size, ++g) body(g, first, size);
      return;
    }
#pragma omp simd
    for (int64_t c = 0; c < width; ++c) body(c, c, std::integral_constant<int64_t, 1>{});
  }

  template <typename Body>
  void ForEachChannel(Body body) const {
    const int64_t width = width_;
#pragma omp simd
    for (int64_t c = 0; c < width; ++c) body(c);
  }

  int64_t RowStart(int64_t member, int64_t span) const {
    return (row_ * pool_ + member) / span * call_.shape.channels + channels_.begin;
  }

  const A* Row(const Parameter& parameter, int64_t member, ChannelArray absent) {
    if (!parameter.data) return Channels(absent);
    return static_cast<const A*>(parameter.data) + RowStart(member, parameter.span);
  }

  template <typename Body>
  void ForEachBlock(int64_t tile, Body body) const {
    float* kept = kept_ ? reinterpret_cast<float*>(kept_.get()) + tile * tile_size_ : nullptr;
    const int64_t sample = row_ * pool_ + tile / sample_tiles_;
    plan_.ForEachBlock(sample, channels_, tile % sample_tiles_, [&](Block block, int64_t lane) {
      block.kept = kept;
      if (kept) kept += block.rows * block.lanes * block.length;
      body(block, lane);
    });
  }

  // Calls body(lane, channel) where a channel has several lanes.
  template <typename Body>
  void ForEachLane(int64_t lanes, Body body) const {
    const int64_t repeats = plan_.LanesPerChannel();
    for (int64_t lane = 0; lane < lanes;) {
      for (int64_t channel = 0; channel < width_; ++channel) {
        for (int64_t i = 0; i < repeats; ++i) body(lane++, channel);
      }
    }
  }

  // Spreads values for each channel, in place, over the channel's lanes.
  void Spread(A* values) const {
    if (lanes_ == width_) return;
    A channels[kMaxLanes];
    std::copy_n(values, width_, channels);
    ForEachLane(lanes_, [&](int64_t lane, int64_t channel) { values[lane] = channels[channel]; });
  }

  // A set's sum of squared deviations from `center`, given that from its own mean.
  static W SquaresAbout(W center, W count, W mean, W squares) {
    return squares + count * (mean - center) * (mean - center);
  }

  void TileMoments(int64_t tile) {
    W *mean = Partial(tile, 0), *squares = Partial(tile, 1);
    int64_t& count = counts_[tile];
    if (lanes_ == width_) {
      return ForEachBlock(tile, [&](const Block& block, int64_t lane) {
        count = passes_.moments(call_, block, mean + lane, squares + lane);
      });
    }
    // At most two blocks: the folded rows, and those left over.
    W lane_mean[2][kMaxLanes], lane_squares[2][kMaxLanes];
    int64_t lanes[2], rows[2], blocks = 0;
    count = 0;
    ForEachBlock(tile, [&](const Block& block, int64_t) {
      lanes[blocks] = block.lanes;
      rows[blocks] = passes_.moments(call_, block, lane_mean[blocks], lane_squares[blocks]);
      count += rows[blocks++] * (block.lanes / width_);
    });
    std::fill_n(mean, width_, W(0));
    std::fill_n(squares, width_, W(0));
    for (int64_t i = 0; i < blocks; ++i) {
      ForEachLane(lanes[i], [&](int64_t l, int64_t c) { mean[c] += rows[i] * lane_mean[i][l]; });
    }
    for (int64_t c = 0; c < width_; ++c) mean[c] /= count;
    for (int64_t i = 0; i < blocks; ++i) {
      ForEachLane(lanes[i], [&](int64_t l, int64_t c) {
        squares[c] += SquaresAbout(mean[c], rows[i], lane_mean[i][l], lane_squares[i][l]);
      });
    }
  }

  // Gathers each channel's moments in the first tile's place.
  void MergeMoments(Range channels) {
    W *mean = Partial(0, 0), *squares = Partial(0, 1);
    for (int64_t tile = 1, merged = counts_[0]; tile < tiles_; merged += counts_[tile++]) {
      if (!counts_[tile]) continue;
      const W share = W(counts_[tile]) / (merged + counts_[tile]);
      const W *more_mean = Partial(tile, 0), *more_squares = Partial(tile, 1);
      for (int64_t c = channels.begin; c < channels.end; ++c) {
        const Growth<W> growth = MergeGrowth(W(merged), share, more_mean[c] - mean[c]);
        mean[c] += growth.mean;
        squares[c] += more_squares[c] + growth.squares;
      }
    }
  }

  void WriteMoments() {
    int64_t count = 0;
    for (int64_t added : counts_) count += added;
    W *mean = Partial(0, 0), *squares = Partial(0, 1);
    if (call_.pre_bias.data && count) {
      const A* pre_bias = Row(call_.pre_bias, 0, kZeros);
      for (int64_t c = 0; c < width_; ++c) mean[c] += pre_bias[c];
    }
    A *counts = Statistic(call_.count), *means = Statistic(call_.mean);
    A *vars = Statistic(call_.var), *mean_errors = Statistic(call_.mean_error);
    const W per_channel = W(1) / group_, per_value = count ? per_channel / count : 0;
    const W each = count;
    const A total = A(count * group_);
    ForEachGroup([=](int64_t g, int64_t first, auto size) {
      W sum = 0, spread = 0;
      for (int64_t i = 1; i < size; ++i) sum += mean[first + i] - mean[first];
      const W center = mean[first] + sum * per_channel;
      for (int64_t i = 0; i < size; ++i) {
        spread += SquaresAbout(center, each, mean[first + i], squares[first + i]);
      }
      const A rounded = A(center), var = A(spread * per_value);
      counts[g] = total;
      means[g] = rounded;
      mean_errors[g] = A(center - rounded);
      vars[g] = CheckedVariance(var);
    });
  }

  void PrepareAffine() {
    const A *counts = Statistic(call_.count, kOnes), *means = Statistic(call_.mean);
    const A *vars = Statistic(call_.var), *mean_errors = Statistic(call_.mean_error, kZeros);
    A *mean = Channels(kMean), *mean_error = Channels(kMeanError), *inv_std = Channels(kInvStd);
    ForEachGroup([=, epsilon = A(call_.epsilon)](int64_t g, int64_t first, auto size) {
      const A inverse = InverseStd(counts[g], vars[g], epsilon), own = means[g],
              error = mean_errors[g];
      for (int64_t i = 0; i < size; ++i) {
        mean[first + i] = own, mean_error[first + i] = error, inv_std[first + i] = inverse;
      }
    });
    for (int64_t member = 0; member < pool_; ++member) {
      const A *scale = Row(call_.scale, member, kOnes), *bias = Row(call_.bias, member, kZeros);
      const A* pre_bias = Row(call_.pre_bias, member, kZeros);
      const Coefficients<A> to = CoefficientsOf(member);
      A* center_error = &center_errors_[member * width_];
      ForEachChannel([=](int64_t c) {
        const Affine<A> affine =
            MakeAffine(mean[c], mean_error[c], inv_std[c], scale[c], bias[c], pre_bias[c]);
        to.center[c] = affine.center;
        to.gain[c] = affine.gain;
        to.offset[c] = affine.offset;
        center_error[c] = affine.center_error;
      });
      for (A* values : {to.center, to.gain, to.offset}) Spread(values);
    }
  }

  int KindsOfSums() const { return call_.pre_bias.data ? 3 : 2; }

  void TileSums(int64_t tile) {
    W folded[3 * kMaxLanes];
    W* sums = lanes_ == width_ ? Partial(tile, 0) : folded;
    const int kinds = KindsOfSums();
    std::fill_n(Partial(tile, 0), kinds * width_, W(0));
    if (sums == folded) std::fill_n(folded, kinds * lanes_, W(0));
    const Coefficients<A> all = CoefficientsOf(tile / sample_tiles_);
    ForEachBlock(tile, [&](const Block& block, int64_t lane) {
      W* first = sums + lane;
      passes_.backward_reduce(call_, block, all.From(lane),
                              {first, first + lanes_, kinds == 3 ? first + 2 * lanes_ : nullptr});
    });
    for (int which = 0; sums == folded && which < kinds; ++which) {
      W* to = Partial(tile, which);
      ForEachLane(lanes_, [&](int64_t l, int64_t c) { to[c] += folded[which * lanes_ + l]; });
    }
  }

  void MergeSums(Range channels) {
    for (int64_t member = 0; member < pool_; ++member) {
      for (int64_t tile = 1; tile < sample_tiles_; ++tile) {
        for (int which = 0; which < KindsOfSums(); ++which) {
          W* totals = Total(member, which);
          const W* more = Partial(member * sample_tiles_ + tile, which);
          for (int64_t c = channels.begin; c < channels.end; ++c) totals[c] += more[c];
        }
      }
    }
  }

  void CenterSums() {
    if (call_.pre_bias.data) {
      const int64_t positions = call_.shape.outer * call_.shape.inner;
      const uint8_t* mask = call_.mask ? call_.mask + row_ * positions : nullptr;
      unmasked_ = positions - (mask ? std::count(mask, mask + positions, 0) : 0);
    }
    for (int64_t member = 0; member < pool_; ++member) {
      W *totals = Total(member, 0), *dot = Total(member, 1), *deviation = Total(member, 2);
      if (KindsOfSums() == 2) std::fill_n(deviation, width_, W(0));
      ForEachChannel(
          [=, error = &center_errors_[member * width_], unmasked = unmasked_](int64_t c) {
            const Sums<W> sums =
                WithoutCenterError<W>({totals[c], dot[c], deviation[c]}, error[c], unmasked);
            dot[c] = sums.grad_dot, deviation[c] = sums.deviation_sum;
          });
    }
  }

  // A sample's, in the order of Sums.
  W* Total(int64_t member, int which) { return Partial(member * sample_tiles_, which); }

  void WriteSums() {
    for (int64_t member = 0; member < pool_; ++member) {
      int which = 0;
      for (void* array : {call_.grad_sum, call_.grad_dot, call_.deviation_sum}) {
        const W* totals = Total(member, which++);
        if (array) std::copy_n(totals, width_, static_cast<A*>(array) + RowStart(member, 1));
      }
    }
  }

  void PrepareCorrection() {
    if (HasFrozenStatistics(call_)) return;
    const A* inv_std = Channels(kInvStd);
    W *gained_sum = Partial(tiles_, 0), *gained_dot = Partial(tiles_, 1);
    std::fill_n(gained_sum, 2 * width_, W(0));
    for (int64_t member = 0; call_.op == Op::kBackward && member < pool_; ++member) {
      const W *sum = Total(member, 0), *dot = Total(member, 1);
      ForEachChannel([=, scale = Row(call_.scale, member, kOnes)](int64_t c) {
        const A gain = inv_std[c] * scale[c];
        gained_sum[c] += gain * sum[c], gained_dot[c] += gain * dot[c];
      });
    }
    const A *dmeans = Statistic(call_.dmean, kZeros), *dvars = Statistic(call_.dvar, kZeros);
    A *slope = Channels(kSlope), *shift = Channels(kShift);
    ForEachGroup([=, counts = Statistic(call_.count)](int64_t g, int64_t first, auto size) {
      W sum = 0, dot = 0;
      for (int64_t i = 0; i < size; ++i) sum += gained_sum[first + i], dot += gained_dot[first + i];
      const Correction<W> correction =
          MakeCorrection<W>({counts[g], inv_std[first], dmeans[g], dvars[g], sum, dot});
      for (int64_t i = 0; i < size; ++i) {
        slope[first + i] = A(correction.slope), shift[first + i] = A(correction.shift);
      }
    });
    for (int64_t member = 0; member < pool_; ++member) {
      const Coefficients<A> to = CoefficientsOf(member);
      ForEachChannel([=, center_error = &center_errors_[member * width_]](int64_t c) {
        to.slope[c] = slope[c];
        to.shift[c] = CenteredShift<A>({slope[c], shift[c]}, center_error[c]);
      });
      for (A* values : {to.slope, to.shift}) Spread(values);
    }
  }

  void WriteGradients() {
    const A *inv_std = Channels(kInvStd), *slope = Channels(kSlope), *shift = Channels(kShift);
    for (int64_t member = 0; member < pool_; ++member) {
      auto write = [&](void* array, W* total, auto gradient) {
        if (array && total) {
          ForEachChannel([=](int64_t c) { total[c] += gradient(c); });
        } else if (array) {
          A* row = static_cast<A*>(array) + RowStart(member, 1);
          ForEachChannel([=](int64_t c) { row[c] = A(gradient(c)); });
        }
      };
      const W *sum = Total(member, 0), *dot = Total(member, 1), *deviation = Total(member, 2);
      const A* scale = Row(call_.scale, member, kOnes);
      write(call_.dscale, shared_.scale, [=](int64_t c) { return dot[c] * inv_std[c]; });
      write(call_.dbias, shared_.bias, [=](int64_t c) { return sum[c]; });
      write(call_.dpre_bias, shared_.pre_bias, [=, unmasked = unmasked_](int64_t c) {
        return PreBiasGradient<W>({sum[c], dot[c], deviation[c]}, inv_std[c] * scale[c],
                                  {slope[c], shift[c]}, unmasked);
      });
    }
  }

  const Call& call_;
  const Plan& plan_;
  const Passes<A>& passes_;
  const Range channels_;
  const Gradients shared_;
  const int64_t width_, pool_, group_, sample_tiles_, tiles_, lanes_, stride_, tile_size_;
  int64_t row_ = 0;  // of the statistics
  W unmasked_ = 0;   // positions in the sample; counted only for pre_bias

  std::vector<Line> coefficients_;
  std::vector<A> per_channel_, center_errors_;
  std::vector<int64_t> counts_;    // of one channel in each tile
  std::unique_ptr<W[]> partials_;  // and behind the last tile's, room for the gained sums
  std::unique_ptr<KeptLine[]> kept_;
};

}  // namespace jaxnorm::cpu

// Cuts a call on rows into tasks. Those that sum the parameters' gradients depend on its shape
// alone, so that the order of the sums is fixed.
#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>

#include "xla_ffi/cpu/merge.h"
#include "xla_ffi/cpu/plan.h"
#include "xla_ffi/cpu/rows/pieces.h"
#include "xla_ffi/cpu/run.h"

namespace jaxnorm::cpu {
namespace {

// A task copies the parameters and has sums of its own, which this many samples outweigh.
constexpr int64_t kAmpleSamples = 32;
// Enough for any number of cores, unless a task's sums would then have too many terms.
constexpr int64_t kMaxTasks = 256, kMaxSamples = 16 << 10;
// The sums of a wider row do not stay in cache, so the fewer tasks have their own, the better.
constexpr int64_t kWideRow = 64 << 10;
// Of a row, where threads share its gradients' sums.
constexpr int64_t kLeastChannels = 256, kMostChannels = 2048;
// Beyond this, it pays to read the operands again for the sums, so that every thread has work.
constexpr double kMostImbalance = 1.5;

int64_t SamplesPerTask(const Shape& shape) {
  const bool wide = shape.group >= kWideRow;
  const int64_t ample =
      wide ? kAmpleSamples : std::min<int64_t>(kAmpleSamples, std::sqrt(shape.samples));
  const int64_t least = std::max(ample, TileGrain(shape) / (shape.outer * shape.channels));
  int64_t tasks = 1;  // a power of two, as the number of threads mostly is
  while (tasks < kMaxTasks && 2 * tasks * least <= shape.samples) tasks *= 2;
  return std::min(CeilDiv(shape.samples, tasks), std::max(least, kMaxSamples));
}

// A task takes whole spans, or one of several parts of a span.
struct Cuts {
  Cuts(const Call& call, int64_t wanted)
      : span(RowSpan(call)),
        spans(call.shape.samples / span),
        step(std::max<int64_t>(wanted / span, 1)),
        parts(CeilDiv(span, wanted)) {}

  int64_t Tasks() const { return CeilDiv(spans, step) * parts; }

  Range SamplesOf(int64_t task) const {
    const Range own = Piece(task / parts, step, spans);
    const int64_t first = own.begin * span, size = own.size() * span, part = task % parts;
    return {first + size * part / parts, first + size * (part + 1) / parts};
  }

  int64_t span, spans, step, parts;
};

template <typename A>
class Runner {
 public:
  Runner(const Call& call, RowKernel kernel, const Workers& workers)
      : call_(call),
        kernel_(kernel),
        workers_(workers.If(SizeOf(call.shape) >= kMinThreaded)),
        channels_(call.shape.channels),
        stores_(StoresFor(call, call.shape.group, call.shape.group % kAlignment == 0)),
        cuts_(call, SamplesPerTask(call.shape)) {}

  void Run() const {
    if (HasFewLongRows(call_.shape)) return Pieces<A>(call_, kernel_, workers_, stores_).Run();
    if (!call_.dscale && !call_.dbias) return WithoutSums(call_);
    const Shape& shape = call_.shape;
    const bool one_row = shape.outer == 1 && shape.group == channels_;
    const bool uneven = Imbalance(cuts_.Tasks(), workers_.threads()) > kMostImbalance;
    if (!uneven || !one_row || channels_ < 2 * kLeastChannels) return WithSums(call_, 1);

    // The rows first, and then the sums by ranges of channels: each has the same terms, in the
    // same order.
    Call rows = call_;
    const std::unique_ptr<A[]> statistics(new A[4 * shape.samples]);
    A* next = statistics.get();
    for (void** array : {&rows.count, &rows.mean, &rows.mean_error, &rows.var}) {
      if (call_.op == Op::kBackward) *array = std::exchange(next, next + shape.samples);
    }
    Call sums = rows;
    sums.op = Op::kBackwardReduce;
    sums.dx = sums.dresidual = sums.dmean = sums.dvar = nullptr;
    WithoutSums(rows);
    const int64_t wanted = CeilDiv(workers_.threads(), cuts_.Tasks());
    int64_t ranges = 1;
    while (channels_ / ranges >= 2 * kLeastChannels &&
           (ranges < wanted || channels_ / ranges > kMostChannels)) {
      ranges *= 2;
    }
    WithSums(sums, ranges);
  }

 private:
  void WithoutSums(const Call& call) const {
    const int64_t threads = workers_.threads();
    const bool even = Imbalance(cuts_.Tasks(), threads) <= kEvenEnough;
    const Cuts cuts = even ? cuts_ : Cuts(call, CeilDiv(call.shape.samples, threads));
    workers_.ForEach(cuts.Tasks(), [&](int64_t task) {
      const Range samples = cuts.SamplesOf(task);
      kernel_(call, {samples.begin, samples.end, nullptr, nullptr, stores_, 0, channels_});
    });
  }

  void WithSums(const Call& call, int64_t ranges) const {
    const int64_t parts = cuts_.parts, size = parts > 1 ? cuts_.Tasks() * channels_ : 0;
    A* const totals[] = {static_cast<A*>(call.dscale), static_cast<A*>(call.dbias)};
    auto room = [&](A* total) { return total && size ? new A[size] : nullptr; };
    const std::unique_ptr<A[]> partial[] = {std::unique_ptr<A[]>(room(totals[0])),
                                            std::unique_ptr<A[]>(room(totals[1]))};
    auto cut = [&](int64_t range) {
      return range == ranges ? channels_ : channels_ * range / ranges / kAlignment * kAlignment;
    };
    workers_.ForEach(cuts_.Tasks() * ranges, [&](int64_t i) {
      const int64_t task = i / ranges, first = cut(i % ranges);
      const Range samples = cuts_.SamplesOf(task);
      auto sums = [&](int which) {
        A* table = size ? partial[which].get() : totals[which];
        return table ? table + task * cuts_.step * channels_ : nullptr;
      };
      kernel_(call, {samples.begin, samples.end, sums(0), sums(1), stores_, first,
                     cut(i % ranges + 1) - first});
    });
    if (!size) return;

    const int64_t threads = workers_.threads(), step = MergeStep(channels_, parts, threads);
    const int64_t pieces = CeilDiv(channels_, step);
    workers_.If(SharesMerge(size, threads)).ForEach(cuts_.spans * pieces, [&](int64_t i) {
      const int64_t row = i / pieces * channels_;
      for (int which : {0, 1}) {
        if (!totals[which]) continue;
        Merge(partial[which].get() + row * parts, parts, channels_,
              Piece(i % pieces, step, channels_), totals[which] + row);
      }
    });
  }

  const Call& call_;
  const RowKernel kernel_;
  const Workers& workers_;
  const int64_t channels_;
  const Stores stores_;
  const Cuts cuts_;
};

}  // namespace

void RunRows(const Call& call, RowKernel kernel, const Workers& workers) {
  if (call.type == Type::kF64) return Runner<double>(call, kernel, workers).Run();
  Runner<float>(call, kernel, workers).Run();
}

}  // namespace jaxnorm::cpu

// Built once for each instruction set; JAXNORM_ROW_KERNEL names the kernel that it then defines.
#include "xla_ffi/cpu/rows/task.h"

#include <new>

#include "xla_ffi/cpu/rows/passes.h"

namespace jaxnorm::cpu {
namespace {

// Lines whose gradients are summed before they join the task's, which keeps the rounding small.
constexpr int64_t kLinesPerSum = 128;
// Up to this width, copies of a half-precision row in float32 stay in the L1 cache.
constexpr int64_t kMostConverted = 1536;

// Holds a task's scratch, and moves parameters into it and their gradients out.
template <typename A>
class Holder {
 public:
  Holder(const Call& call, const RowTask& task, bool copies) : layout(call.shape, task) {
    const int64_t line = layout.LineLength(), batch = layout.BatchLength();
    const bool has_bias = call.bias.data && (call.y || call.activation != Activation::kNone);
    A** const arrays[] = {&scratch.scale, &scratch.bias,   &scratch.dscale,
                          &scratch.dbias, &scratch.values, &scratch.pulled};
    const int64_t lengths[] = {line,
                               has_bias ? line : 0,
                               task.dscale ? line : 0,
                               task.dbias ? line : 0,
                               copies || call.addend ? batch : 0,
                               call.dy && copies ? batch : 0};
    int64_t total = kWidth<A>;  // a vector may be loaded from any place
    for (int64_t length : lengths) total += length;
    A* next = memory_ = static_cast<A*>(operator new(total * sizeof(A), kCacheLine));
    for (int i = 0; i < 6; next += lengths[i++]) *arrays[i] = lengths[i] ? next : nullptr;
    memset(memory_, 0, (total - lengths[4] - lengths[5]) * sizeof(A));
  }
  Holder(const Holder&) = delete;
  ~Holder() { operator delete(memory_, kCacheLine); }

  // Without a parameter, the line gets ones.
  void Hold(A* line, const Parameter& parameter, int64_t sample) const {
    if (!line) return;
    if (!parameter.data) {
      for (int64_t i = 0; i < layout.LineLength(); i += kWidth<A>) Store<A>(line + i, Splat(A(1)));
      return;
    }
    const A* row = static_cast<const A*>(parameter.data) + layout.RowStart(sample / parameter.span);
    layout.ForEachRunOfColumns([&](int64_t column, int64_t channel, int64_t length) {
      memcpy(line + column, row + channel, length * sizeof(A));
    });
  }

  // Adds a line to a row of sums, and clears it.
  void Drain(A* line, void* sums, int64_t index, bool is_first) const {
    if (!line) return;
    A* row = static_cast<A*>(sums) + layout.RowStart(index);
    if (is_first) memset(row, 0, layout.channels * sizeof(A));
    layout.ForEachRunOfColumns([&](int64_t column, int64_t channel, int64_t length) {
      for (int64_t i = 0; i < length; ++i) row[channel + i] += line[column + i];
    });
    memset(line, 0, layout.LineLength() * sizeof(A));
  }

  const RowLayout<A> layout;
  RowScratch<A> scratch;

 private:
  static constexpr std::align_val_t kCacheLine{64};
  A* memory_;
};

template <typename X, RowForm kForm>
void Sweep(const Call& call, const RowTask& task) {
  using Passes = RowPasses<X, kForm>;
  const Holder<Arithmetic<X>> holder(
      call, task,
      kForm != RowForm::kPlain || (sizeof(X) == 2 && call.shape.group <= kMostConverted));
  const auto& scratch = holder.scratch;
  const Passes passes(call, scratch);
  const int64_t span = RowSpan(call), step = kLinesPerSum * holder.layout.fold;
  for (int64_t begin = task.begin, index = 0; begin < task.end; begin += span, ++index) {
    const int64_t end = Smaller(begin + span, task.end);
    holder.Hold(scratch.scale, call.scale, begin);
    holder.Hold(scratch.bias, call.bias, begin);
    for (int64_t first = begin; first < end; first += step) {
      typename Passes::Batch batch(holder.layout, first, Smaller(first + step, end), task.stores);
      while (batch.Next()) passes.Run(batch);
      holder.Drain(scratch.dscale, task.dscale, index, first == begin);
      holder.Drain(scratch.dbias, task.dbias, index, first == begin);
    }
  }
  FinishStreaming(task.stores);
}

template <typename X>
void ByOptions(const Call& call, const RowTask& task) {
  if constexpr (kSpecializes<X>) {
    if (RowLayout<float>(call.shape, task).IsShort()) return Sweep<X, RowForm::kShort>(call, task);
    if (HasPlainRows(call)) return Sweep<X, RowForm::kPlain>(call, task);
  }
  Sweep<X, RowForm::kGeneral>(call, task);
}

void ByType(const Call& call, const RowTask& task) {
  if (call.type == Type::kBF16) return ByOptions<BFloat16>(call, task);
  if (call.type == Type::kF16) return ByOptions<Float16>(call, task);
  if (call.type == Type::kF32) return ByOptions<float>(call, task);
  ByOptions<double>(call, task);
}

}  // namespace

const RowKernel JAXNORM_ROW_KERNEL = ByType;

}  // namespace jaxnorm::cpu

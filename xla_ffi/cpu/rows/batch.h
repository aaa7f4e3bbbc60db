// Gathers rows into batches, whose statistics fill one vector with a row in each lane.
//
//   strip  one row, or as many narrow ones as fit in a vector
//   line   the strips after which the parameters repeat: a sample, or several narrow ones
//   batch  consecutive strips, which stay in the L1 cache from one pass to the next
#pragma once

#include "xla_ffi/call.h"
#include "xla_ffi/cpu/rows/task.h"
#include "xla_ffi/cpu/simd.h"
#include "xla_ffi/row_formulas.h"

namespace jaxnorm::cpu {
namespace {

// Each has a copy of the passes.
enum class RowForm {
  kPlain,  // see HasPlainRows
  kGeneral,
  kShort,  // general too. Loops over so few vectors would cost more than them, so they are listed.
};

template <typename A>
struct RowLayout {
  static constexpr int kLanes = kWidth<A>;
  static constexpr int64_t kBatchBytes = 8 << 10;
  static constexpr int kShortVectors = 2, kShortPositions = 4;

  RowLayout(const Shape& shape, const RowTask& task)
      : width(Smaller(shape.group, task.channels)),
        groups(shape.channels / shape.group),
        outer(shape.outer),
        channels(task.channels),
        first_channel(task.first_channel),
        stride(shape.channels) {
    while (slot / 2 >= width) slot /= 2;
    pack = kLanes / slot;
    // Whole samples with one position are adjacent, so a strip can span them.
    const bool adjacent = outer == 1 && channels == stride;
    while (adjacent && fold < pack && fold * groups % pack != 0) fold *= 2;
    strips = (fold * groups + pack - 1) / pack;
    padded = (pack * width + kLanes - 1) / kLanes * kLanes;
    const int64_t fitting = kBatchBytes / (outer * padded * sizeof(A));
    batch_strips = fitting ? Smaller(fitting, slot) : 1;
    for (int lane = 0; lane < kLanes; ++lane) {
      row_of_lane[lane] = Smaller(lane / width, pack - 1);
      fills_slot[lane] = lane % slot < width ? -1 : 0;
      source_in_slots[lane] = fills_slot[lane] ? lane / slot * width + lane % slot : 0;
    }
  }

  bool IsShort() const { return padded <= kShortVectors * kLanes && outer <= kShortPositions; }

  // In an array with a value for each of the call's channels.
  int64_t RowStart(int64_t index) const { return index * stride + first_channel; }

  // Parameters and their gradients are held for a line, with each strip's padded to whole vectors.
  int64_t LineLength() const { return strips * padded; }
  int64_t BatchLength() const { return batch_strips * outer * padded; }

  // Calls body(column in a line, channel, how many follow in both).
  template <typename Body>
  void ForEachRunOfColumns(Body body) const {
    const int64_t length = pack * width;
    if (length == padded) {
      for (int64_t i = 0; i < fold; ++i) body(i * channels, 0, channels);
      return;
    }
    for (int64_t row = 0; row < fold * groups; ++row) {
      body(row / pack * padded + row % pack * width, row % groups * width, width);
    }
  }

  int64_t width, groups, outer, channels, first_channel, stride;
  int slot = kLanes;  // lanes in which one row's sums are gathered
  int pack;           // rows in a strip
  int64_t fold = 1;   // samples in a line
  int64_t strips;     // in a line
  int64_t padded;     // a strip's length at one position
  int batch_strips;
  Flags<A> row_of_lane, source_in_slots, fills_slot;
};

// Of one vector.
struct Place {
  int64_t index;   // in x
  int64_t column;  // in a line
  int64_t kept;    // in the batch's copies
  bool stream;     // whether its results go past the cache
};

template <typename X, RowForm kForm>
class RowBatch {
  using A = Arithmetic<X>;
  using V = Vec<A>;
  using Layout = RowLayout<A>;
  static constexpr int kLanes = kWidth<A>;
  static constexpr bool kListed = kForm == RowForm::kShort;

 public:
  RowBatch(const Layout& layout, int64_t first_sample, int64_t end_sample, Stores stores)
      : layout_(layout),
        stores_(stores),
        line_start_(layout.RowStart(first_sample * layout.outer)),
        row_(first_sample * layout.groups),
        end_row_(end_sample * layout.groups) {}

  // Moves on to the next batch, if there is one.
  bool Next() {
    const Layout& layout = layout_;
    const int64_t line_rows = layout.fold * layout.groups, pack = layout.pack;
    int64_t row = row_, within = within_, column = column_, kept = 0;
    int size = 0, listed = 0;
    for (; size < layout.batch_strips && row < end_row_; ++size) {
      const int64_t rows = Smaller(pack, Smaller(line_rows - within, end_row_ - row));
      const Place start{line_start_ + within * layout.width, column, kept,
                        stores_ == Stores::kStreamed};
      strips_[size] = {start, row, rows};
      if constexpr (kListed) {
        ForEachRun(strips_[size], kLanes, [&](Place place, int64_t length) JAXNORM_LAMBDA {
          list_[listed++] = {place, int(length), size};
        });
      }
      row += rows, within += rows, column += layout.padded, kept += layout.outer * layout.padded;
      if (within == line_rows) {
        within = column = 0, line_start_ += layout.fold * layout.outer * layout.stride;
      }
    }
    row_ = row, within_ = within, column_ = column, size_ = size, listed_ = listed;
    return size > 0;
  }

  int64_t RowSize() const { return layout_.outer * layout_.width; }

  // Calls body(lane, index of the row).
  template <typename Body>
  JAXNORM_INLINE void ForEachRow(Body body) const {
    for (int s = 0; s < size_; ++s) {
      for (int i = 0; i < strips_[s].rows; ++i) body(s * layout_.pack + i, strips_[s].row + i);
    }
  }

  // Calls visit(place, count) for each vector. A strip's `visit` is begin(spread), where spread(v)
  // gives each lane its own row's value of v.
  template <typename Begin>
  JAXNORM_INLINE void Walk(Begin begin) const {
    if constexpr (kListed) {
      for (int i = 0; i < listed_; ++i) Visit(list_[i], begin);
    } else {
      for (int s = 0; s < size_; ++s) {
        const auto visit = begin(SpreadOver(s));
        ForEachRun(strips_[s], INT64_MAX / 2, [&](Place at, int64_t length) JAXNORM_LAMBDA {
          ForEachResult<X>(at.index, length, stores_,
                           [&](int64_t i, auto count, bool stream) JAXNORM_LAMBDA {
                             visit(Place{at.index + i, at.column + i, at.kept + i, stream}, count);
                           });
        });
      }
    }
  }

  // The same, where `visit` returns two terms, which are zero beyond the count. Gives each row's
  // sums of them.
  template <typename Begin>
  JAXNORM_INLINE RowSums<V> Sum(Begin begin) const {
    RowSums<V> sums[kLanes];
    if constexpr (kListed) {
      RowSums<V> running{};
      for (int i = 0, last = -1; i < listed_; last = list_[i++].strip) {
        const RowSums<V> terms = Visit(list_[i], begin);
        sums[list_[i].strip] = running = list_[i].strip == last ? Plus(running, terms) : terms;
      }
    } else {
      for (int s = 0; s < size_; ++s) sums[s] = SumOf(strips_[s], begin(SpreadOver(s)));
    }
    return AcrossLanes(sums);
  }

 private:
  struct Strip {
    Place start;
    int64_t row, rows;
  };

  struct Listed {
    Place place;
    int count, strip;
  };

  static JAXNORM_INLINE RowSums<V> Plus(RowSums<V> a, RowSums<V> b) {
    return {a.first + b.first, a.second + b.second};
  }

  JAXNORM_INLINE auto SpreadOver(int s) const {
    const Flags<A> lanes = layout_.row_of_lane + s * layout_.pack;
    return [lanes](V values) JAXNORM_LAMBDA { return Permute<A>(values, lanes); };
  }

  template <typename Begin>
  JAXNORM_INLINE auto Visit(const Listed& vector, const Begin& begin) const {
    const auto visit = begin(SpreadOver(vector.strip));
    return vector.count == kLanes ? visit(vector.place, Full{}) : visit(vector.place, vector.count);
  }

  template <typename Body>
  JAXNORM_INLINE void ForEachRun(const Strip& strip, int64_t longest, Body body) const {
    const int64_t length = strip.rows * layout_.width;
    Place at = strip.start;
    for (int64_t left = kForm == RowForm::kPlain ? 1 : layout_.outer; left > 0; --left) {
      for (int64_t done = 0; done < length; done += longest) {
        body(Place{at.index + done, at.column + done, at.kept + done, at.stream},
             Smaller(longest, length - done));
      }
      at.index += layout_.stride, at.kept += layout_.padded;
    }
  }

  template <typename Terms>
  JAXNORM_INLINE RowSums<V> SumOf(const Strip& strip, const Terms& terms) const {
    // Sums of at most this many terms, and then of those, keep a wide row's rounding small.
    constexpr int kTerms = 64;
    RowSums<V> total{}, recent{};
    int runs = 0;
    ForEachRun(strip, kTerms * kLanes, [&](Place at, int64_t length) JAXNORM_LAMBDA {
      RowSums<V> now{}, next{};  // they take turns, which hides the additions' latency
      ForEachVector<A>(length, [&](int64_t i, auto count) JAXNORM_LAMBDA {
        const Place place{at.index + i, at.column + i, at.kept + i, at.stream};
        const RowSums<V> sums = Plus(now, terms(place, count));
        now = next, next = sums;
      });
      recent = Plus(recent, Plus(now, next));
      if (++runs == kTerms) total = Plus(total, recent), recent = RowSums<V>{}, runs = 0;
    });
    return Plus(total, recent);
  }

  // From a vector of sums for each strip to a lane for each row.
  JAXNORM_INLINE RowSums<V> AcrossLanes(RowSums<V>* sums) const {
    if (layout_.width < layout_.slot && layout_.pack > 1) {
      auto in_slots = [&](V terms) JAXNORM_LAMBDA {
        return layout_.fills_slot ? Permute<A>(terms, layout_.source_in_slots) : V{};
      };
      for (int s = 0; s < size_; ++s) sums[s] = {in_slots(sums[s].first), in_slots(sums[s].second)};
    }
    // Each round halves both the number of vectors and the lanes that a row has in them.
    for (int lanes = layout_.slot, vectors = size_; lanes > 1; lanes /= 2) {
      for (int i = 0; i < vectors; i += 2) {
        const RowSums<V>&one = sums[i], &other = sums[i + 1 < vectors ? i + 1 : i];
        sums[i / 2] = {SumPairs<A>(one.first, other.first), SumPairs<A>(one.second, other.second)};
      }
      vectors = (vectors + 1) / 2;
    }
    return sums[0];
  }

  const Layout layout_;
  const Stores stores_;
  int64_t line_start_, row_, within_ = 0, column_ = 0;  // of the next strip; within its line
  const int64_t end_row_;
  Strip strips_[kLanes];
  Listed list_[kListed ? kLanes * Layout::kShortVectors * Layout::kShortPositions : 1];
  int size_ = 0, listed_ = 0;
};

}  // namespace
}  // namespace jaxnorm::cpu

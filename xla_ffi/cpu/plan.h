// How a call is cut up. The cuts across a sum depend on the call alone, so that its order is fixed.
// The number of threads decides only those between channels, and what runs at the same time.
//
//   slab   the data of whole statistics: `pool` samples of a range of channels
//   task   slabs of one channel range that add up their parameter gradients together
//   wave   tasks whose tiles the threads share
//   tile   a thread's share of one sample of a slab, with partial sums of its own
//   block  what one call of a pass covers; most tiles are one block
#pragma once

#include <algorithm>
#include <cstdint>

#include "xla_ffi/call.h"
#include "xla_ffi/cpu/passes.h"

namespace jaxnorm::cpu {

// Elements in a tile or a task: enough to outweigh its set-up.
inline constexpr int64_t kGrain = 32 * 1024;
// Below this many elements, waking another thread takes longer than the work.
inline constexpr int64_t kMinThreaded = 128 * 1024;

inline int64_t SizeOf(const Shape& shape) {
  return shape.samples * shape.outer * shape.channels * shape.inner;
}

// Smaller tiles, where 64 threads would otherwise not have one each.
inline int64_t TileGrain(const Shape& shape) {
  return std::clamp(SizeOf(shape) / 64, kGrain / 2, kGrain);
}

// For results that are written in runs of this length; `aligned` if all start on a vector.
Stores StoresFor(const Call& call, int64_t run, bool aligned);

// What the busiest thread gets of so many equal pieces, over an even share.
inline double Imbalance(int64_t pieces, int64_t threads) {
  return double(CeilDiv(pieces, threads) * threads) / pieces;
}

inline constexpr double kEvenEnough = 1.125;

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// Piece `index` of [0, total), cut every `step`.
inline Range Piece(int64_t index, int64_t step, int64_t total) {
  return {index * step, std::min((index + 1) * step, total)};
}

struct Plan {
  Plan(const Call& call, int64_t threads);

  int64_t Tasks() const { return TaskRows() * CeilDiv(shape.channels, slab_channels); }
  // Tasks of one channel range.
  int64_t TaskRows() const { return shape.samples / shape.pool / slab_span * TasksPerSpan(); }
  int64_t TasksPerSpan() const { return CeilDiv(slab_span, task_slabs); }
  // Rows of the statistics.
  Range SlabsOf(int64_t task_row) const;

  int64_t TilesPerSample() const {
    return CeilDiv(shape.outer, tile_rows) * CeilDiv(shape.inner, tile_length);
  }
  int64_t TilesPerSlab() const { return shape.pool * TilesPerSample(); }
  // Lane l belongs to the slab's channel l / LanesPerChannel() % channels.
  int64_t LanesPerChannel() const { return layout == Layout::kColumns ? shape.inner : 1; }
  int64_t Lanes(int64_t channels) const { return fold * channels * LanesPerChannel(); }

  // Calls body(block, its first lane) for each block of a tile.
  template <typename Body>
  void ForEachBlock(int64_t sample, Range channels, int64_t tile, Body body) const {
    const int64_t lengths = CeilDiv(shape.inner, tile_length);
    const Range rows = Piece(tile / lengths, tile_rows, shape.outer);
    const Range inner = Piece(tile % lengths, tile_length, shape.inner);
    const int64_t stride = shape.channels * shape.inner;
    const int64_t lanes = channels.size() * LanesPerChannel();
    auto block = [&](int64_t row, int64_t count, int64_t folded, Range part) {
      const int64_t position = sample * shape.outer + row;
      const int64_t first = part.begin * (shape.inner / LanesPerChannel()) + inner.begin;
      return Block{position * stride + channels.begin * shape.inner + first,
                   count,
                   folded * stride,
                   folded * part.size(),
                   layout == Layout::kColumns ? 1 : inner.size(),
                   mask ? mask + position * shape.inner + inner.begin : nullptr,
                   folded == fold ? stores : Stores::kCached};
    };
    const int64_t folded_rows = fold > 1 ? rows.size() / fold : 0;
    if (folded_rows) body(block(rows.begin, folded_rows, fold, {0, lanes}), 0);
    const int64_t rest = rows.begin + folded_rows * fold;
    for (int64_t i = 0; rest < rows.end && i * kMaxLanes < lanes; ++i) {
      body(block(rest, rows.end - rest, 1, Piece(i, kMaxLanes, lanes)), i * kMaxLanes);
    }
  }

  Shape shape;
  const uint8_t* mask;
  Layout layout;
  int64_t fold = 1;  // rows of x that make one row of a block, to fill the vectors
  int64_t slab_channels;
  int64_t tile_rows, tile_length;  // along outer and inner
  int64_t slab_span;               // a task stays within this many slabs: one gradient row
  int64_t task_slabs;
  int64_t wave = 0;  // 0 if each thread takes whole tasks, whose slabs then stay in its cache
  Stores stores;
  bool threaded;
  bool keeps_gradients;  // see Block::kept
};

}  // namespace jaxnorm::cpu

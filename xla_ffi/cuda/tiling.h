// How a launch cuts x among its blocks and threads: all of the kernels' index arithmetic.
//
// A block takes a tile: some samples, some channels and a slice of the positions. One channel of
// one sample is a cell. Each thread walks down the slice in steps, a vector at a time, and each
// lane of its vector stays in one cell throughout. So one kernel serves every layout.
#pragma once

#include <cstdint>

#include "xla_ffi/call.h"
#include "xla_ffi/formulas.h"

namespace jaxnorm::cuda {

inline constexpr int kWarp = 32;

template <typename T>
JAXNORM_INLINE constexpr T Min(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
JAXNORM_INLINE constexpr T Max(T a, T b) {
  return a < b ? b : a;
}

// Divides numbers below 2^31 by multiplying. A GPU has no instruction for division, and a thread
// with few steps would spend much of its time finding its place.
struct Divisor {
  uint32_t value, multiplier, shift;

  static Divisor Of(int64_t value) {
    uint32_t shift = 31;
    while (int64_t{1} << (shift - 31) < value) ++shift;
    return {uint32_t(value), uint32_t((uint64_t{1} << shift) / value + 1), shift};
  }

  JAXNORM_INLINE unsigned Quotient(unsigned number) const {
    return uint64_t{number} * multiplier >> shift;
  }

  // Leaves the quotient in `number`, and returns the remainder.
  JAXNORM_INLINE unsigned TakeDigit(unsigned& number) const {
    const unsigned whole = number;
    number = Quotient(whole);
    return whole - number * value;
  }
};

// For divisors that are seldom anything but 1, or larger than any number that they divide.
JAXNORM_INLINE int64_t Quotient(int64_t number, int64_t divisor) {
  return divisor == 1 ? number : number < divisor ? 0 : number / divisor;
}

// How vectors lie in x. A unit is what one thread steps over.
struct Layout {
  int vector;  // lanes
  // True: a vector lies within one channel's run of `inner`, and is a unit. False: vectors lie
  // side by side in a row of channels * inner, and a unit is `fold` rows.
  bool runs;
  int fold;  // above 1 where no whole number of vectors fills a single row
};

// An axis is cut into nests that no tile straddles, and each nest into `parts` tiles.
struct Axis {
  int64_t nest, parts, tiles;
  int tile;
};

struct Tiling {
  Layout layout;
  int piece;  // a cell's elements in one row of a unit
  Axis samples, channels;
  int rounds;  // a block takes this many tiles of samples in turn; Axis counts them as one

  bool pools;          // a statistic covers all of a tile's samples, and is the samples' nest
  bool splits_groups;  // a statistic covers all of a tile's channels, and is the channels' nest
  bool sums_samples;   // a row of gradients covers all of a tile's samples, and is their nest
  int group;           // channels of a tile in one statistic

  int width, height;  // threads across the tile's channels, and along its units
  int threads;        // width * height * samples.tile, rounded up to whole warps
  int64_t units, slices;
  int steps;
  int cluster;     // blocks
  int statistics;  // of a tile

  struct {
    Divisor slices, sample_parts, channel_tiles, channel_parts, tile_channels;
    Divisor piece, width, height, group;
  } by;

  // The planner's last step.
  void Finish() {
    const auto of = Divisor::Of;
    by = {of(slices), of(samples.parts), of(channels.tiles), of(channels.parts), of(channels.tile),
          of(piece),  of(width),         of(height),         of(group)};
    statistics = Statistics();
  }

  // Whether a vector's lanes are consecutive in one cell, or are consecutive cells.
  JAXNORM_INLINE bool HasRegularLanes() const {
    return layout.runs || (piece == 1 && layout.fold == 1);
  }

  JAXNORM_INLINE int64_t Blocks() const { return samples.tiles * channels.tiles * slices; }
  JAXNORM_INLINE int Cells() const { return samples.tile * channels.tile; }
  JAXNORM_INLINE int LanesPerCell() const { return height * layout.fold * piece; }
  JAXNORM_INLINE int Statistics() const { return (pools ? channels.tile : Cells()) / group; }

  // How many blocks contribute to one statistic, and to one element of a parameter's gradient.
  JAXNORM_INLINE int64_t StatisticParts() const {
    return (pools ? samples.parts : 1) * (splits_groups ? channels.parts : 1) * slices;
  }
  JAXNORM_INLINE int64_t GradientParts() const {
    return (sums_samples ? samples.parts : 1) * slices;
  }

  JAXNORM_INLINE int StatisticOf(int cell) const {
    unsigned rest = cell;
    return by.group.Quotient(pools ? by.tile_channels.TakeDigit(rest) : rest);
  }

  // How many cells a statistic has, and which they are.
  JAXNORM_INLINE int Members() const { return (pools ? samples.tile : 1) * group; }
  JAXNORM_INLINE int Member(int statistic, unsigned member) const {
    const int channel = by.group.TakeDigit(member);
    return member * channels.tile + statistic * group + channel;
  }
};

struct Tile {
  int64_t sample, channel;  // the first
  int samples, channels;    // fewer than the tiling's at the end of a nest
  unsigned slice, statistic_part, gradient_part;
};

JAXNORM_INLINE Tile TileOf(const Tiling& tiling, unsigned block, int round) {
  const Axis &samples = tiling.samples, &channels = tiling.channels;
  const auto& by = tiling.by;
  unsigned slice, channel_nest, sample_part;
  if (tiling.cluster > 1) {  // the parts of a statistic are consecutive
    slice = by.slices.TakeDigit(block);
    sample_part = tiling.pools ? by.sample_parts.TakeDigit(block) : 0;
    channel_nest = by.channel_tiles.TakeDigit(block);
    if (!tiling.pools) sample_part = by.sample_parts.TakeDigit(block);
  } else {  // blocks follow memory
    channel_nest = by.channel_tiles.TakeDigit(block);
    slice = by.slices.TakeDigit(block);
    sample_part = by.sample_parts.TakeDigit(block);
  }
  const unsigned channel_part = by.channel_parts.TakeDigit(channel_nest);
  const int64_t sample = (int64_t{sample_part} * tiling.rounds + round) * samples.tile;
  const int64_t channel = int64_t{channel_part} * channels.tile;

  unsigned part = tiling.pools ? sample_part : 0;
  if (tiling.splits_groups) part = part * channels.parts + channel_part;
  const unsigned slices = tiling.slices;
  return {block * samples.nest + sample,
          channel_nest * channels.nest + channel,
          static_cast<int>(Max<int64_t>(0, Min<int64_t>(samples.tile, samples.nest - sample))),
          static_cast<int>(Min<int64_t>(channels.tile, channels.nest - channel)),
          slice,
          part * slices + slice,
          (tiling.sums_samples ? sample_part : 0) * slices + slice};
}

// Where a cell of a tile lies in x. At the end of a nest, some cells lie nowhere.
struct Cell {
  int64_t sample, channel;
  bool exists;
};

JAXNORM_INLINE Cell CellOf(const Tiling& tiling, const Tile& tile, int cell) {
  unsigned rest = cell;
  const int channel = tiling.by.tile_channels.TakeDigit(rest), sample = rest;
  return {tile.sample + sample, tile.channel + channel,
          sample < tile.samples && channel < tile.channels};
}

JAXNORM_INLINE int64_t StatisticCount(const Shape& shape) {
  return Quotient(shape.samples, shape.pool) * Quotient(shape.channels, shape.group);
}

JAXNORM_INLINE int64_t StatisticIndex(const Shape& shape, const Cell& cell) {
  return Quotient(Quotient(cell.sample, shape.pool) * shape.channels + cell.channel, shape.group);
}

// A lane of a thread's vector. Next() goes to its neighbour without dividing.
struct Lane {
  int channel;   // in the tile
  int position;  // among the unit's positions
  int in_piece;

  JAXNORM_INLINE void Next(const Tiling& tiling) {
    ++position;
    if (++in_piece < tiling.piece) return;
    in_piece = 0;
    if (++channel == tiling.channels.tile) {
      channel = 0;
    } else {
      position -= tiling.piece;
    }
  }
};

// No block walks this far, so longer runs can count as this long, in 32 bits.
inline constexpr int64_t kEndlessRun = 1 << 30;

// The element at which a thread's vector starts, from step to step.
struct Cursor {
  int64_t offset;
  int left_in_run;  // vectors, this one included
};

// How a cursor moves. The same for all threads.
struct Stride {
  int64_t offset;
  int64_t gap;  // from the end of a run to the start of the next, for a step that passes one more
  int in_run, run;

  JAXNORM_INLINE Cursor After(Cursor cursor) const {
    const Cursor next{cursor.offset + offset, cursor.left_in_run - in_run};
    return next.left_in_run > 0 ? next : Cursor{next.offset + gap, next.left_in_run + run};
  }
};

JAXNORM_INLINE int64_t VectorsPerRun(const Shape& shape, const Layout& layout) {
  return layout.runs ? shape.inner >> (layout.vector / 2 - layout.vector / 8)
                     : 1;  // of 1, 2, 4 or 8
}

inline Stride StrideOf(const Shape& shape, const Tiling& tiling) {
  const Layout& layout = tiling.layout;
  const int64_t run = VectorsPerRun(shape, layout);
  const int64_t row = layout.fold * shape.channels * shape.inner;
  const int in_run = tiling.height % run;
  const int64_t offset = tiling.height / run * row + in_run * layout.vector;
  return {offset, row - run * layout.vector, in_run, int(Min(run, kEndlessRun))};
}

// A thread's place in its tile.
struct Seat {
  bool has_cells;  // false for the threads that only fill the last warp
  int steps;       // that lie inside x
  int sample;      // in the tile
  int slot;        // among the threads that share its lanes' columns
  Lane first;
  Cursor start;
  int64_t position;  // in the mask, of its first unit
};

JAXNORM_INLINE Seat SeatOf(const Shape& shape, const Tiling& tiling, const Tile& tile,
                           unsigned thread) {
  const Layout& layout = tiling.layout;
  const auto& by = tiling.by;
  // Neighbouring threads take neighbouring vectors.
  const int along_first = layout.runs ? by.height.TakeDigit(thread) : 0;
  const int across = by.width.TakeDigit(thread);
  const int along = layout.runs ? along_first : by.height.TakeDigit(thread);

  Seat seat;
  seat.sample = Min<int>(thread, tiling.samples.tile - 1);
  seat.has_cells = int(thread) < tiling.samples.tile;
  // Rotated, so that neighbours write to different banks of the table of lanes.
  unsigned turned = along + across;
  seat.slot = by.height.TakeDigit(turned);
  unsigned element = across * layout.vector;
  seat.first.in_piece = by.piece.TakeDigit(element);
  seat.first.channel = by.tile_channels.TakeDigit(element);
  seat.first.position = element * tiling.piece + seat.first.in_piece;

  const int span = tiling.steps * tiling.height;
  const int64_t unit = int64_t{tile.slice} * span + along;
  const int ahead = Max<int64_t>(0, Min<int64_t>(span, tiling.units - unit));
  const bool inside = int(thread) < tile.samples && seat.first.channel < tile.channels;
  seat.steps = inside ? by.height.Quotient(ahead + tiling.height - 1) : 0;

  const int64_t rows_before = (tile.sample + seat.sample) * shape.outer;
  int64_t row = rows_before + unit * layout.fold, in_row = across * layout.vector;
  seat.start.left_in_run = 1;
  if (layout.runs) {
    const int64_t run = VectorsPerRun(shape, layout), rows = Quotient(unit, run);
    const int64_t in_run = unit - rows * run;
    row = rows_before + rows;
    in_row = across * shape.inner + in_run * layout.vector;
    seat.start.left_in_run = Min(run - in_run, kEndlessRun);
  }
  seat.start.offset = (row * shape.channels + tile.channel) * shape.inner + in_row;
  seat.position = rows_before * shape.inner + unit * layout.fold * tiling.piece;
  return seat;
}

}  // namespace jaxnorm::cuda

#include "xla_ffi/cpu/plan.h"

#include <numeric>

namespace jaxnorm::cpu {
namespace {

// Positions behind each partial sum, which keeps the sums a small fraction of x.
constexpr int64_t kMinPositions = 256;
// Of one sample of a slab. One thread merges their sums.
constexpr int64_t kMaxTiles = 128;
// A plane shorter than this spends more on summing across a vector than along the plane.
constexpr int64_t kShortPlane = 64;
// Rows narrower than this spend more on the loop than in it.
constexpr int64_t kNarrowRow = 64;
// Results of this size leave the cache before their reader comes. Writing them past it saves
// fetching the lines first, and keeps x there for the second pass.
constexpr int64_t kStreamBytes = 8 << 20;
// Where the ends of a run must go through the cache, it takes this much for the rest to pay.
constexpr int64_t kStreamedRunBytes = 512;
// Elements of a slab whose gradients, in float32, still stay in a cache until the second pass.
constexpr int64_t kMostKept = kStreamBytes / sizeof(float);
// A narrower slab would share cache lines with its neighbours.
constexpr int64_t kLeastRun = 32;

// The size of equal pieces of about `wanted`, in whole units.
int64_t EvenStep(int64_t total, int64_t wanted, int64_t unit) {
  const int64_t pieces = std::max<int64_t>(total / std::max<int64_t>(wanted, 1), 1);
  return std::min(RoundUp(CeilDiv(total, pieces), unit), total);
}

// The same for a power of two of pieces, as the number of threads mostly is.
int64_t TileStep(int64_t total, int64_t least, int64_t unit, int64_t most_pieces = kMaxTiles) {
  int64_t pieces = 1;
  while (2 * pieces <= std::min(most_pieces, total / std::max<int64_t>(least, 1))) pieces *= 2;
  return std::min(RoundUp(CeilDiv(total, pieces), unit), total);
}

void PlanColumns(Plan& plan, int64_t channel_unit) {
  const Shape& shape = plan.shape;
  const int64_t most = std::max(kMaxLanes / shape.inner / channel_unit, int64_t{1}) * channel_unit;
  const int64_t even =
      RoundUp(CeilDiv(shape.channels, CeilDiv(shape.channels, most)), channel_unit);
  const int64_t width = shape.channels * shape.inner;
  plan.slab_channels = width <= kMaxLanes ? shape.channels : std::min(even, shape.channels);

  // A mask has a byte for each row of x, so masked rows stay apart.
  const int64_t whole = kAlignment / std::gcd(width, kAlignment);
  const int64_t fold = RoundUp(CeilDiv(kNarrowRow, width), whole);
  if (!plan.mask && fold * width <= kMaxLanes && shape.outer >= 8 * fold) plan.fold = fold;

  const int64_t rows = std::max({TileGrain(shape) / (plan.slab_channels * shape.inner),
                                 kMinPositions / shape.inner, 16 * plan.fold});
  plan.tile_rows = TileStep(shape.outer, rows, plan.fold);
  plan.tile_length = shape.inner;
}

void PlanPlanes(Plan& plan) {
  const Shape& shape = plan.shape;
  // Few channels, so that the slab stays in cache, but in pieces long enough to prefetch.
  constexpr int64_t kMinContiguous = 4096;
  const int64_t positions = shape.pool * shape.outer * shape.inner;
  const int64_t channels = std::max(kGrain / positions, CeilDiv(kMinContiguous, shape.inner));
  plan.slab_channels = EvenStep(shape.channels, std::min(channels, kMaxLanes / 2), shape.group);

  const int64_t per_tile = std::max(TileGrain(shape) / plan.slab_channels, kMinPositions);
  plan.tile_rows = TileStep(shape.outer, per_tile / shape.inner, 1);
  const int64_t lengths = kMaxTiles / CeilDiv(shape.outer, plan.tile_rows);
  plan.tile_length = TileStep(shape.inner, per_tile, kAlignment, lengths);
}

// Only a task of one slab is worth sharing among threads.
int64_t SharedTiles(const Plan& plan) { return plan.task_slabs == 1 ? plan.TilesPerSlab() : 1; }

// With `pieces` in each task. The last range of channels may be short.
double ImbalanceOf(const Plan& plan, int64_t pieces, int64_t threads) {
  const int64_t channels = plan.shape.channels;
  return Imbalance(plan.Tasks() * pieces, threads) * RoundUp(channels, plan.slab_channels) /
         channels;
}

// Cuts the channels finer, while that evens the threads' shares out. No channel's sums change.
void Narrow(Plan& plan, int64_t unit, int64_t threads) {
  const Shape& shape = plan.shape;
  auto imbalance = [&](const Plan& of) { return ImbalanceOf(of, SharedTiles(of), threads); };
  Plan narrower = plan;
  for (int64_t ranges = 1; ranges <= shape.channels && imbalance(plan) > kEvenEnough; ranges *= 2) {
    narrower.slab_channels = RoundUp(CeilDiv(shape.channels, ranges), unit);
    if (narrower.slab_channels >= plan.slab_channels) continue;
    if (narrower.slab_channels * shape.inner < kLeastRun) return;
    if (imbalance(narrower) * kEvenEnough < imbalance(plan)) plan = narrower;
  }
}

// Whether a slab's gradients can be kept, if need be by cutting the channels finer.
bool FitKeptGradients(Plan& plan, int itemsize, int64_t unit) {
  const Shape& shape = plan.shape;
  const int64_t most = kMostKept / (shape.pool * shape.outer * shape.inner);
  // A float32 x needs as much cache again, and waits for memory too much to gain by narrower slabs.
  if (itemsize > 2) return itemsize == 4 && 2 * plan.slab_channels <= most;
  if (plan.slab_channels <= most) return true;
  if (plan.fold > 1 || most / unit * unit * shape.inner < kLeastRun) return false;
  const int64_t ranges = CeilDiv(shape.channels, most / unit * unit);
  plan.slab_channels = RoundUp(CeilDiv(shape.channels, ranges), unit);
  return true;
}

// The smallest that keeps the threads evenly busy, so that the most of it stays in cache.
int64_t WaveOf(const Plan& plan, int64_t threads) {
  const int64_t tasks = plan.Tasks(), tiles = SharedTiles(plan);
  const double best = Imbalance(tasks * tiles, threads);
  if (Imbalance(tasks, threads) <= best * kEvenEnough) return 0;
  int64_t wave = 1;
  auto turns = [&](int64_t size) { return CeilDiv(size * tiles, threads); };
  while ((tasks / wave * turns(wave) + turns(tasks % wave)) > turns(tasks) * kEvenEnough) ++wave;
  return wave;
}

}  // namespace

Stores StoresFor(const Call& call, int64_t run, bool aligned) {
  uintptr_t addresses = 0;
  for (void* result : {call.y, call.dx, call.dresidual, call.total}) {
    addresses |= reinterpret_cast<uintptr_t>(result);
  }
  const int64_t item = ItemBytes(call.type);
  if (SizeOf(call.shape) * item < kStreamBytes || addresses % 64) return Stores::kCached;
  if (aligned) return Stores::kStreamed;
  return run * item >= kStreamedRunBytes ? Stores::kWholeLinesStreamed : Stores::kCached;
}

Plan::Plan(const Call& call, int64_t threads) : shape(call.shape), mask(call.mask) {
  // Slabs of columns start on a vector's boundary.
  const int64_t unit = std::lcm(shape.group, kAlignment / std::gcd(shape.inner, kAlignment));
  const bool short_planes = shape.inner < kShortPlane && shape.outer >= 8 && !mask &&
                            std::min(unit, shape.channels) * shape.inner <= kMaxLanes;
  layout = shape.inner == 1 || short_planes ? Layout::kColumns : Layout::kPlanes;
  if (layout == Layout::kColumns) {
    PlanColumns(*this, unit);
  } else {
    PlanPlanes(*this);
  }

  const int64_t positions = shape.pool * shape.outer * shape.inner;
  slab_span = call.grad_span > 1 ? call.grad_span : shape.samples / shape.pool;
  const int64_t slabs = std::max(TileGrain(shape) / slab_channels, kMinPositions) / positions;
  task_slabs = TileStep(slab_span, slabs, 1, slab_span);

  const bool columns = layout == Layout::kColumns;
  const int64_t cut_unit = columns ? unit : shape.group;
  keeps_gradients = call.op == Op::kBackward && IsCostly(call.activation) && !mask &&
                    FitKeptGradients(*this, ItemBytes(call.type), cut_unit);
  threaded = SizeOf(shape) >= kMinThreaded;
  if (threaded) {
    if (fold == 1) Narrow(*this, cut_unit, threads);
    wave = WaveOf(*this, threads);
  }

  const int64_t stride = columns ? fold * shape.channels * shape.inner : shape.inner;
  const bool aligned = stride % kAlignment == 0 &&
                       (shape.samples == 1 || SizeOf(shape) / shape.samples % kAlignment == 0);
  stores = StoresFor(call, columns ? Lanes(slab_channels) : tile_length, aligned);
}

Range Plan::SlabsOf(int64_t task_row) const {
  const int64_t first = task_row / TasksPerSpan() * slab_span;
  const Range within = Piece(task_row % TasksPerSpan(), task_slabs, slab_span);
  return {first + within.begin, first + within.end};
}

}  // namespace jaxnorm::cpu

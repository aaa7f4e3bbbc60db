#include "xla_ffi/cuda/passes.h"

#include <algorithm>
#include <climits>
#include <numeric>
#include <set>

namespace jaxnorm::cuda {
namespace {

constexpr int kSectorBytes = 32;  // the least that memory delivers
// Two cache lines. Wider tiles read no faster, and each channel costs a block partial results.
constexpr int kWideRowBytes = 256;
// A run this long is read as well along itself as across channels, and tiles more freely.
constexpr int kLongRunBytes = 128;
// Threads side by side in a run: a cache line of vectors, or the elements of one byte of signs.
constexpr int kRunThreads = 8;
// Steps over which a thread's setup and its share of the reductions no longer matter.
constexpr int kAmpleSteps = 32;
// With fewer steps than this, threads are better spent on further samples.
constexpr int kFewSteps = 8;

// Whether the kernel sums over statistics, so that its tiles must respect them.
bool GathersStatistics(const Problem& problem, Op kernel) {
  return kernel == Op::kMoments || kernel == Op::kForward || problem.op == Op::kBackward;
}

int64_t UnitsOf(const Shape& shape, const Layout& layout) {
  return shape.outer / layout.fold * VectorsPerRun(shape, layout);
}

int64_t PieceOf(const Shape& shape, const Layout& layout) {
  return layout.runs ? layout.vector : shape.inner;
}

// The height of a block is a multiple of this.
int HeightGrain(const Shape& shape, const Layout& layout) {
  return layout.runs ? std::min<int64_t>(kRunThreads, UnitsOf(shape, layout)) : 1;
}

// The fewest channels that hold a multiple of `elements` in a row; 0 if no number of them tiles.
int64_t ChannelGrain(const Shape& shape, const Layout& layout, int elements) {
  if (layout.runs) return 1;
  if (layout.fold > 1) return shape.channels;
  const int64_t grain = elements / std::gcd<int64_t>(elements, shape.inner);
  return shape.channels % grain == 0 ? grain : 0;
}

int64_t MostChannels(const Shape& shape, const Layout& layout, int threads) {
  return threads / HeightGrain(shape, layout) * layout.vector /
         (layout.fold * PieceOf(shape, layout));
}

Axis Cut(int64_t size, int64_t nest, int tile, int64_t parts) {
  return {nest, parts, size / nest * parts, tile};
}

// Appends cuts of each nest into multiples of `grain`: tiles near `wanted`, then ever half that.
void AddCuts(int64_t channels, int64_t nest, int64_t grain, int64_t wanted, int64_t most,
             std::vector<Axis>& cuts) {
  if (grain == 0 || grain > most || nest % grain != 0) return;
  for (int64_t grains = std::min({CeilDiv(wanted, grain), most / grain, nest / grain}); grains > 0;
       grains /= 2) {
    const int64_t parts = CeilDiv(nest / grain, grains);
    cuts.push_back(Cut(channels, nest, CeilDiv(nest / grain, parts) * grain, parts));
  }
}

WorkspaceLayout WorkspaceOf(const Problem& problem, Op kernel, const Tiling& tiling) {
  WorkspaceLayout layout;
  auto take = [&](int64_t bytes) {
    const int64_t offset = layout.bytes;
    layout.bytes += RoundUp(bytes, kVectorBytes);
    return offset;
  };
  const Shape& shape = problem.shape;
  if (GathersStatistics(problem, kernel) && !IsOnChip(kernel)) {
    const int64_t bytes =
        StatisticCount(shape) * (kernel == Op::kMoments ? 4 : 2) * problem.RealBytes();
    if (kernel != Op::kMoments) layout.statistic_totals = take(bytes);
    if (tiling.StatisticParts() > 1) layout.statistic_parts = take(bytes * tiling.StatisticParts());
  }
  if (problem.gradients > 0 && tiling.GradientParts() > 1) {
    layout.gradient_bytes = tiling.GradientParts() * (shape.samples / problem.grad_span) *
                            shape.channels * problem.RealBytes();
    layout.gradient_parts = take(problem.gradients * layout.gradient_bytes);
  }
  return layout;
}

// Gives each block several tiles of samples if the parts of the gradients would not fit otherwise.
void FitRounds(const Problem& problem, Op kernel, Tiling& tiling) {
  const WorkspaceLayout workspace = WorkspaceOf(problem, kernel, tiling);
  const int64_t excess = workspace.bytes - problem.workspace_bytes;
  if (excess <= 0 || !tiling.sums_samples || workspace.gradient_bytes == 0) return;
  const Axis samples = tiling.samples;
  const int64_t part_bytes = problem.gradients * workspace.gradient_bytes / samples.parts;
  const int64_t parts = samples.parts - CeilDiv(excess + kVectorBytes, part_bytes);
  tiling.rounds = std::min<int64_t>(CeilDiv(samples.parts, std::max<int64_t>(parts, 1)), INT_MAX);
  tiling.samples =
      Cut(problem.shape.samples, samples.nest, samples.tile, CeilDiv(samples.parts, tiling.rounds));
}

}  // namespace

std::vector<Layout> LayoutsOf(const Problem& problem) {
  const Shape& shape = problem.shape;
  std::vector<Layout> layouts;
  const int widest = problem.aligned ? MostLanes(problem.itemsize) : 1;
  for (int vector : std::set<int, std::greater<>>{widest, 1}) {
    const int fold = vector / std::gcd<int64_t>(vector, shape.channels * shape.inner);
    const Layout rows{vector, false, fold}, runs{vector, true, 1};
    const bool long_runs = shape.inner * problem.itemsize >= kLongRunBytes;
    for (const Layout& layout : {long_runs ? runs : rows, long_runs ? rows : runs}) {
      const bool divides =
          layout.runs ? shape.inner > 1 && shape.inner % vector == 0 : shape.outer % fold == 0;
      if (divides &&
          ChannelGrain(shape, layout, vector) <= MostChannels(shape, layout, kStreamingThreads)) {
        layouts.push_back(layout);
      }
    }
  }
  return layouts;
}

std::vector<Axis> ChannelCuts(const Problem& problem, Op kernel, const Layout& layout,
                              int threads) {
  const Shape& shape = problem.shape;
  const int64_t group = GathersStatistics(problem, kernel) ? shape.group : 1;
  const bool signs = problem.signs && (kernel == Op::kForward || kernel == Op::kApply);
  const int64_t grain = ChannelGrain(shape, layout, signs ? 8 : layout.vector);
  const int64_t sector_grain = ChannelGrain(shape, layout, kSectorBytes / problem.itemsize);
  const int64_t most = MostChannels(shape, layout, threads);
  const int64_t wanted =
      std::max(CeilDiv(threads * kAmpleSteps * layout.vector, shape.outer * shape.inner),
               layout.runs ? 1 : CeilDiv(kWideRowBytes, shape.inner * problem.itemsize));

  std::vector<Axis> cuts;
  const int64_t groups = std::lcm(grain, group), sectors = std::lcm(groups, sector_grain);
  if (sectors != groups) AddCuts(shape.channels, shape.channels, sectors, wanted, most, cuts);
  AddCuts(shape.channels, shape.channels, groups, wanted, most, cuts);
  if (!IsOnChip(kernel) && group > grain) {
    AddCuts(shape.channels, group, grain, std::min(wanted, group - grain), most, cuts);
  }
  return cuts;
}

std::optional<Pass> MakePass(const Problem& problem, const Device& device, Op kernel,
                             const Choice& choice) {
  const Shape& shape = problem.shape;
  const bool gathers = GathersStatistics(problem, kernel), on_chip = IsOnChip(kernel);
  Tiling tiling{};
  tiling.layout = choice.layout;
  tiling.piece = PieceOf(shape, choice.layout);
  tiling.channels = choice.channels;
  tiling.rounds = 1;
  tiling.pools = gathers && shape.pool > 1;
  tiling.splits_groups = gathers && choice.channels.tile < shape.group;
  tiling.sums_samples = problem.grad_span > 1;
  tiling.group = gathers ? std::min<int64_t>(shape.group, choice.channels.tile) : 1;
  tiling.width = choice.layout.fold * choice.channels.tile * tiling.piece / choice.layout.vector;
  tiling.units = UnitsOf(shape, choice.layout);
  tiling.cluster = choice.cluster;

  // A cluster shares out a statistic's samples first, and then its positions.
  int sample_parts = choice.cluster;
  while (sample_parts > shape.pool) sample_parts /= 2;
  const int64_t units = CeilDiv(tiling.units, choice.cluster / sample_parts);
  const int64_t nest = tiling.pools          ? shape.pool
                       : tiling.sums_samples ? problem.grad_span
                                             : shape.samples;
  const int grain = HeightGrain(shape, choice.layout), room = choice.threads / tiling.width;
  const bool holds_pool = on_chip && tiling.pools;
  const int64_t samples =
      holds_pool ? CeilDiv(nest, sample_parts)
                 : std::clamp<int64_t>(room / RoundUp(CeilDiv(units, kFewSteps), grain), 1, nest);
  tiling.height = std::min(room / samples / grain, CeilDiv(units, grain)) * grain;
  if (tiling.height == 0) return std::nullopt;
  tiling.samples =
      Cut(shape.samples, nest, samples, holds_pool ? sample_parts : CeilDiv(nest, samples));
  tiling.threads = RoundUp(tiling.width * tiling.height * samples, kWarp);

  tiling.slices =
      on_chip ? choice.cluster / sample_parts : CeilDiv(tiling.units, tiling.height * choice.steps);
  const int64_t steps = CeilDiv(tiling.units, tiling.height * tiling.slices);
  if (steps > choice.steps) return std::nullopt;
  tiling.steps = steps;

  FitRounds(problem, kernel, tiling);
  const WorkspaceLayout workspace = WorkspaceOf(problem, kernel, tiling);
  if (workspace.bytes > problem.workspace_bytes || tiling.Blocks() > INT_MAX) return std::nullopt;
  const SharedLayout shared = SharedLayoutOf(problem, device, kernel, tiling);
  if (shared.bytes > device.shared_per_block) return std::nullopt;
  tiling.Finish();
  return Pass{kernel, tiling, shared, workspace, choice};
}

SharedLayout SharedLayoutOf(const Problem& problem, const Device& device, Op kernel,
                            const Tiling& tiling) {
  SharedLayout layout{};
  auto take = [&](bool needed, int bytes) {
    if (!needed) return SharedLayout::kAbsent;
    const int offset = layout.bytes;
    layout.bytes += RoundUp(bytes, kVectorBytes);
    return offset;
  };
  const bool on_chip = IsOnChip(kernel), backward = problem.dy_itemsize > 0;
  const int ring = RingSlots(kernel, HasAsyncCopies(device.architecture)),
            real = problem.RealBytes();
  const int slots = on_chip ? tiling.steps : std::min(tiling.steps, ring);
  const int elements = slots * tiling.threads * tiling.layout.vector;
  layout.x = take(true, elements * problem.itemsize);
  layout.dy = take(backward, elements * problem.dy_itemsize);
  layout.residual = take(problem.residual_itemsize > 0 && kernel != Op::kMoments,
                         elements * problem.residual_itemsize);
  // It never comes with a residual, so a workspace that serves one serves it too.
  layout.dy_addend =
      take(problem.dy_addend && kernel == Op::kBackwardReduce, elements * problem.itemsize);
  const bool sums = kernel != Op::kApply && problem.op != Op::kBackwardApply;
  const int entry = (backward ? sizeof(GradSums<float>) : sizeof(Moments<float>)) / 4 * real;
  // A thread keeps whole chunks of its own for the table. With one lane, its slots may be smaller.
  const int table = sums * tiling.threads * tiling.layout.vector * entry;
  const bool borrows = !on_chip || tiling.layout.vector > 1;
  layout.lanes = borrows ? 0 : take(true, table);
  layout.bytes = std::max<int>(layout.bytes, RoundUp(table, kVectorBytes));
  const bool pulled_back = problem.dy_addend && kernel == Op::kBackwardApply;
  layout.signs = take(backward && problem.signs && !pulled_back, slots * tiling.threads);
  const int coefficients = real == 4 ? sizeof(Coefficients<float>) : sizeof(Coefficients<double>);
  layout.coefficients =
      take(kernel != Op::kMoments, CoefficientsOffset(tiling.Cells(), coefficients));
  layout.cells = take(sums && backward, tiling.Cells() * entry);
  layout.statistics = take(on_chip, tiling.Statistics() * entry);
  layout.totals = take(tiling.cluster > 1, tiling.Statistics() * entry);
  layout.warps = take(sums, 2 * tiling.threads / kWarp * entry);
  return layout;
}

int64_t ContiguousBytes(const Problem& problem, const Tiling& tiling) {
  const Shape& shape = problem.shape;
  const int64_t row = tiling.channels.tile * shape.inner * problem.itemsize;
  if (tiling.layout.runs && tiling.height * tiling.layout.vector < shape.inner) {
    return tiling.height * tiling.layout.vector * problem.itemsize;
  }
  return tiling.channels.tile == shape.channels ? row * tiling.height * tiling.layout.fold : row;
}

}  // namespace jaxnorm::cuda

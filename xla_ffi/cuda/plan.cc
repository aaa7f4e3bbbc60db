#include "xla_ffi/cuda/plan.h"

#include <algorithm>
#include <array>
#include <stdexcept>

namespace jaxnorm::cuda {
namespace {

// These thresholds come from arithmetic. docs/kernels.md says how far timings bear them out.

// Block sizes, the preferred first. Small ones serve tiles whose tables fill shared memory.
constexpr int kOnChipSizes[] = {256, kOnChipThreads, 128, 64};
constexpr int kStreamingSizes[] = {kStreamingThreads, 128, 64};
// Eight is the most that every device with clusters must accept.
constexpr int kClusterSizes[] = {2, 4, 8};
// A thread's sums are sequential; at this length their rounding is still within the error bound.
constexpr int kMaxSteps = 128;
// At 32 steps a block's partial results are about 1% of its reads. Fewer steps fill the chip.
constexpr int kStreamingSteps[] = {32, 16, 8, 4, 64, kMaxSteps};
// A block's setup and reductions cost about as much as this many steps.
constexpr int kOverheadSteps = 4;
// With this many waves, the last one hardly matters.
constexpr int kManyWaves = 8;
// More steps than this only serve to make the partial results fit.
constexpr int kMostUsualSteps = 64;
// With fewer steps, a third of an on-chip kernel's instructions are its setup and reductions.
constexpr int kLeastOnChipSteps = 10;
// Above this, a plan must give every SM a block.
constexpr int64_t kLargeInputBytes = 16'000'000;
// A block reads this in about the time that streaming's two further launches take.
constexpr int kQuickBlockBytes = 32 << 10;

// The workspace is this fraction of x, but a small x may have more, so that any tier can take it.
constexpr int kWorkspaceDivisor = 32;
constexpr int64_t kSmallWorkspaceBytes = 256 << 10;
constexpr int kSmallWorkspaceFactor = 64;
// It grows past this fraction if that gives every SM a block; further, only if nothing else fits.
constexpr int kFillingDivisor = 12;
// Far beyond any device's memory, and far short of overflowing the planner's arithmetic.
constexpr double kMaxInputBytes = 0x1p46;
// As little shared memory as any device since sm_80 has, and as many SMs as any.
constexpr Device kHardestToFill = PublishedDevice(86, 192);
constexpr Device kLeastSharedMemory = PublishedDevice(kOldestArchitecture, 72);

// Compared in order; greater is better.
using Rank = std::array<int64_t, 11>;

// The first pass of the greatest rank.
struct Best {
  std::optional<Pass> pass;
  Rank rank{};

  void Consider(const Pass& other, const Rank& other_rank) {
    if (!pass || other_rank > rank) *this = {other, other_rank};
  }
};

// Calls visit(pass) for each way to cover the problem with this cluster size and step limit.
template <typename Sizes, typename Visit>
void ForEachPass(const Problem& problem, const Device& device, Op kernel, const Sizes& sizes,
                 int cluster, int steps, Visit visit) {
  for (const Layout& layout : LayoutsOf(problem)) {
    for (int threads : sizes) {
      for (const Axis& channels : ChannelCuts(problem, kernel, layout, threads)) {
        const auto pass =
            MakePass(problem, device, kernel, {layout, threads, channels, cluster, steps});
        if (pass) visit(*pass);
      }
    }
  }
}

// False if idle SMs would cost more than anything that a pass can gain otherwise.
bool BusyEnough(const Problem& problem, const Device& device, const Pass& pass) {
  const int64_t blocks = pass.tiling.Blocks();
  if (problem.InputBytes() > kLargeInputBytes) return blocks >= device.sms;
  return 2 * blocks >= device.sms || problem.InputBytes() <= blocks * kQuickBlockBytes;
}

// 0 if a block wastes most of each sector that it reads, 1 from a sector (32 bytes), 2 from a
// DRAM burst (64), 3 from a cache line (128).
int Coalescing(const Problem& problem, const Pass& pass) {
  const int64_t bytes = ContiguousBytes(problem, pass.tiling);
  return (bytes >= 32) + (bytes >= 64) + (bytes >= 128);
}

// Threads with a vector to take, up to a streaming block's; finer differences do not matter.
int BusyThreads(const Pass& pass) {
  const Tiling& tiling = pass.tiling;
  return std::min(tiling.width * tiling.height * tiling.samples.tile / 64, 3);
}

int ResidentBlocks(const Problem& problem, const Device& device, const Pass& pass) {
  const int registers = Registers(pass.kernel, problem.itemsize);
  return device.ResidentBlocks(pass.tiling.threads, registers, pass.shared.bytes);
}

// Blocks of equal work finish in waves.
struct Waves {
  int64_t count, places;  // for blocks in each
  bool ends_full;         // the last is at least half full, or is the only one
};

Waves WavesOf(const Problem& problem, const Device& device, const Pass& pass) {
  const int64_t places = WaveBlocks(problem, device, pass);
  const int64_t blocks = pass.tiling.Blocks(), count = CeilDiv(blocks, places);
  return {count, places, count == 1 || 2 * (blocks - (count - 1) * places) >= places};
}

// In steps of one thread, if every wave is paid for in full. A single wave lasts as long as its
// busiest SM, which needs a block or, beyond L2, two blocks' threads to keep memory busy.
int64_t TimeOf(const Problem& problem, const Device& device, const Pass& pass) {
  const Tiling& tiling = pass.tiling;
  const Waves waves = WavesOf(problem, device, pass);
  const int64_t blocks = waves.count > 1 ? waves.count * waves.places : tiling.Blocks();
  const int least = kStreamingThreads * (problem.InputBytes() > kLargeInputBytes ? 2 : 1);
  const int64_t threads = std::max<int64_t>(CeilDiv(blocks, device.sms) * tiling.threads, least);
  return threads * tiling.rounds * (tiling.steps + kOverheadSteps);
}

// The steps with which these tiles come closest to a number of blocks, from below.
int64_t StepsFor(const Tiling& tiling, int64_t blocks) {
  const int64_t slices = std::max<int64_t>(blocks / (tiling.Blocks() / tiling.slices), 1);
  return CeilDiv(tiling.units, tiling.height * slices);
}

std::optional<Pass> BestStreamingPass(const Problem& problem, const Device& device, Op kernel) {
  Best best;
  auto consider = [&](const Pass& pass) {
    best.Consider(
        pass, {BusyEnough(problem, device, pass), pass.tiling.layout.vector,
               Coalescing(problem, pass), BusyThreads(pass), pass.tiling.steps <= kMostUsualSteps,
               WavesOf(problem, device, pass).ends_full, -TimeOf(problem, device, pass)});
  };
  for (int steps : kStreamingSteps) {
    ForEachPass(problem, device, kernel, kStreamingSizes, 1, steps, [&](const Pass& pass) {
      consider(pass);
      // The same tiles, in whole waves or with as many blocks on each SM.
      const Waves waves = WavesOf(problem, device, pass);
      const int64_t grain = waves.count > 1 ? waves.places : device.sms;
      const int64_t whole = StepsFor(pass.tiling, RoundUp(pass.tiling.Blocks(), grain));
      if (whole == pass.tiling.steps || whole > steps) return;
      Choice choice = pass.choice;
      choice.steps = whole;
      if (const auto other = MakePass(problem, device, kernel, choice)) consider(*other);
    });
  }
  return best.pass;
}

std::optional<Plan> StreamingPlan(const Problem& problem, const Device& device) {
  const Op first = problem.op == Op::kForward    ? Op::kMoments
                   : problem.op == Op::kBackward ? Op::kBackwardReduce
                                                 : problem.op;
  std::optional<Pass> pass = BestStreamingPass(problem, device, first);
  if (!pass) return std::nullopt;
  Plan plan{Tier::kStreaming, {*pass}};
  if (problem.op == Op::kForward) {
    pass = BestStreamingPass(problem, device, Op::kApply);
    if (!pass) return std::nullopt;
    plan.passes.push_back(*pass);
  } else if (problem.op == Op::kBackward) {  // both write parts of gradients, so they tile alike
    pass->kernel = Op::kBackwardApply;
    pass->shared = SharedLayoutOf(problem, device, pass->kernel, pass->tiling);
    plan.passes.push_back(*pass);
  }
  return plan;
}

// 2 if the waves are nearly full, 1 if the device is idle for up to a third of them, else 0. A
// single wave counts as full: BusyEnough judges its size.
int WholeWaves(const Problem& problem, const Device& device, const Pass& pass) {
  const Waves waves = WavesOf(problem, device, pass);
  const int64_t blocks = pass.tiling.Blocks();
  const int64_t places = waves.count * device.sms * ResidentBlocks(problem, device, pass);
  if (!waves.ends_full && waves.count < kManyWaves) return 0;
  return waves.count == 1 ? 2 : (5 * blocks >= 4 * places) + (3 * blocks >= 2 * places);
}

// Reading once is not worth idle SMs, ragged waves, giving up vectors, or blocks that take turns
// on an SM with nothing to overlap their reductions. Nor, once x is too large for L2 to make up for
// them, rows narrower than a DRAM burst or too few threads to keep loads in flight.
bool BeatsStreaming(const Problem& problem, const Device& device, const Pass& pass) {
  if (problem.InputBytes() <= kQuickBlockBytes) return true;
  if (!BusyEnough(problem, device, pass) || WholeWaves(problem, device, pass) == 0) return false;
  if (pass.tiling.layout.vector != LayoutsOf(problem).front().vector) return false;
  const int resident = ResidentBlocks(problem, device, pass);
  if (resident < 2 && WavesOf(problem, device, pass).count > 1) return false;
  if (problem.InputBytes() <= kLargeInputBytes) return Coalescing(problem, pass) >= 1;
  return Coalescing(problem, pass) >= 2 && resident * pass.tiling.threads >= kStreamingThreads;
}

void ConsiderOnChip(const Problem& problem, const Device& device, int cluster, Best& best) {
  const bool can_fill = problem.InputBytes() > int64_t{device.sms} * kQuickBlockBytes;
  ForEachPass(problem, device, problem.op, kOnChipSizes, cluster, kMaxSteps, [&](const Pass& pass) {
    const Tiling& tiling = pass.tiling;
    const int resident = ResidentBlocks(problem, device, pass);
    const int coalescing = Coalescing(problem, pass);
    const int64_t on_sm = std::min<int64_t>(resident, CeilDiv(tiling.Blocks(), device.sms));
    // Two warps for each scheduler hide the arithmetic's latency, with a vector's lanes in each.
    const int busy = tiling.width * tiling.height * tiling.samples.tile;
    best.Consider(
        pass, {BeatsStreaming(problem, device, pass), tiling.layout.vector,
               std::min<int64_t>(on_sm * busy / 56, can_fill ? 4 : 2),
               std::min(tiling.steps, kLeastOnChipSteps), WholeWaves(problem, device, pass),
               // With two blocks on an SM, one loads while the other reduces and stores.
               resident >= 2, std::min(coalescing, 2),
               // Past 1.5 blocks for each SM, splitting further only adds setup.
               can_fill ? std::min<int64_t>(2 * tiling.Blocks() / device.sms, 3) : 0, coalescing,
               std::min(tiling.steps / 4, 4), -cluster});
  });
}

// Whether this workspace serves the options that take the most of it and of shared memory.
bool IsEnough(Op op, int itemsize, const Shape& shape, int64_t workspace_bytes) {
  const bool backward = op == Op::kBackward || op == Op::kBackwardReduce;
  Problem problem{};
  // The rest of a forward needs no workspace, and signs could rule out its on-chip tiers.
  problem.op = op == Op::kForward ? Op::kMoments : op;
  problem.shape = shape;
  problem.itemsize = itemsize;
  problem.residual_itemsize = std::max(itemsize, 4);
  problem.dy_itemsize = backward ? problem.residual_itemsize : 0;
  problem.gradients = backward ? kGradientCount : 0;

  problem.workspace_bytes = workspace_bytes;
  for (int64_t grad_span :
       {int64_t{1}, op == Op::kBackward && shape.pool == 1 ? shape.samples : 1}) {
    for (bool aligned : {true, false}) {
      problem.grad_span = grad_span;
      problem.aligned = aligned;
      const std::vector<Plan> plans = PlansFor(problem, kHardestToFill, Tier::kStreaming);
      if (plans.empty() || PlansFor(problem, kLeastSharedMemory, Tier::kStreaming).empty())
        return false;
      if (problem.InputBytes() > std::max(kLargeInputBytes, workspace_bytes * kFillingDivisor) &&
          !BusyEnough(problem, kHardestToFill, plans.front().passes.front())) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace

int64_t WaveBlocks(const Problem& problem, const Device& device, const Pass& pass) {
  const int cluster = pass.tiling.cluster, resident = ResidentBlocks(problem, device, pass);
  return std::max(device.SmsFor(cluster) * resident / cluster, 1) * cluster;
}

const char* TierName(Tier tier) {
  constexpr const char* kNames[] = {"none", "block", "cluster", "streaming"};
  return kNames[static_cast<int>(tier)];
}

std::vector<Plan> PlansFor(const Problem& problem, const Device& device, Tier forced) {
  Best block, cluster;
  if (problem.op == Op::kForward || problem.op == Op::kBackward) {
    ConsiderOnChip(problem, device, 1, block);
    for (int size : kClusterSizes) {
      if (device.clusters) ConsiderOnChip(problem, device, size, cluster);
    }
  }
  auto worthwhile = [&](const Best& best) {
    return forced == Tier::kNone && best.pass && BeatsStreaming(problem, device, *best.pass);
  };
  const bool try_block = block.pass && (forced == Tier::kBlock || worthwhile(block));
  const bool try_cluster =
      cluster.pass && (forced == Tier::kBlock || forced == Tier::kCluster || worthwhile(cluster));

  std::vector<Plan> plans;
  if (try_block) plans.push_back({Tier::kBlock, {*block.pass}});
  if (try_cluster) {
    const bool first = forced == Tier::kNone && cluster.rank > block.rank;
    plans.insert(first ? plans.begin() : plans.end(), {Tier::kCluster, {*cluster.pass}});
  }
  if (const auto streaming = StreamingPlan(problem, device)) {
    plans.push_back(*streaming);
  } else if (block.pass && !try_block) {  // statistics so small that their sums outgrow x
    plans.push_back({Tier::kBlock, {*block.pass}});
  }
  return plans;
}

int64_t WorkspaceBytes(Op op, int itemsize, const Shape& shape) {
  const auto& [samples, outer, channels, inner, pool, group] = shape;
  if ((itemsize != 2 && itemsize != 4 && itemsize != 8) ||
      std::min({samples, outer, channels, inner, pool, group}) < 1 || samples % pool != 0 ||
      channels % group != 0) {
    throw std::invalid_argument("no kernel takes this shape and item size");
  }
  if (double(samples) * outer * channels * inner * itemsize > kMaxInputBytes) {
    throw std::length_error("x is too large for the CUDA kernels");
  }
  if (op == Op::kApply || op == Op::kBackwardApply) return 0;
  const int64_t input = samples * outer * channels * inner * itemsize;
  const int64_t small = std::min(kSmallWorkspaceBytes, kSmallWorkspaceFactor * input);
  for (int64_t bytes = std::max(input / kWorkspaceDivisor, small);
       bytes <= kSmallWorkspaceFactor * input; bytes += bytes / 2) {
    // The launcher may skip some bytes to align it.
    if (IsEnough(op, itemsize, shape, bytes)) return bytes + kVectorBytes;
  }
  throw std::length_error("x needs more blocks than a CUDA grid holds");
}

Tier PlannedTier(Op op, int itemsize, const Shape& shape, bool reads_residual,
                 const Device& device) {
  if (device.architecture < kOldestArchitecture || device.sms < 1) {
    throw std::invalid_argument("no kernel runs on this device");
  }
  const bool sums = op == Op::kBackward || op == Op::kBackwardReduce;
  Problem problem{};
  problem.op = op;
  problem.shape = shape;
  problem.itemsize = itemsize;
  problem.dy_itemsize = sums || op == Op::kBackwardApply ? itemsize : 0;
  problem.residual_itemsize = reads_residual ? itemsize : 0;
  problem.aligned = true;
  problem.gradients = sums ? 2 : 0;
  problem.grad_span = op == Op::kBackward && shape.pool == 1 ? shape.samples : 1;
  problem.workspace_bytes = WorkspaceBytes(op, itemsize, shape);
  const std::vector<Plan> plans = PlansFor(problem, device, Tier::kNone);
  if (plans.empty()) throw std::length_error("x needs more blocks than a CUDA grid holds");
  return plans.front().tier;
}

}  // namespace jaxnorm::cuda

#include "xla_ffi/cuda/rows/plan.h"

#include <algorithm>
#include <climits>

namespace jaxnorm::cuda {
namespace {

// Elements of a row for each thread, over which its sums and divisions no longer matter.
constexpr int kAmpleElements = 32;
// Threads of a team read at least this much side by side: two sectors.
constexpr int kLeastRunBytes = 64;
// An SM with fewer threads cannot hide the latency of shared memory.
constexpr int kBusyThreads = 256;
// Keeps the index of a vector within an int.
constexpr int64_t kMostVectors = 1 << 30;
// Bounds the rounding of a thread's sums of the parameters' gradients.
constexpr int kMostRounds = 256;

// What a block keeps in shared memory. Each step down serves wider rows.
enum class Holding {
  kParameters,  // the rows are in registers
  kTwoRounds,
  kOneRound,
  kReused,  // x, dy and the sums; the rest is read once, or is small enough for the caches
  kNothing,
};

RowShared SharedOf(const RowProblem& problem, const RowTiling& tiling, Holding holding) {
  RowShared shared{};
  int64_t bytes = 0;
  const bool in_registers = holding == Holding::kParameters;
  auto take = [&](Holding least, int itemsize, int64_t vectors) {
    if (holding > least || itemsize * vectors == 0) return RowShared::kAbsent;
    const int64_t offset = bytes;
    bytes += RoundUp(vectors * tiling.steps * tiling.vector * itemsize, kVectorBytes);
    return int(std::min<int64_t>(offset, INT_MAX));
  };
  const int slots = in_registers ? 0 : tiling.stages * tiling.threads;
  const int columns = tiling.groups * tiling.team;
  bytes = 2 * kRowTableBytes;  // warps
  shared.x = take(Holding::kReused, problem.itemsize, slots);
  shared.dy = take(Holding::kReused, problem.dy, slots);
  if (!in_registers) {
    shared.dscale = take(Holding::kReused, problem.dscale, tiling.threads);
    shared.dbias = take(Holding::kReused, problem.dbias, tiling.threads);
  } else if (tiling.samples > 1) {  // to add up the samples' sums at the end, one after the other
    shared.dscale = take(holding, std::max(problem.dscale, problem.dbias), tiling.threads);
  }
  shared.addend = take(Holding::kOneRound, problem.addend, slots);
  shared.dtotal = take(Holding::kOneRound, problem.dtotal, slots);
  shared.residual = take(Holding::kOneRound, problem.residual, slots);
  shared.scale = take(Holding::kOneRound, problem.scale, columns);
  shared.bias = take(Holding::kOneRound, problem.bias, columns);
  shared.bytes = std::min<int64_t>(bytes, INT_MAX);
  return shared;
}

int MostThreads(const RowProblem& problem, const RowPlan& plan) {
  return plan.in_registers && problem.dy ? kRegisterBackwardThreads : kRowThreads;
}

// A power of two within a warp, and else whole warps.
int TeamFor(const RowProblem& problem, const RowPlan& plan, int steps, int most_steps) {
  const RowTiling& tiling = plan.tiling;
  const int64_t vectors = CeilDiv(tiling.vectors, tiling.cluster);
  // A warp needs no barrier, which is worth half as many steps again.
  if (tiling.cluster > 1 || vectors > kWarp * std::min(steps + steps / 2, most_steps)) {
    return std::min<int64_t>(RoundUp(CeilDiv(vectors, steps), kWarp), MostThreads(problem, plan));
  }
  const int64_t side_by_side = kLeastRunBytes / (tiling.vector * problem.itemsize);
  const int64_t wanted = std::max(CeilDiv(vectors, steps), std::min(vectors, side_by_side));
  int team = 1;
  while (team < std::min<int64_t>(wanted, kWarp)) team *= 2;
  return team;
}

// Gives a block as many teams as are of use, and fit. Returns false if not even one does.
bool Seat(const RowProblem& problem, const Device& device, Holding holding, RowPlan& plan) {
  const Shape& shape = problem.shape;
  RowTiling& tiling = plan.tiling;
  const int64_t groups = shape.channels / shape.group;
  const bool sums = problem.dscale || problem.dbias;
  // Each block's sums go through global memory, so one block takes the whole SM.
  int64_t teams = std::max((sums ? MostThreads(problem, plan) : kBusyThreads) / tiling.team, 1);
  const int64_t share = CeilDiv(shape.samples * groups * tiling.cluster, device.sms);
  teams = std::min(teams, std::max<int64_t>(share, kWarp / tiling.team));
  for (; teams > 0; teams -= std::max<int64_t>(teams / 16, 1)) {
    tiling.tiles = CeilDiv(groups, teams);
    tiling.groups = CeilDiv(groups, tiling.tiles);
    tiling.samples = std::min(teams / tiling.groups, problem.span);
    if (sums && holding == Holding::kNothing) tiling.samples = 1;
    tiling.threads = RoundUp(tiling.groups * tiling.samples * tiling.team, kWarp);
    plan.shared = SharedOf(problem, tiling, holding);
    if (plan.shared.bytes <= device.shared_per_block) return true;
  }
  return false;
}

int ResidentBlocks(const RowProblem& problem, const Device& device, const RowPlan& plan) {
  const int registers = RowRegisters(problem.dy, plan.in_registers);
  return device.ResidentBlocks(plan.tiling.threads, registers, plan.shared.bytes);
}

// Shares each span among whole waves of clusters, as far as the workspace has sums for them.
bool Spread(const RowProblem& problem, const Device& device, RowPlan& plan) {
  const Shape& shape = problem.shape;
  RowTiling& tiling = plan.tiling;
  const int64_t running =
      device.SmsFor(tiling.cluster) * ResidentBlocks(problem, device, plan) / tiling.cluster;
  const int64_t turns = CeilDiv(problem.span, tiling.samples);
  tiling.parts = std::clamp<int64_t>(running / (tiling.spans * tiling.tiles), 1, turns);
  if (const int itemsize = problem.dscale + problem.dbias) {
    const int64_t part = shape.outer * tiling.spans * shape.channels * itemsize;
    const int64_t room = std::max<int64_t>(problem.workspace_bytes / part, shape.outer == 1);
    if (room == 0) return false;
    const int64_t waves = CeilDiv(turns, tiling.parts * kMostRounds);
    tiling.parts = std::min({tiling.parts * waves, turns, room});
  }
  tiling.rounds = CeilDiv(turns, tiling.parts);
  tiling.parts = CeilDiv(turns, tiling.rounds);
  tiling.blocks = tiling.spans * tiling.parts * tiling.tiles * tiling.cluster;
  return tiling.blocks <= INT_MAX;
}

std::optional<RowPlan> MakePlan(const RowProblem& problem, const Device& device, Holding holding,
                                int cluster) {
  const Shape& shape = problem.shape;
  RowPlan plan{};
  plan.tier = holding == Holding::kNothing ? Tier::kStreaming
              : cluster > 1                ? Tier::kCluster
                                           : Tier::kBlock;
  plan.in_registers = holding == Holding::kParameters;
  RowTiling& tiling = plan.tiling;
  const int lanes = MostLanes(problem.itemsize);
  tiling.vector = problem.aligned && shape.group % lanes == 0 ? lanes : 1;
  if (shape.outer * shape.group / tiling.vector > kMostVectors) return std::nullopt;
  tiling.run = Divisor::Of(shape.group / tiling.vector);
  tiling.vectors = shape.outer * shape.group / tiling.vector;
  tiling.share = 1.0 / (shape.outer * shape.group);
  tiling.cluster = cluster;
  tiling.stages = holding == Holding::kTwoRounds ? 2 : 1;
  tiling.span = problem.span;
  tiling.spans = shape.samples / problem.span;

  if (holding == Holding::kTwoRounds && !HasAsyncCopies(device.architecture)) return std::nullopt;
  // In a cluster, the general forward has one barrier for a layer norm, where this one has two.
  const bool fits_registers = problem.plain && tiling.vector > 1;
  if (plan.in_registers && (!fits_registers || (cluster > 1 && !problem.dy))) return std::nullopt;
  const int most = plan.in_registers ? RegisterSteps(problem.dy, problem.itemsize) : INT_MAX;

  // Where rows are few, or few fit, more threads share each.
  std::optional<RowPlan> best;
  for (int steps = std::min(kAmpleElements / tiling.vector, most); steps > 0; steps /= 2) {
    tiling.team = TeamFor(problem, plan, steps, most);
    tiling.steps = CeilDiv(tiling.vectors, tiling.team * cluster);
    if (tiling.steps > most) break;
    if (!Seat(problem, device, holding, plan) || !Spread(problem, device, plan)) continue;
    if (plan.in_registers && tiling.rounds > INT_MAX) continue;
    best = plan;
    const int64_t blocks = std::min<int64_t>(ResidentBlocks(problem, device, plan),
                                             CeilDiv(tiling.blocks, device.sms));
    if (blocks * tiling.threads >= kBusyThreads) break;
  }
  return best;
}

}  // namespace

std::vector<RowPlan> RowPlansFor(const RowProblem& problem, const Device& device, Tier forced) {
  std::vector<RowPlan> plans;
  for (Holding holding : {Holding::kParameters, Holding::kTwoRounds, Holding::kOneRound,
                          Holding::kReused, Holding::kNothing}) {
    for (int cluster = 1; cluster <= (device.clusters ? 8 : 1); cluster *= 2) {
      if (const auto plan = MakePlan(problem, device, holding, cluster)) plans.push_back(*plan);
    }
  }
  // Rows that nothing holds are few, so each gets the largest cluster.
  auto streams = [](const RowPlan& plan) { return plan.tier == Tier::kStreaming; };
  const auto streaming = std::find_if(plans.begin(), plans.end(), streams);
  if (streaming == plans.begin()) std::reverse(streaming, plans.end());
  std::stable_partition(plans.begin(), plans.end(),
                        [&](const RowPlan& plan) { return plan.tier == forced; });
  return plans;
}

}  // namespace jaxnorm::cuda

#include "xla_ffi/cuda/launch.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <set>
#include <utility>

#include "xla_ffi/cuda/driver.h"
#include "xla_ffi/cuda/rows/kernels.h"

namespace jaxnorm::cuda {
namespace {

std::atomic<Tier> forced_tier;
std::atomic<Tier> last_tiers[kOpCount];
std::atomic<int64_t> call_counts[kOpCount];

// Asking for a kernel's attributes loads it.
template <typename Kernel>
cudaError_t Load(Kernel kernel) {
  cudaFuncAttributes unused;
  return cudaFuncGetAttributes(&unused, reinterpret_cast<const void*>(kernel));
}

cudaError_t LoadOncePerDevice() {
  thread_local std::set<int> loaded;  // so that no thread waits for another's device
  int ordinal;
  JAXNORM_RETURN_IF_FAILED(cudaGetDevice(&ordinal));
  if (loaded.count(ordinal)) return cudaSuccess;
  for (Type type : {Type::kF32, Type::kBF16, Type::kF16, Type::kF64}) {
    JAXNORM_RETURN_IF_FAILED(Load(MergeMomentsKernel(type)));
    JAXNORM_RETURN_IF_FAILED(Load(MergeSumsKernel(type)));
    for (Form form : {Form::kScalar, Form::kVector, Form::kPlain}) {
      JAXNORM_RETURN_IF_FAILED(Load(RowForwardKernel(type, form)));
      JAXNORM_RETURN_IF_FAILED(Load(RowBackwardKernel(type, form)));
      for (Op kernel : {Op::kForward, Op::kMoments, Op::kApply}) {
        JAXNORM_RETURN_IF_FAILED(Load(ForwardKernel(kernel, type, form)));
      }
      for (Op kernel : {Op::kBackward, Op::kBackwardReduce, Op::kBackwardApply}) {
        JAXNORM_RETURN_IF_FAILED(Load(BackwardKernel(kernel, type, form)));
      }
    }
  }
  loaded.insert(ordinal);
  return cudaSuccess;
}

// In the order of Work::gradient_parts.
std::array<void*, kGradientCount> GradientsOf(const Call& call) {
  if (call.op == Op::kBackward) return {call.dbias, call.dscale, call.dpre_bias};
  return {call.grad_sum, call.grad_dot, call.deviation_sum};
}

Problem ProblemOf(const Call& call) {
  const int itemsize = ItemBytes(call.type);
  const void* like_x[] = {call.x,        call.dx,        call.y,        call.dy,
                          call.residual, call.dresidual, call.dy_addend};
  const auto gradients = GradientsOf(call);
  Problem problem{};
  problem.op = call.op;
  problem.shape = call.shape;
  problem.itemsize = itemsize;
  if (call.dy) problem.dy_itemsize = ItemBytes(call.y_type);
  if (call.residual) problem.residual_itemsize = ItemBytes(call.residual_type);
  problem.aligned = std::none_of(std::begin(like_x), std::end(like_x), BytesToAlign);
  problem.signs = call.signs;
  problem.dy_addend = call.dy_addend;
  problem.gradients = kGradientCount - std::count(gradients.begin(), gradients.end(), nullptr);
  problem.grad_span = call.grad_span;
  problem.workspace_bytes = Workspace(call).bytes;
  return problem;
}

// With dy_addend, the first streaming pass leaves the sum in dresidual, taken back through the
// activation. The second reads that alone.
Call CallOf(const Pass& pass, Call call) {
  if (call.dy_addend && pass.kernel == Op::kBackwardApply) {
    call.dy = std::exchange(call.dresidual, nullptr);
    call.dy_addend = call.signs = nullptr;
    call.activation = Activation::kNone;
  }
  return call;
}

class Launcher {
 public:
  Launcher(const Call& call, cudaStream_t stream) : call_(call), stream_(stream) {}

  cudaError_t Admits(const Plan& plan, const Device& device) const {
    for (const Pass& pass : plan.passes) {
      JAXNORM_RETURN_IF_FAILED(Admit(GridOf(pass), device, stream_));
    }
    return cudaSuccess;
  }

  cudaError_t Run(const Plan& plan) const {
    for (const Pass& pass : plan.passes) {
      Work work = WorkOf(pass);
      JAXNORM_RETURN_IF_FAILED(Start(GridOf(pass), &work, stream_));
      JAXNORM_RETURN_IF_FAILED(RunMerges(pass, work));
    }
    return cudaSuccess;
  }

 private:
  Grid GridOf(const Pass& pass) const {
    const auto find = call_.dy ? BackwardKernel : ForwardKernel;
    const bool plain = pass.tiling.HasRegularLanes() && IsPlain(call_);
    const Form form = pass.tiling.layout.vector == 1 ? Form::kScalar
                      : plain                        ? Form::kPlain
                                                     : Form::kVector;
    return {reinterpret_cast<const void*>(find(pass.kernel, call_.type, form)),
            dim3(pass.tiling.Blocks()), pass.tiling.threads, pass.shared.bytes,
            pass.tiling.cluster};
  }

  char* InWorkspace(int64_t offset) const {
    if (offset == WorkspaceLayout::kAbsent) return nullptr;
    return Workspace(call_).data + offset;
  }

  Work WorkOf(const Pass& pass) const {
    const WorkspaceLayout& layout = pass.workspace;
    char* const statistic_parts = InWorkspace(layout.statistic_parts);
    char* const totals = InWorkspace(layout.statistic_totals);
    Work work{CallOf(pass, call_),
              pass.tiling,
              StrideOf(call_.shape, pass.tiling),
              pass.shared,
              statistic_parts ? statistic_parts : totals,
              totals,
              {}};
    const auto gradients = GradientsOf(call_);
    char* parts = InWorkspace(layout.gradient_parts);
    for (int i = 0; i < kGradientCount; ++i) {
      if (!gradients[i]) continue;
      work.gradient_parts[i] = parts ? parts : gradients[i];
      if (parts) parts += layout.gradient_bytes;
    }
    return work;
  }

  cudaError_t RunMerges(const Pass& pass, const Work& work) const {
    Merges merges(call_);
    // Of a streaming backward's sums, the second pass writes only dpre_bias.
    const bool second_pass = pass.kernel == Op::kBackwardApply;
    const bool has_third = pass.kernel != Op::kBackwardReduce || call_.op != Op::kBackward;
    const Shape& shape = call_.shape;
    if (!second_pass) {
      const int values = pass.kernel == Op::kMoments ? 1 : 2;  // GradSums add as two numbers
      merges.Add(work.statistic_parts, InWorkspace(pass.workspace.statistic_totals),
                 values * StatisticCount(shape), pass.tiling.StatisticParts());
    }
    const auto gradients = GradientsOf(call_);
    for (int i = second_pass ? 2 : 0; i < (has_third ? 3 : 2); ++i) {
      merges.Add(work.gradient_parts[i], gradients[i],
                 shape.samples / call_.grad_span * shape.channels, pass.tiling.GradientParts());
    }
    return merges.Start(stream_);
  }

  const Call& call_;
  const cudaStream_t stream_;
};

// All that decides a call's plan, its kernels, and whether the device takes them.
using PlanKey = std::array<int64_t, 19>;

PlanKey KeyOf(const Call& call, const Problem& problem, Tier forced) {
  // Structured bindings, so that a new field cannot be left out.
  const auto& [op, shape, itemsize, dy, residual, aligned, signs, gradients, span, bytes, addend] =
      problem;
  const auto& [samples, outer, channels, inner, pool, group] = shape;
  // clang-format off
  return {int(op), itemsize, dy, residual, aligned, signs, gradients, span, bytes, addend,
          samples, outer, channels, inner, pool, group,
          int(call.type), IsPlain(call), int(forced)};
  // clang-format on
}

std::string LaunchTiles(const Call& call, cudaStream_t stream, Tier forced, Tier& tier) {
  const Launcher launcher(call, stream);
  const Problem problem = ProblemOf(call);
  const Plan* plan = nullptr;
  const std::string refusal = ChoosePlan(
      KeyOf(call, problem, forced),
      [&](const Device& device) { return PlansFor(problem, device, forced); },
      [&](const Plan& each, const Device& device) { return launcher.Admits(each, device); }, plan);
  if (!plan) return refusal;
  tier = plan->tier;
  return Describe(launcher.Run(*plan));
}

}  // namespace

std::string LoadKernels() { return Describe(LoadOncePerDevice()); }

std::string Launch(const Call& call, cudaStream_t stream) {
  Tier tier = Tier::kNone;
  std::string error =
      (call.rows == Rows::kNo ? LaunchTiles : LaunchRows)(call, stream, forced_tier, tier);
  if (tier == Tier::kNone) return error;
  last_tiers[static_cast<int>(call.op)] = tier;
  ++call_counts[static_cast<int>(call.op)];
  return error;
}

void ForceTier(Tier tier) { forced_tier = tier; }

Tier LastTier(Op op) { return last_tiers[static_cast<int>(op)]; }

int64_t CallCount(Op op) { return call_counts[static_cast<int>(op)]; }

}  // namespace jaxnorm::cuda

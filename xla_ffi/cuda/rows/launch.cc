// Launches a call on rows.
#include <algorithm>
#include <array>

#include "xla_ffi/cuda/driver.h"
#include "xla_ffi/cuda/launch.h"
#include "xla_ffi/cuda/rows/plan.h"

namespace jaxnorm::cuda {
namespace {

RowProblem ProblemOf(const Call& call) {
  const int itemsize = ItemBytes(call.type), real = RealBytes(call.type);
  const void* arrays[] = {call.x,          call.addend,    call.total,    call.y,
                          call.dy,         call.dtotal,    call.dx,       call.residual,
                          call.dresidual,  call.mask,      call.dscale,   call.dbias,
                          call.scale.data, call.bias.data, call.dy_addend};
  // Without an activation, the backward needs nothing that is only added to y.
  const bool adds = call.y || call.activation != Activation::kNone;
  return {call.shape,
          RowSpan(call),
          itemsize,
          call.addend || call.dy_addend ? itemsize : 0,
          call.dy ? ItemBytes(call.y_type) : 0,
          call.dtotal ? itemsize : 0,
          adds && call.residual ? ItemBytes(call.residual_type) : 0,
          call.scale.data ? real : 0,
          adds && call.bias.data ? real : 0,
          call.dscale ? real : 0,
          call.dbias ? real : 0,
          std::none_of(std::begin(arrays), std::end(arrays), BytesToAlign),
          HasPlainRows(call) && TakesStatistics(call.op),
          Workspace(call).bytes};
}

std::array<int64_t, 19> KeyOf(const Call& call, const RowProblem& problem, Tier forced) {
  // Structured bindings, so that a new field cannot be left out.
  const auto& [shape, span, itemsize, addend, dy, dtotal, residual, scale, bias, dscale, dbias,
               aligned, plain, bytes] = problem;
  // clang-format off
  return {shape.samples, shape.outer, shape.channels, shape.group, span, itemsize,
          addend, dy, dtotal, residual, scale, bias, dscale, dbias, aligned, bytes,
          int(call.type), plain, int(forced)};
  // clang-format on
}

Grid GridOf(const Call& call, const RowPlan& plan) {
  const RowTiling& tiling = plan.tiling;
  const Form form = tiling.vector == 1  ? Form::kScalar
                    : plan.in_registers ? Form::kPlain
                                        : Form::kVector;
  const RowKernel kernel = (call.dy ? RowBackwardKernel : RowForwardKernel)(call.type, form);
  return {reinterpret_cast<const void*>(kernel), dim3(tiling.blocks), tiling.threads,
          plan.shared.bytes, tiling.cluster};
}

cudaError_t Run(const Call& call, const RowPlan& plan, cudaStream_t stream) {
  RowWork work{call, plan.tiling, plan.shared, call.dscale, call.dbias};
  const int64_t parts = plan.tiling.parts * call.shape.outer;
  const int64_t results = plan.tiling.spans * call.shape.channels;
  Merges merges(call);
  char* room = Workspace(call).data;
  for (void** sums : {&work.dscale, &work.dbias}) {
    if (!*sums || parts == 1) continue;
    merges.Add(room, *sums, results, parts);
    *sums = room;
    room += parts * results * RealBytes(call.type);
  }
  JAXNORM_RETURN_IF_FAILED(Start(GridOf(call, plan), &work, stream));
  return merges.Start(stream);
}

}  // namespace

std::string LaunchRows(const Call& call, cudaStream_t stream, Tier forced, Tier& tier) {
  const RowProblem problem = ProblemOf(call);
  const RowPlan* plan = nullptr;
  const std::string refusal = ChoosePlan(
      KeyOf(call, problem, forced),
      [&](const Device& device) { return RowPlansFor(problem, device, forced); },
      [&](const RowPlan& each, const Device& device) {
        return Admit(GridOf(call, each), device, stream);
      },
      plan);
  if (!plan) return refusal;
  tier = plan->tier;
  return Describe(Run(call, *plan, stream));
}

}  // namespace jaxnorm::cuda

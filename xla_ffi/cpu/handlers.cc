#include "xla_ffi/cpu/handlers.h"

#include <new>

#include "xla_ffi/cpu/instruction_sets.h"
#include "xla_ffi/cpu/run.h"

namespace jaxnorm::cpu {
namespace {

ffi::Error Handle(Op op, ffi::RemainingArgs args, ffi::RemainingRets rets,
                  const ffi::Dictionary& attributes, ffi::ThreadPool& pool) {
  const ffi::ErrorOr<Call> call = Decode(op, args, rets, attributes);
  if (call.has_error()) return call.error();
  if (call->dy_addend) {
    return Failure(op, ffi::ErrorCode::kInvalidArgument, "only the CUDA kernels take dy_addend");
  }
  const InstructionSet& set = ActiveInstructionSet();
  try {
    const Workers workers(std::max<int64_t>(pool.num_threads(), 1),
                          [&](std::function<void()> task) { pool.Schedule(std::move(task)); });
    if (call->rows == Rows::kNo) {
      Run(*call, *set.passes, workers);
    } else {
      RunRows(*call, set.rows, workers);
    }
  } catch (const std::bad_alloc&) {
    return Failure(op, ffi::ErrorCode::kResourceExhausted, "no memory for the partial sums");
  }
  return ffi::Error::Success();
}

template <Op kOp>
XLA_FFI_Error* Handler(XLA_FFI_CallFrame* frame) {
  static auto* handler =
      BindCall()
          .Ctx<ffi::ThreadPool>()
          .To([](ffi::RemainingArgs args, ffi::RemainingRets rets, ffi::Dictionary attributes,
                 ffi::ThreadPool pool) { return Handle(kOp, args, rets, attributes, pool); })
          .release();
  return handler->Call(frame);
}

}  // namespace

XLA_FFI_Handler* HandlerOf(Op op) {
  static constexpr XLA_FFI_Handler* kHandlers[kOpCount] = {
      Handler<Op::kForward>, Handler<Op::kBackward>,       Handler<Op::kMoments>,
      Handler<Op::kApply>,   Handler<Op::kBackwardReduce>, Handler<Op::kBackwardApply>};
  return kHandlers[static_cast<int>(op)];
}

}  // namespace jaxnorm::cpu

// Checks what XLA hands to a handler and turns it into a Call.
#pragma once

#include <string>

#include "xla/ffi/api/ffi.h"
#include "xla_ffi/call.h"

namespace jaxnorm {

namespace ffi = xla::ffi;

// In the order of jaxnorm/_core/roles.py. Exported programs hold these numbers.
// clang-format off
enum Role {
  kX, kY, kDy, kDx, kResidual, kDresidual, kSigns, kMask, kScale, kBias, kPreBias,
  kCount, kMean, kVar, kMeanError, kDmean, kDvar, kDscale, kDbias, kDpreBias,
  kGradSum, kGradDot, kDeviationSum, kWorkspace, kDyAddend, kAddend, kTotal, kDtotal, kRoleCount
};
// clang-format on

// "forward", "backward_reduce", ...: the FFI target is this behind "jaxnorm_".
const char* OpName(Op op);

// An error whose message names the operation.
ffi::Error Failure(Op op, ffi::ErrorCode code, const std::string& why);

ffi::ErrorOr<Call> Decode(Op op, ffi::RemainingArgs args, ffi::RemainingRets rets,
                          const ffi::Dictionary& attributes);

// The start of every handler's binding; a platform appends its context.
inline auto BindCall() { return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs(); }

}  // namespace jaxnorm

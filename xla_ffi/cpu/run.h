// The CPU kernels' entry points, free of XLA.
#pragma once

#include "xla_ffi/call.h"
#include "xla_ffi/cpu/passes.h"
#include "xla_ffi/cpu/rows/task.h"
#include "xla_ffi/cpu/workers.h"

namespace jaxnorm::cpu {

// Both may throw std::bad_alloc.
void Run(const Call& call, const PassTable& table, const Workers& workers);
void RunRows(const Call& call, RowKernel kernel, const Workers& workers);

}  // namespace jaxnorm::cpu

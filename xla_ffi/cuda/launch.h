// Runs a checked call on a stream. It allocates nothing on the device and never waits for it.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "xla_ffi/call.h"
#include "xla_ffi/cuda/plan.h"

namespace jaxnorm::cuda {

// Loads every kernel onto the current device. Empty if that worked, else what went wrong.
// CUDA would load each at its first launch, and a load may wait for the device while it holds a
// lock of the driver. Beside a collective that waits for another thread's device, that can hang.
std::string LoadKernels();

// Empty if the kernels were launched, else what went wrong.
std::string Launch(const Call& call, cudaStream_t stream);

// The part of Launch for calls on rows. It sets the tier once it has a plan.
std::string LaunchRows(const Call& call, cudaStream_t stream, Tier forced, Tier& tier);

// For tests and benchmarks: every later call in the process tries this tier first. kNone ends that.
void ForceTier(Tier tier);

// The tier of the latest call of this operation, on any device.
Tier LastTier(Op op);

// How often this operation has been launched. Replaying a CUDA graph does not count.
int64_t CallCount(Op op);

}  // namespace jaxnorm::cuda

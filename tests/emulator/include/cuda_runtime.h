// Stands in for the device side of CUDA. The host API's declarations are the toolkit's own.
#pragma once

#include <cuda_runtime_api.h>
#include <math.h>

#include "tests/emulator/intrinsics.h"
#include "tests/emulator/settings.h"

#undef __global__
#undef __device__
#undef __forceinline__
#undef __grid_constant__
#undef __launch_bounds__
#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

#define threadIdx (::emulator::current->thread_index)
#define blockIdx (::emulator::current->block_index)
#define blockDim (::emulator::current->block_size)
#define gridDim (::emulator::current->grid_size)

#define __syncthreads() ::emulator::SyncBlock(EMULATOR_SITE)
#define __shfl_xor_sync(...) ::emulator::ShuffleXor(__VA_ARGS__, EMULATOR_SITE)
#define __clz(value) __builtin_clz(value)
#define rsqrtf(value) (1 / sqrtf(value))
#define __expf(value) expf(value)
#define __saturatef(value) fminf(fmaxf(value, 0.0f), 1.0f)
#define __fdividef(a, b) ((a) / (b))

#define JAXNORM_ARCHITECTURE (::emulator::settings.architecture)
#define JAXNORM_DYNAMIC_SHARED(name) unsigned char* const name = ::emulator::current->shared
#define JAXNORM_GLOBAL_ACCESS(address, bytes) ::emulator::AccessGlobal(address, bytes)

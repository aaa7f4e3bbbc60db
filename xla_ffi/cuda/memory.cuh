// Element types, and every access that the kernels make to global memory.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline_primitives.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "xla_ffi/cuda/kernels.h"

#define JAXNORM_DEVICE __device__ __forceinline__

// The hooks of the test emulator, which defines them first.
#ifndef JAXNORM_DYNAMIC_SHARED
#define JAXNORM_DYNAMIC_SHARED(name) extern __shared__ __align__(16) unsigned char name[]
#define JAXNORM_GLOBAL_ACCESS(address, bytes)
#ifdef __CUDA_ARCH__
#define JAXNORM_ARCHITECTURE (__CUDA_ARCH__ / 10)
#else
#define JAXNORM_ARCHITECTURE 0
#endif
#endif

namespace jaxnorm::cuda {

// The type of all arithmetic on elements of type T.
template <typename T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

// All that a kernel is compiled for.
template <typename T, Form kForm>
struct Flavor {
  using Element = T;
  using Value = Real<T>;
  static constexpr int kLanes = kForm == Form::kScalar ? 1 : MostLanes(sizeof(T));
  static constexpr bool kPlain = kForm == Form::kPlain;
};

template <typename T, typename Choose>
auto ChooseForm(Form form, Choose choose) {
  if constexpr (MostLanes(sizeof(T)) > 1) {
    if (form == Form::kPlain) return choose(Flavor<T, Form::kPlain>{});
    if (form == Form::kVector) return choose(Flavor<T, Form::kVector>{});
  }
  return choose(Flavor<T, Form::kScalar>{});
}

// Returns choose(Flavor).
template <typename Choose>
auto ChooseKernel(Type type, Form form, Choose choose) {
  if (type == Type::kBF16) return ChooseForm<__nv_bfloat16>(form, choose);
  if (type == Type::kF16) return ChooseForm<__half>(form, choose);
  if (type == Type::kF32) return ChooseForm<float>(form, choose);
  return ChooseForm<double>(form, choose);
}

template <typename T>
JAXNORM_DEVICE T* Shared(int offset) {
  JAXNORM_DYNAMIC_SHARED(shared_memory);
  return reinterpret_cast<T*>(shared_memory + offset);
}

template <typename T>
JAXNORM_DEVICE T Read(const void* array, int64_t index) {
  const T* address = static_cast<const T*>(array) + index;
  JAXNORM_GLOBAL_ACCESS(address, sizeof(T));
  return *address;
}

template <typename T>
JAXNORM_DEVICE void Write(void* array, int64_t index, T value) {
  T* address = static_cast<T*>(array) + index;
  JAXNORM_GLOBAL_ACCESS(address, sizeof(T));
#ifdef __CUDA_ARCH__
  // Left to itself, nvcc splits some of these into four stores.
  if constexpr (std::is_same_v<T, uint4>) {
    asm volatile(
        "st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(address)),
        "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
        : "memory");
    return;
  }
#endif
  *address = value;
}

template <typename To, typename From>
JAXNORM_DEVICE To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// V elements of type T, as the chunks that single instructions move. There are two chunks only
// for float32 beside a half x.
template <typename T, int V>
struct Vector {
  static constexpr int kBytes = sizeof(T) * V;
  static constexpr int kChunks = (kBytes + kVectorBytes - 1) / kVectorBytes;
  using Chunk = std::conditional_t<
      (kBytes >= 16), uint4,
      std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, uint16_t>>>;
  Chunk chunks[kChunks];
};

template <typename T, int N>
struct Array {
  T items[N];
  JAXNORM_DEVICE T& operator[](int index) { return items[index]; }
  JAXNORM_DEVICE const T& operator[](int index) const { return items[index]; }
};

template <typename R, typename T, int V>
JAXNORM_DEVICE Array<R, V> Unpack(const Vector<T, V>& vector) {
  Array<R, V> values;
  if constexpr (std::is_same_v<T, __nv_bfloat16> && V > 1) {
    const auto words = BitCast<Array<uint32_t, V / 2>>(vector);
#pragma unroll
    for (int k = 0; k < V; ++k) {
      values[k] = BitCast<float>(k % 2 ? words[k / 2] & 0xffff0000u : words[k / 2] << 16);
    }
  } else {
    const auto elements = BitCast<Array<T, V>>(vector);
#pragma unroll
    for (int k = 0; k < V; ++k) values[k] = static_cast<R>(elements[k]);
  }
  return values;
}

template <typename T, typename R, int V>
JAXNORM_DEVICE Vector<T, V> Pack(const Array<R, V>& values) {
  if constexpr (sizeof(T) == 2 && V > 1) {  // one instruction rounds two
    Array<uint32_t, V / 2> words;
#pragma unroll
    for (int k = 0; k < V; k += 2) {
      if constexpr (std::is_same_v<T, __half>) {
        words[k / 2] = BitCast<uint32_t>(__floats2half2_rn(values[k], values[k + 1]));
      } else {
        words[k / 2] = BitCast<uint32_t>(__floats2bfloat162_rn(values[k], values[k + 1]));
      }
    }
    return BitCast<Vector<T, V>>(words);
  } else {
    Array<T, V> elements;
#pragma unroll
    for (int k = 0; k < V; ++k) elements[k] = static_cast<T>(values[k]);
    return BitCast<Vector<T, V>>(elements);
  }
}

// Rounds `values` to T, or to float if `is_f32`, and stores them from element `offset` on.
template <typename T, typename R, int V>
JAXNORM_DEVICE void Store(void* array, bool is_f32, int64_t offset, const Array<R, V>& values) {
  if constexpr (!std::is_same_v<T, float>) {
    if (is_f32) return Store<float>(array, false, offset, values);
  }
  const Vector<T, V> vector = Pack<T>(values);
#pragma unroll
  for (int i = 0; i < vector.kChunks; ++i) {
    Write(static_cast<T*>(array) + offset, i, vector.chunks[i]);
  }
}

// A thread's own chunk in a slot of shared memory; neighbouring threads' chunks are adjacent.
template <typename T, int V>
JAXNORM_DEVICE auto* SlotChunk(int region, int slot, int chunk) {
  using Chunk = typename Vector<T, V>::Chunk;
  return Shared<Chunk>(region) +
         ((slot * Vector<T, V>::kChunks + chunk) * blockDim.x + threadIdx.x);
}

// Starts copying a vector into a slot. It has arrived once its batch has been waited for.
template <typename T, int V>
JAXNORM_DEVICE void Fetch(const void* array, bool is_f32, int64_t offset, int region, int slot) {
  if constexpr (!std::is_same_v<T, float>) {
    if (is_f32) return Fetch<float, V>(array, false, offset, region, slot);
  }
  using Chunk = typename Vector<T, V>::Chunk;
  const auto* source = reinterpret_cast<const Chunk*>(static_cast<const T*>(array) + offset);
#pragma unroll
  for (int i = 0; i < Vector<T, V>::kChunks; ++i) {
    JAXNORM_GLOBAL_ACCESS(source + i, sizeof(Chunk));
    __pipeline_memcpy_async(SlotChunk<T, V>(region, slot, i), source + i, sizeof(Chunk));
  }
}

// Calls use(i, load(i)) for each i below N, with all the loads first, so that they are in flight
// together. No load may be conditional, or the compiler pairs each with its use again.
template <int N, typename Load, typename Use>
JAXNORM_DEVICE void LoadTogether(Load load, Use use) {
  Array<decltype(load(0)), N> loaded;
#pragma unroll
  for (int i = 0; i < N; ++i) loaded[i] = load(i);
#pragma unroll
  for (int i = 0; i < N; ++i) use(i, loaded[i]);
}

// Where a vector lies in its array, and the slot that it goes to.
struct Transfer {
  int64_t offset;
  int slot;
};

// Copies vectors into their slots, and waits for them.
template <typename T, int V, int N>
JAXNORM_DEVICE void FetchBatch(const void* array, bool is_f32, const Array<Transfer, N>& batch,
                               int region) {
  if constexpr (!std::is_same_v<T, float>) {
    if (is_f32) return FetchBatch<float, V>(array, false, batch, region);
  }
  using Chunk = typename Vector<T, V>::Chunk;
#pragma unroll 1
  for (int chunk = 0; chunk < Vector<T, V>::kChunks; ++chunk) {
    LoadTogether<N>(
        [&](int i) { return Read<Chunk>(static_cast<const T*>(array) + batch[i].offset, chunk); },
        [&](int i, Chunk loaded) { *SlotChunk<T, V>(region, batch[i].slot, chunk) = loaded; });
  }
}

template <typename T, int V, typename R = Real<T>>
JAXNORM_DEVICE Array<R, V> Fetched(bool is_f32, int region, int slot) {
  if constexpr (!std::is_same_v<T, float>) {
    if (is_f32) return Fetched<float, V, R>(false, region, slot);
  }
  Vector<T, V> vector;
#pragma unroll
  for (int i = 0; i < vector.kChunks; ++i) vector.chunks[i] = *SlotChunk<T, V>(region, slot, i);
  return Unpack<R>(vector);
}

// Rounds `values` to T, and puts them where Fetched finds them.
template <typename T, typename R, int V>
JAXNORM_DEVICE void Keep(int region, int slot, const Array<R, V>& values) {
  static_assert(Vector<T, V>::kChunks == 1);
  *SlotChunk<T, V>(region, slot, 0) = Pack<T>(values).chunks[0];
}

}  // namespace jaxnorm::cuda

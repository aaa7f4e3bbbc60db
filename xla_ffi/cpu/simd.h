// Vectors of the instruction set that this file is built for, and their loads and stores.
//
// Like all code that passes.cc includes it has internal linkage. Otherwise the linker could hand
// one set's copy to another.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __SSE2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "xla_ffi/cpu/passes.h"

#define JAXNORM_LAMBDA __attribute__((always_inline))

namespace jaxnorm::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

// Each copy of the passes adds to the build time. So an x86 processor without AVX2 gets one for all
// calls, and float64 one for each activation. The usual calls of the other types get their own.
#if defined(__x86_64__) && !defined(__AVX2__)
constexpr bool kHasOneCopy = true;
#else
constexpr bool kHasOneCopy = false;
#endif
template <typename X>
constexpr bool kSpecializes = !kHasOneCopy && sizeof(X) < 8;

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// The type in which data stored as X is worked on.
template <typename X>
using Arithmetic = std::conditional_t<std::is_same_v<X, double>, double, float>;

template <typename A>
constexpr int kWidth = kVectorBytes / sizeof(A);

template <typename T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * kCount)));
};
// As many T as a register holds A.
template <typename T, typename A = T>
using Vec = typename VectorOf<T, kWidth<A>>::Type;
// What comparing vectors of A gives: all ones or zero in each lane.
template <typename A>
using Flags = decltype(Vec<A>{} < Vec<A>{});

template <typename To, typename From>
JAXNORM_INLINE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <typename A>
JAXNORM_INLINE Vec<A> Splat(A value) {
  return value - Vec<A>{};
}

template <typename A>
JAXNORM_INLINE Flags<A> LaneNumbers() {
  Flags<A> numbers{};
  for (int i = 0; i < kWidth<A>; ++i) numbers[i] = i;
  return numbers;
}

template <typename A, int kCount = kWidth<A>>
JAXNORM_INLINE A SumLanes(typename VectorOf<A, kCount>::Type vector) {
  if constexpr (kCount == 2) {
    return vector[0] + vector[1];
  } else {
    typename VectorOf<A, kCount / 2>::Type halves[2];
    memcpy(halves, &vector, sizeof vector);
    return SumLanes<A, kCount / 2>(halves[0] + halves[1]);
  }
}

template <typename A, int... kLanes>
JAXNORM_INLINE Vec<A> SumPairs(Vec<A> a, Vec<A> b, std::integer_sequence<int, kLanes...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, 2 * kLanes...) +
         __builtin_shufflevector(a, b, 2 * kLanes + 1 ...);
#else
  return __builtin_shuffle(a, b, Flags<A>{2 * kLanes...}) +
         __builtin_shuffle(a, b, Flags<A>{2 * kLanes + 1 ...});
#endif
}

// The sums of a's neighbouring lanes, two by two, and then of b's.
template <typename A>
JAXNORM_INLINE Vec<A> SumPairs(Vec<A> a, Vec<A> b) {
  return SumPairs<A>(a, b, std::make_integer_sequence<int, kWidth<A>>{});
}

// Lane i gets lane sources[i].
template <typename A>
JAXNORM_INLINE Vec<A> Permute(Vec<A> values, Flags<A> sources) {
#if defined(__AVX512F__)
  if constexpr (sizeof(A) == 4) {
    return _mm512_maskz_permutexvar_ps(0xffff, BitCast<__m512i>(sources), values);
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(A) == 4) return _mm256_permutevar8x32_ps(values, BitCast<__m256i>(sources));
#endif
  Vec<A> result{};
  for (int i = 0; i < kWidth<A>; ++i) result[i] = values[sources[i]];
  return result;
}

template <typename A>
JAXNORM_INLINE Vec<A> SquareRoots(Vec<A> values) {
#if defined(__AVX512F__)
  if constexpr (sizeof(A) == 4) return _mm512_maskz_sqrt_ps(0xffff, values);
#elif defined(__AVX2__)
  if constexpr (sizeof(A) == 4) return _mm256_sqrt_ps(values);
#elif defined(__aarch64__)
  if constexpr (sizeof(A) == 4) return vsqrtq_f32(values);
#endif
  for (int i = 0; i < kWidth<A>; ++i) values[i] = SquareRoot(A(values[i]));
  return values;
}

// How many lanes an access covers is either Full, which costs nothing, or an int.
struct Full {};
template <typename Count>
constexpr bool kIsFull = std::is_same_v<Count, Full>;

// Calls body(offset, count) for the vectors that cover `size` elements.
template <typename A, typename Body>
JAXNORM_INLINE void ForEachVector(int64_t size, Body body) {
  int64_t offset = 0;
  for (; offset + kWidth<A> <= size; offset += kWidth<A>) body(offset, Full{});
  if (offset < size) body(offset, static_cast<int>(size - offset));
}

// Calls body(offset, count, whether to stream) for the vectors that cover a run of results.
template <typename X, typename Body>
JAXNORM_INLINE void ForEachResult(int64_t start, int64_t size, Stores stores, Body body) {
  constexpr int64_t kLine = 64 / sizeof(X);
  for (int64_t done = 0, part = size; done < size; done += part) {
    bool stream = stores == Stores::kStreamed;
    if (stores == Stores::kWholeLinesStreamed) {
      const int64_t left = size - done, head = -(start + done) & (kLine - 1);
      stream = !head && left >= kLine;
      part = stream ? left / kLine * kLine : head && head < left ? head : left;
    }
    ForEachVector<Arithmetic<X>>(part, [&](int64_t offset, auto count)
                                           JAXNORM_LAMBDA { body(done + offset, count, stream); });
  }
}

// These two keep a NaN in `value`. With a constant limit, GCC makes two instructions of the generic
// form.
template <typename A>
JAXNORM_INLINE Vec<A> AtLeast(Vec<A> value, A limit) {
#if defined(__AVX512F__)
  if constexpr (sizeof(A) == 4) return _mm512_maskz_max_ps(0xffff, Splat(limit), value);
#elif defined(__AVX2__)
  if constexpr (sizeof(A) == 4) return _mm256_max_ps(Splat(limit), value);
#elif defined(__aarch64__)
  if constexpr (sizeof(A) == 4) return vmaxq_f32(Splat(limit), value);
#endif
  return value < limit ? Splat(limit) : value;
}

template <typename A>
JAXNORM_INLINE Vec<A> AtMost(Vec<A> value, A limit) {
#if defined(__AVX512F__)
  if constexpr (sizeof(A) == 4) return _mm512_maskz_min_ps(0xffff, Splat(limit), value);
#elif defined(__AVX2__)
  if constexpr (sizeof(A) == 4) return _mm256_min_ps(Splat(limit), value);
#elif defined(__aarch64__)
  if constexpr (sizeof(A) == 4) return vminq_f32(Splat(limit), value);
#endif
  return value > limit ? Splat(limit) : value;
}

// Copies no byte beyond `bytes`, which is less than a vector's.
JAXNORM_INLINE void CopyPart(void* to, const void* from, int bytes) {
  auto* target = static_cast<char*>(to);
  auto* source = static_cast<const char*>(from);
  // Fixed sizes, since a call to memcpy would spill every vector register.
#pragma GCC unroll 8
  for (int piece = kVectorBytes / 2; piece; piece /= 2) {
    if (!(bytes & piece)) continue;
    memcpy(target, source, piece);
    target += piece, source += piece;
  }
}

// Lanes beyond the count read as zero.
template <typename V, typename T, typename Count>
JAXNORM_INLINE V LoadRaw(const T* from, [[maybe_unused]] Count count) {
  V vector{};
  if constexpr (kIsFull<Count>) {
    memcpy(&vector, from, sizeof vector);
  } else {
#ifdef __AVX512F__
    const uint64_t bytes = (uint64_t{1} << count * sizeof(T)) - 1;
    if constexpr (sizeof(V) == 32) return BitCast<V>(_mm256_maskz_loadu_epi8(bytes, from));
    const __m512i part = _mm512_maskz_loadu_epi8(bytes, from);
    memcpy(&vector, &part, sizeof vector);
#else
#ifdef __AVX2__
    // Reading a vector back from several small stores stalls, so load whole words under a mask.
    if constexpr (sizeof(T) > 1) {
      const auto wanted = LaneNumbers<float>() < static_cast<int>(count * sizeof(T) / 4);
      const __m256i words = _mm256_maskload_epi32((const int*)from, BitCast<__m256i>(wanted));
      memcpy(&vector, &words, sizeof vector);
      if constexpr (sizeof(T) == 2) {  // the last one may be half a word
        const auto is_last = V{1, 2, 3, 4, 5, 6, 7, 8} == static_cast<uint16_t>(count);
        vector = is_last ? V{} + from[count - 1].bits : vector;
      }
      return vector;
    }
#endif
    char part[kVectorBytes] = {};
    CopyPart(part, from, count * sizeof(T));
    memcpy(&vector, part, sizeof vector);
#endif
  }
  return vector;
}

// Returns false if this processor has no store of V that bypasses the cache.
template <typename V>
JAXNORM_INLINE bool StreamRaw([[maybe_unused]] void* to, [[maybe_unused]] V vector) {
#ifdef __AVX2__
  if constexpr (sizeof(V) == 16) _mm_stream_si128((__m128i*)to, BitCast<__m128i>(vector));
  if constexpr (sizeof(V) == 32) _mm256_stream_si256((__m256i*)to, BitCast<__m256i>(vector));
#ifdef __AVX512F__
  if constexpr (sizeof(V) == 64) _mm512_stream_si512((__m512i*)to, BitCast<__m512i>(vector));
#endif
  return true;
#else
  return false;
#endif
}

// Streamed stores are weakly ordered: this puts them before whatever announces the result.
JAXNORM_INLINE void FinishStreaming([[maybe_unused]] Stores stores) {
#ifdef __AVX2__
  if (stores != Stores::kCached) _mm_sfence();
#endif
}

template <typename V, typename T, typename Count>
JAXNORM_INLINE void StoreRaw(T* to, V vector, [[maybe_unused]] Count count, bool stream) {
  if constexpr (kIsFull<Count>) {
    if (!(stream && StreamRaw(to, vector))) memcpy(static_cast<void*>(to), &vector, sizeof vector);
  } else {
#ifdef __AVX512F__
    // At V's own width: widening it would go through the stack, and stall.
    const uint64_t bytes = (uint64_t{1} << count * sizeof(T)) - 1;
    if constexpr (sizeof(V) == 64) {
      _mm512_mask_storeu_epi8(to, bytes, BitCast<__m512i>(vector));
    } else {
      _mm256_mask_storeu_epi8(to, bytes, BitCast<__m256i>(vector));
    }
#else
    char part[kVectorBytes] = {};
    memcpy(part, &vector, sizeof vector);
    CopyPart(to, part, count * sizeof(T));
#endif
  }
}

// The element may lie past the array's end.
template <typename T>
JAXNORM_INLINE void Prefetch(const T* array, int64_t i) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(array) + i * sizeof(T)));
}

// Bit i is lane i's flag.
template <typename A>
JAXNORM_INLINE uint32_t ToBits(Flags<A> flags) {
#if defined(__AVX512F__)
  if constexpr (sizeof(A) == 4) return _mm512_movepi32_mask(BitCast<__m512i>(flags));
#elif defined(__AVX2__)
  if constexpr (sizeof(A) == 4) return _mm256_movemask_ps(BitCast<__m256>(flags));
#elif defined(__aarch64__)
  if constexpr (sizeof(A) == 4)
    return vaddvq_u32(BitCast<uint32x4_t>(flags & (1 << LaneNumbers<A>())));
#endif
  uint32_t bits = 0;
  for (int i = 0; i < kWidth<A>; ++i) bits |= flags[i] & (1 << i);
  return bits;
}

template <typename A>
JAXNORM_INLINE Flags<A> FromBits(uint32_t bits) {
  return ((1 << LaneNumbers<A>()) & static_cast<int32_t>(bits)) != 0;
}

}  // namespace
}  // namespace jaxnorm::cpu

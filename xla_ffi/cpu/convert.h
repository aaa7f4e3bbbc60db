// Loads and stores that convert between the stored type and the arithmetic one.
#pragma once

#include "xla_ffi/cpu/simd.h"

namespace jaxnorm::cpu {
namespace {

using Floats = Vec<float>;
using Words = Vec<uint32_t>;
using Halves = Vec<uint16_t, float>;

#if defined(__AVX512F__)
// Shuffles of 16-bit lanes, given two to a word.
JAXNORM_INLINE Words ToHighHalves(Halves halves) {
  const auto sources = BitCast<__m512i>(LaneNumbers<float>() << 16);
  const __m512i wide = _mm512_castsi256_si512(BitCast<__m256i>(halves));
  return BitCast<Words>(_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, sources, wide));
}

JAXNORM_INLINE Halves HighHalves(Words words) {
  const auto sources = BitCast<__m512i>(LaneNumbers<float>() * 0x40004 + 0x30001);
  const __m512i gathered = _mm512_permutexvar_epi16(sources, BitCast<__m512i>(words));
  Halves halves;
  memcpy(&halves, &gathered, sizeof halves);
  return halves;
}
#elif defined(__AVX2__)
// Shuffles of bytes within each half of the register; a source of 0x80 gives zero.
JAXNORM_INLINE Words ToHighHalves(Halves halves) {
  const auto sources = BitCast<__m256i>(LaneNumbers<float>() * 0x2020000 + 0x1008080);
  const __m256i twice = _mm256_broadcastsi128_si256(BitCast<__m128i>(halves));
  return BitCast<Words>(_mm256_shuffle_epi8(twice, sources));
}

JAXNORM_INLINE Halves HighHalves(Words words) {
  const __m256i sources = _mm256_set1_epi64x(0x0f0e0b0a07060302);
  const __m256i twice = _mm256_shuffle_epi8(BitCast<__m256i>(words), sources);
  return BitCast<Halves>(_mm256_castsi256_si128(_mm256_permute4x64_epi64(twice, 0b1000)));
}
#elif defined(__aarch64__)
JAXNORM_INLINE Words ToHighHalves(Halves halves) {
  return BitCast<Words>(vshll_n_u16(BitCast<uint16x4_t>(halves), 16));
}

JAXNORM_INLINE Halves HighHalves(Words words) {
  return BitCast<Halves>(vshrn_n_u32(BitCast<uint32x4_t>(words), 16));
}
#else
JAXNORM_INLINE Words ToHighHalves(Halves halves) {
  return __builtin_convertvector(halves, Words) << 16;
}

JAXNORM_INLINE Halves HighHalves(Words words) {
  return __builtin_convertvector(words >> 16, Halves);
}
#endif

JAXNORM_INLINE Floats FromBFloat16(Halves halves) { return BitCast<Floats>(ToHighHalves(halves)); }

// Rounds to the nearest, ties to even. A NaN is cut instead, lest its payload carry into its sign;
// arithmetic leaves it quiet, so its high half is a NaN too.
JAXNORM_INLINE Halves ToBFloat16(Floats values) {
#ifdef __AVX512F__
  // Asking for each vector costs little, and another copy of the passes would lengthen the build.
  // The instruction flushes subnormals, as XLA's arithmetic has done already.
  if (__builtin_expect(!!__builtin_cpu_supports("avx512bf16"), 1)) {
    Halves halves;
    asm volatile("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(values));  // never ahead of the test
    return halves;
  }
#endif
  const Words bits = BitCast<Words>(values);
  Words is_number = BitCast<Words>(values == values);
#if defined(__AVX2__) && !defined(__AVX512F__)
  asm("" : "+x"(is_number));  // or the compiler makes a select of it, which takes thrice as long
#endif
  return HighHalves(bits + ((0x7fff + (bits >> 16 & 1)) & is_number));
}

// The exponents' biases differ by this much.
[[maybe_unused]] constexpr uint32_t kRebias = (127 - 15) << 23;

JAXNORM_INLINE Floats FromFloat16(Halves halves) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, BitCast<__m256i>(halves));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(BitCast<__m128i>(halves));
#elif defined(__aarch64__)
  return vcvt_f32_f16(BitCast<float16x4_t>(halves));
#else
  const Words bits = __builtin_convertvector(halves, Words);
  const auto size = BitCast<Vec<int32_t>>(bits & 0x7fff);
  const Words normal = BitCast<Words>(size << 13) + kRebias;
  // By way of an integer, because XLA has the processor read subnormal floats as zero.
  const Words subnormal = BitCast<Words>(__builtin_convertvector(size, Floats) * 0x1p-24f);
  const Words result = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal + kRebias;
  return BitCast<Floats>(result | (bits & 0x8000) << 16);
#endif
}

JAXNORM_INLINE Halves ToFloat16(Floats values) {
#if defined(__AVX512F__)
  return BitCast<Halves>(_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return BitCast<Halves>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  return BitCast<Halves>(vcvt_f16_f32(values));
#else
  const Words bits = BitCast<Words>(values) & 0x7fffffff;
  const Floats size = BitCast<Floats>(bits);
  const Words normal = (bits - kRebias + 0xfff + (bits >> 13 & 1)) >> 13;
  // Floats from 0.5 are spaced as subnormal halves are, so the addition does the rounding.
  const Words subnormal = BitCast<Words>(size + 0.5f) - BitCast<uint32_t>(0.5f);
  const Words beyond = size == size ? Words{} + 0x7c00 : Words{} + 0x7e00;
  const Words result = size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : beyond;
  return __builtin_convertvector(result | (BitCast<Words>(values) >> 16 & 0x8000), Halves);
#endif
}

template <typename A, typename T, typename Count = Full>
JAXNORM_INLINE Vec<A> Load(const T* from, Count count = {}) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return FromBFloat16(LoadRaw<Halves>(from, count));
  } else if constexpr (std::is_same_v<T, Float16>) {
    return FromFloat16(LoadRaw<Halves>(from, count));
  } else {
    return __builtin_convertvector((LoadRaw<Vec<T, A>>(from, count)), Vec<A>);
  }
}

template <typename A, typename T, typename Count = Full>
JAXNORM_INLINE void Store(T* to, Vec<A> values, Count count = {}, bool stream = false) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    StoreRaw(to, ToBFloat16(values), count, stream);
  } else if constexpr (std::is_same_v<T, Float16>) {
    StoreRaw(to, ToFloat16(values), count, stream);
  } else {
    using Stored = Vec<T, A>;
    StoreRaw(to, __builtin_convertvector(values, Stored), count, stream);
  }
}

// For values that T holds exactly.
template <typename A, typename T, typename Count>
JAXNORM_INLINE void StoreExact(T* to, Vec<A> values, Count count, bool stream) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    StoreRaw(to, HighHalves(BitCast<Words>(values)), count, stream);
  } else {
    Store<A>(to, values, count, stream);
  }
}

// Also returns what it stored.
template <typename A, typename T, typename Count>
JAXNORM_INLINE Vec<A> StoreRounded(T* to, Vec<A> values, Count count, bool stream) {
  if constexpr (sizeof(T) == 2) {
    constexpr bool kBrain = std::is_same_v<T, BFloat16>;
    const Halves halves = kBrain ? ToBFloat16(values) : ToFloat16(values);
    StoreRaw(to, halves, count, stream);
    return kBrain ? FromBFloat16(halves) : FromFloat16(halves);
  } else {
    Store<A>(to, values, count, stream);
    return values;
  }
}

// True where a byte of the mask is not zero.
template <typename A, typename Count>
JAXNORM_INLINE Flags<A> LoadFlags(const uint8_t* from, Count count) {
  const auto bytes = LoadRaw<Vec<uint8_t, A>>(from, count);
  // In two steps, since GCC widens fourfold one lane at a time.
  using Shorts = Vec<uint16_t, A>;
  return __builtin_convertvector(__builtin_convertvector(bytes, Shorts), Flags<A>) != 0;
}

}  // namespace
}  // namespace jaxnorm::cpu

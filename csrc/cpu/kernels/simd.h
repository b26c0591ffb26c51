// A vector of floats as wide as the instruction set being compiled, on the compiler's own vector
// types. This is the only file that knows the sets apart: every kernel is written once.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#include "flatshard/tensor.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace flatshard::cpu::FLATSHARD_ISA {

#if defined(__AVX512F__)
inline constexpr int64_t kLanes = 16;
#elif defined(__AVX2__)
inline constexpr int64_t kLanes = 8;
#else
inline constexpr int64_t kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfBits = uint16_t __attribute__((vector_size(2 * kLanes)));

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

inline Vec splat(float value) { return value - Vec{}; }

// 0, 1, 2, ...
inline Vec lane_numbers() {
  Vec numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = static_cast<float>(lane);
  return numbers;
}

// a b + c
inline Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

inline Vec max(Vec a, Vec b) { return a > b ? a : b; }

inline Vec sqrt(Vec x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xFFFF, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
#endif
}

inline float sum_of_lanes(Vec x) {
#pragma GCC unroll 4
  for (int64_t half = kLanes / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (int64_t lane = 0; lane < half; ++lane) x[lane] += x[lane + half];
  }
  return x[0];
}

inline float max_of_lanes(Vec x) {
  float largest = x[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = x[lane] > largest ? x[lane] : largest;
  return largest;
}

// Within 2 ulp. It is 0 below -87, stops rising at 88, and keeps a NaN.
inline Vec exp(Vec x) {
  const auto vanishes = x < -87.0F;
  x = x > 88.0F ? splat(88) : x;
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds n into the low bits; the 127 is the exponent's bias.
  const Vec shifter = splat(0x1.8p23F + 127);
  const Vec shifted = fma(x, splat(1.44269504F), shifter);
  const Vec n = shifted - shifter;
  const Vec r = fma(n, splat(2.12194440e-4F), fma(n, splat(-0.693359375F), x));
  Vec series = splat(1.0F / 5040);
  series = fma(series, r, splat(1.0F / 720));
  series = fma(series, r, splat(1.0F / 120));
  series = fma(series, r, splat(1.0F / 24));
  series = fma(series, r, splat(1.0F / 6));
  series = fma(series, r, splat(0.5F));
  series = fma(series, r, splat(1));
  series = fma(series, r, splat(1));
  return vanishes ? Vec{} : series * std::bit_cast<Vec>(std::bit_cast<Bits>(shifted) << 23);
}

// Loads and stores take the first `count` lanes. The others load as zero.
inline Vec load(const float* from, int64_t count = kLanes) {
  Vec x{};
  std::memcpy(&x, from, 4 * count);
  return x;
}

inline void store(float* to, Vec x, int64_t count = kLanes) { std::memcpy(to, &x, 4 * count); }

// Stores to an aligned place without first reading it into the cache, on the one set where that
// has been measured. Other threads are sure to see it only after `end_streaming`.
inline void stream(float* to, Vec x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  _mm256_stream_ps(to, x);
#else
  store(to, x);
#endif
}

inline void end_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

inline Vec load(const BFloat16* from, int64_t count = kLanes) {
  HalfBits half{};
  std::memcpy(&half, from, 2 * count);
#if defined(__AVX512F__)  // GCC would widen each half of the vector apart.
  const auto bits = Bits(_mm512_maskz_cvtepu16_epi32(0xFFFF, __m256i(half)));
#elif defined(__AVX2__)
  const auto bits = Bits(_mm256_cvtepu16_epi32(__m128i(half)));
#else
  const auto bits = __builtin_convertvector(half, Bits);
#endif
  return std::bit_cast<Vec>(bits << 16);
}

// Rounds as BFloat16::from does.
inline void store(BFloat16* to, Vec x, int64_t count = kLanes) {
  const auto raw = std::bit_cast<Bits>(x);
  const auto is_nan = (raw & 0x7FFFFFFFU) > 0x7F800000U;
  const Bits rounded = is_nan ? raw | 0x400000U : raw + 0x7FFFU + (raw >> 16 & 1U);
  const auto half = __builtin_convertvector(rounded >> 16, HalfBits);
  std::memcpy(static_cast<void*>(to), &half, 2 * count);
}

// A lane may also hold a pair of bf16 values, the first in its low half. Only a CPU that
// `prefers_pairs` may call the three functions on them. They treat denormal values as zero.
#ifdef __AVX512BF16__
// AMD's dot product of pairs does twice the work of a fused multiply-add in the same time. Other
// makers' have not been measured.
inline bool prefers_pairs() {
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
}

// The values of `first` and then of `second`, rounded, and each paired with its neighbour.
inline Vec pair_neighbours(Vec first, Vec second) {
  return std::bit_cast<Vec>(_mm512_cvtne2ps_pbh(second, first));
}

// Each lane of `first` paired with the same lane of `second`, rounded.
inline Vec pair_lanes(Vec first, Vec second) {
  constexpr Bits kLane{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Vec(_mm512_permutexvar_epi16(__m512i(kLane | (kLane + 16) << 16),
                                      __m512i(pair_neighbours(first, second))));
}

// a b + c, for both values of each pair.
inline Vec fma_of_pairs(Vec a, Vec b, Vec c) {
  return _mm512_dpbf16_ps(c, std::bit_cast<__m512bh>(a), std::bit_cast<__m512bh>(b));
}
#endif

// Calls body(i, count) for each vector of `size` elements. Only the last may be short, and it goes
// through the same code, so an element's result does not depend on where it lies.
template <class Body>
[[gnu::flatten]] inline void for_each_vector(int64_t size, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, kLanes);
  if (i < size) body(i, (size - i) % kLanes);
}

// to = scale from, or with `accumulate` to + scale from.
template <class To, class From>
void copy_row(To* to, const From* from, int64_t size, bool accumulate = false, float scale = 1) {
  for_each_vector(size, [=](int64_t i, int64_t n) {
    const Vec x = load(from + i, n) * scale;
    store(to + i, accumulate ? load(to + i, n) + x : x, n);
  });
}

template <class T>
float dot(const T* a, const T* b, int64_t size) {
  Vec sum{};
  for_each_vector(size,
                  [&](int64_t i, int64_t n) { sum = fma(load(a + i, n), load(b + i, n), sum); });
  return sum_of_lanes(sum);
}

}  // namespace flatshard::cpu::FLATSHARD_ISA

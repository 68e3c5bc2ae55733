// One register of floats. This is the only header that differs between instruction sets: the rest
// is written with the compiler's vector operators.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(WHOLEOP_AVX512) || defined(WHOLEOP_AVX2)
#include <immintrin.h>
#elif defined(WHOLEOP_NEON)
#include <arm_neon.h>
#endif

namespace wholeop::kernels::simd::native {

#if defined(WHOLEOP_AVX512)
inline constexpr int kLanes = 16;
#elif defined(WHOLEOP_AVX2)
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif

#if defined(WHOLEOP_AVX512) || defined(WHOLEOP_NEON)
inline constexpr int kRegisterCount = 32;
#else
inline constexpr int kRegisterCount = 16;
#endif

using Floats [[gnu::vector_size(4 * kLanes)]] = float;
using Integers [[gnu::vector_size(4 * kLanes)]] = std::int32_t;
using Bits [[gnu::vector_size(4 * kLanes)]] = std::uint32_t;

/// Subtracting zero keeps the sign of a zero, so the compiler drops the subtraction.
inline Floats broadcast(float value) { return value - Floats{}; }

inline Integers lane_numbers() {
  Integers index{};
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane) index[lane] = lane;
  return index;
}

/// All ones in the first `count` lanes.
inline Integers first_lanes(int count) { return lane_numbers() < count; }

inline Floats load(const float* source) {
  Floats x;
  std::memcpy(&x, source, sizeof x);
  return x;
}
inline void store(float* target, Floats x) { std::memcpy(target, &x, sizeof x); }

// `larger` and `smaller` give NaN if their second argument is NaN. `load_first` and `store_first`
// touch only `count` floats of memory, and the other lanes load as zero. `widen` and `narrow` do
// the same for unsigned numbers of 8 or 16 bits, with one in each lane. `store_rounded` stores two
// registers as bfloat16 if it has a shortcut for that, which it never has for NaN.

#if defined(WHOLEOP_AVX512)

// GCC 12 warns of uninitialised values inside the unmasked forms. A full mask compiles to the same.
inline constexpr __mmask16 kAll = 0xFFFF;
inline __mmask16 mask_of(int count) {
  return static_cast<__mmask16>((1U << static_cast<unsigned>(count)) - 1);
}

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats square_root(Floats x) { return _mm512_maskz_sqrt_ps(kAll, x); }
inline Floats larger(Floats a, Floats b) { return _mm512_maskz_max_ps(kAll, a, b); }
inline Floats smaller(Floats a, Floats b) { return _mm512_maskz_min_ps(kAll, a, b); }
inline Floats load_first(const float* source, int count) {
  return _mm512_maskz_loadu_ps(mask_of(count), source);
}
inline void store_first(float* target, int count, Floats x) {
  _mm512_mask_storeu_ps(target, mask_of(count), x);
}
inline Bits widen(const std::uint16_t* source, int count) {
  const __m256i narrow = count == kLanes ? _mm256_loadu_epi16(source)
                                         : _mm256_maskz_loadu_epi16(mask_of(count), source);
  return reinterpret_cast<Bits>(_mm512_maskz_cvtepu16_epi32(kAll, narrow));
}
inline Bits widen(const std::uint8_t* source, int count) {
  const __m128i narrow = _mm_maskz_loadu_epi8(mask_of(count), source);
  return reinterpret_cast<Bits>(_mm512_maskz_cvtepu8_epi32(kAll, narrow));
}
inline void narrow(std::uint16_t* target, int count, Bits x) {
  const __m256i low = _mm512_maskz_cvtepi32_epi16(kAll, reinterpret_cast<__m512i>(x));
  count == kLanes ? _mm256_storeu_epi16(target, low)
                  : _mm256_mask_storeu_epi16(target, mask_of(count), low);
}
inline bool store_rounded(std::uint16_t* target, Floats low, Floats high) {
  if (_mm512_cmp_ps_mask(low, high, _CMP_UNORD_Q) != 0) return false;
  const auto rounded = [](Floats x) {
    const auto bits = reinterpret_cast<Bits>(x);
    return reinterpret_cast<__m512i>((bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16);
  };
  const __m512i mixed = _mm512_packus_epi32(rounded(low), rounded(high));
  _mm512_storeu_si512(target, __builtin_shufflevector(mixed, mixed, 0, 2, 4, 6, 1, 3, 5, 7));
  return true;
}
inline void narrow(std::uint8_t* target, int count, Bits x) {
  const __m128i low = _mm512_maskz_cvtepi32_epi8(kAll, reinterpret_cast<__m512i>(x));
  _mm_mask_storeu_epi8(target, mask_of(count), low);
}

#elif defined(WHOLEOP_AVX2)

inline __m256i mask_of(int count) { return reinterpret_cast<__m256i>(first_lanes(count)); }

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }
inline Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
inline Floats load_first(const float* source, int count) {
  return _mm256_maskload_ps(source, mask_of(count));
}
inline void store_first(float* target, int count, Floats x) {
  _mm256_maskstore_ps(target, mask_of(count), x);
}
template <typename Small>
Bits widen(const Small* source, int count) {
  __m128i narrow{};
  std::memcpy(&narrow, source, count * sizeof(Small));
  return reinterpret_cast<Bits>(sizeof(Small) == 1 ? _mm256_cvtepu8_epi32(narrow)
                                                   : _mm256_cvtepu16_epi32(narrow));
}
template <typename Small>
void narrow(Small* target, int count, Bits x) {
  const auto wide = reinterpret_cast<__m256i>(x);
  __m128i low = _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
  if (sizeof(Small) == 1) low = _mm_packus_epi16(low, low);
  std::memcpy(target, &low, count * sizeof(Small));
}
inline bool store_rounded(std::uint16_t* target, Floats low, Floats high) {
  using Shorts [[gnu::vector_size(32)]] = std::int16_t;
  if (_mm256_movemask_ps(_mm256_cmp_ps(low, high, _CMP_UNORD_Q)) != 0) return false;
  // The halves that are kept, and those that decide the rounding, get a register each.
  const __m256i order = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(2, 3, 6, 7, 10, 11, 14, 15, 0, 1, 4, 5, 8, 9, 12, 13));
  const __m256i first = _mm256_shuffle_epi8(reinterpret_cast<__m256i>(low), order);
  const __m256i second = _mm256_shuffle_epi8(reinterpret_cast<__m256i>(high), order);
  const auto kept = reinterpret_cast<Shorts>(_mm256_unpacklo_epi64(first, second));
  const auto rest = reinterpret_cast<Shorts>(_mm256_unpackhi_epi64(first, second));
  const Shorts is_up = ((rest | (kept & 1)) ^ INT16_MIN) > 0;
  const __m256i mixed =
      _mm256_sub_epi16(reinterpret_cast<__m256i>(kept), reinterpret_cast<__m256i>(is_up));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(target),
                      __builtin_shufflevector(mixed, mixed, 0, 2, 1, 3));
  return true;
}

#else

#if defined(WHOLEOP_NEON)
inline Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats square_root(Floats x) { return vsqrtq_f32(x); }
inline Floats larger(Floats a, Floats b) { return vmaxq_f32(a, b); }
inline Floats smaller(Floats a, Floats b) { return vminq_f32(a, b); }
#else
inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
inline Floats square_root(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
}
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }
inline Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
#endif

inline Floats load_first(const float* source, int count) {
  Floats x{};
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane) {
    // As bytes, since the source may be pairs of bfloat16.
    float value = 0;
    if (lane < count) std::memcpy(&value, source + lane, sizeof value);
    x[lane] = value;
  }
  return x;
}
inline void store_first(float* target, int count, Floats x) {
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane < count) target[lane] = x[lane];
  }
}
template <typename Small>
Bits widen(const Small* source, int count) {
  Bits x{};
  for (int lane = 0; lane < count; ++lane) x[lane] = source[lane];
  return x;
}
template <typename Small>
void narrow(Small* target, int count, Bits x) {
  for (int lane = 0; lane < count; ++lane) target[lane] = static_cast<Small>(x[lane]);
}
inline bool store_rounded(std::uint16_t* /*target*/, Floats /*low*/, Floats /*high*/) {
  return false;
}

#endif

}  // namespace wholeop::kernels::simd::native

// One register of floats. This is the only header that differs between instruction sets: the rest
// is written with the compiler's vector operators.
#pragma once

#include <cmath>
#include <cstdint>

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

using Floats [[gnu::vector_size(4 * kLanes)]] = float;
using Integers [[gnu::vector_size(4 * kLanes)]] = std::int32_t;
using Bits [[gnu::vector_size(4 * kLanes)]] = std::uint32_t;

/// Subtracting zero keeps the sign of a zero, so the compiler drops the subtraction.
inline Floats broadcast(float value) { return value - Floats{}; }

/// All ones in the first `count` lanes.
inline Integers first_lanes(int count) {
  Integers index{};
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane) index[lane] = lane;
  return index < count;
}

// `larger` and `smaller` give NaN if their second argument is NaN. `load_first` and `store_first`
// touch only `count` floats of memory, and the other lanes load as zero.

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
    if (lane < count) x[lane] = source[lane];
  }
  return x;
}
inline void store_first(float* target, int count, Floats x) {
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane < count) target[lane] = x[lane];
  }
}

#endif

}  // namespace wholeop::kernels::simd::native

// The AMX instructions, in assembly: GCC 12's intrinsics do not say which memory they touch.
// tests/kernels/amx_model/ has a header of this name that computes the same in plain C++.
#pragma once

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstdint>

namespace wholeop::kernels::matrix::amx {

/// Whether the CPU has tiles of bfloat16, and Linux lets this process use them.
inline bool request() {
  constexpr unsigned kBfloat16AndTiles = 1U << 22U | 1U << 24U;
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  std::array<unsigned, 4> leaf{};
  if (__get_cpuid_count(7, 0, leaf.data(), &leaf[1], &leaf[2], &leaf[3]) == 0) return false;
  return (leaf[3] & kBfloat16AndTiles) == kBfloat16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

/// Makes all eight tiles 16 rows of 64 bytes.
inline void configure() {
  struct alignas(64) Configuration {
    std::uint8_t palette = 1;
    std::array<std::uint8_t, 15> reserved{};
    std::array<std::uint16_t, 16> row_bytes{64, 64, 64, 64, 64, 64, 64, 64};
    std::array<std::uint8_t, 16> rows{16, 16, 16, 16, 16, 16, 16, 16};
  };
  static constexpr Configuration kSquares;
  static_assert(sizeof kSquares == 64);
  asm volatile("ldtilecfg %0" ::"m"(kSquares) : "memory");
}

inline void release() { asm volatile("tilerelease" ::: "memory"); }

template <int Tile>
void zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
}

/// Strides are in words.
template <int Tile>
void load(const float* source, std::int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(source), "r"(4 * stride), "i"(Tile)
               : "memory");
}

/// The same for what is read once, which then displaces less from the first-level cache.
template <int Tile>
void stream(const float* source, std::int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(source), "r"(4 * stride), "i"(Tile)
               : "memory");
}

template <int Tile>
void store(float* target, std::int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(target), "r"(4 * stride), "i"(Tile)
               : "memory");
}

template <int Sums, int Left, int Right>
void add_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Left), "i"(Right));
}

}  // namespace wholeop::kernels::matrix::amx

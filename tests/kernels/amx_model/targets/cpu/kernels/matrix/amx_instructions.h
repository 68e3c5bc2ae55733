// The AMX instructions that the kernels use, in plain C++, so that any x86-64 CPU can run them.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace wholeop::kernels::matrix::amx {

using Words = std::array<std::array<std::uint32_t, 16>, 16>;
inline std::array<Words, 8> registers;
inline bool is_configured = false;

/// The processor faults on a tile that is not configured.
inline Words& tile(int number) {
  if (!is_configured) std::abort();
  return registers.at(number);
}

inline bool request() { return true; }
inline void configure() { is_configured = true; }
inline void release() { is_configured = false; }

template <int Tile>
void zero() {
  tile(Tile) = {};
}

template <int Tile>
void load(const float* source, std::int64_t stride) {
  for (int row = 0; row < 16; ++row) std::memcpy(tile(Tile)[row].data(), source + row * stride, 64);
}

template <int Tile>
void stream(const float* source, std::int64_t stride) {
  load<Tile>(source, stride);
}

template <int Tile>
void store(float* target, std::int64_t stride) {
  for (int row = 0; row < 16; ++row) std::memcpy(target + row * stride, tile(Tile)[row].data(), 64);
}

template <int Sums, int Left, int Right>
void add_product() {
  const auto low = [](std::uint32_t word) { return std::bit_cast<float>(word << 16U); };
  const auto high = [](std::uint32_t word) { return std::bit_cast<float>(word & 0xFFFF0000U); };
  for (int row = 0; row < 16; ++row) {
    for (int column = 0; column < 16; ++column) {
      auto sum = std::bit_cast<float>(tile(Sums)[row][column]);
      for (int step = 0; step < 16; ++step) {
        const std::uint32_t a = tile(Left)[row][step];
        const std::uint32_t b = tile(Right)[step][column];
        sum += low(a) * low(b) + high(a) * high(b);
      }
      tile(Sums)[row][column] = std::bit_cast<std::uint32_t>(sum);
    }
  }
}

}  // namespace wholeop::kernels::matrix::amx

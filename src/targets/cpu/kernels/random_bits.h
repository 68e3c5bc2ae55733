// The counter-based generator. It gives the bits of ops/formulas/random_bits.cpp.
#pragma once

#include <cstdint>

namespace wholeop::kernels {

class RandomStream {
 public:
  RandomStream(std::uint64_t seed, std::uint64_t offset)
      : key_(mix64(mix64(seed) + (offset + 1) * 0x9E3779B97F4A7C15U)) {}

  /// An unrelated stream for each number.
  [[nodiscard]] RandomStream split(std::uint64_t number) const { return {key_, number}; }

  /// For one 32-bit index, or a vector of them.
  template <typename Bits>
  [[nodiscard]] Bits at(Bits index) const {
    return mix32(mix32(index ^ static_cast<std::uint32_t>(key_)) +
                 static_cast<std::uint32_t>(key_ >> 32U));
  }

 private:
  static std::uint64_t mix64(std::uint64_t x) {
    x = (x ^ (x >> 30U)) * 0xBF58476D1CE4E5B9U;
    x = (x ^ (x >> 27U)) * 0x94D049BB133111EBU;
    return x ^ (x >> 31U);
  }

  template <typename Bits>
  static Bits mix32(Bits x) {
    x = (x ^ (x >> 16U)) * 0x85EBCA6BU;
    x = (x ^ (x >> 13U)) * 0xC2B2AE35U;
    return x ^ (x >> 16U);
  }

  std::uint64_t key_;
};

}  // namespace wholeop::kernels

// Dropout from the counter-based generator.
#pragma once

#include <cmath>
#include <cstdint>

#include "targets/cpu/kernels/random_bits.h"
#include "targets/cpu/kernels/simd/native.h"

namespace wholeop::kernels::simd {

class Dropout {
 public:
  Dropout(std::int64_t seed, std::int64_t offset, double p)
      : keeps_all_(1 - p >= 1),
        threshold_(keeps_all_ ? 0 : static_cast<std::uint32_t>(std::ldexp(1 - p, 32))),
        scale_(static_cast<float>(p < 1 ? 1 / (1 - p) : 0)),
        stream_(seed, offset) {}

  /// All ones in the lanes whose elements are kept. The first is number `index` in row-major order.
  [[nodiscard]] native::Integers keeps(std::int64_t index) const {
    if (keeps_all_) return ~native::Integers{};
    const native::Bits counters =
        reinterpret_cast<native::Bits>(native::lane_numbers()) + static_cast<std::uint32_t>(index);
    return stream_.at(counters) < threshold_;
  }

  [[nodiscard]] native::Floats factors(native::Integers kept) const {
    return kept ? native::broadcast(scale_) : native::Floats{};
  }

  /// What the elements at a cursor are multiplied by, in a row that starts at number `first`.
  template <typename Cursor>
  [[nodiscard]] auto factors(const Cursor& at, std::int64_t first) const {
    return Cursor::Value::generate(
        [&](int part) { return factors(keeps(first + at.place(part))); });
  }

 private:
  bool keeps_all_;
  std::uint32_t threshold_;
  float scale_;
  RandomStream stream_;
};

}  // namespace wholeop::kernels::simd

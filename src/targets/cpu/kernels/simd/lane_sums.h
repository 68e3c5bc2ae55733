// The sum of the lanes of each of many registers, for a fraction of what it costs one by one.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <utility>

#include "targets/cpu/kernels/array.h"
#include "targets/cpu/kernels/simd/vector.h"

namespace wholeop::kernels::simd {

class LaneSums {
 public:
  explicit LaneSums(std::int64_t count) : count_(count), memory_((count + kLanes) * kLanes) {
    std::fill_n(memory_.data() + count * kLanes, kLanes * kLanes, 0.0F);
  }

  template <int Registers>
  void set(std::int64_t place, const Vector<Registers>& x) const {
    native::store(memory_.data() + place * kLanes, fold_registers(x, std::plus{}).parts[0]);
  }

  /// Adds each sum to its place in `target`.
  void add_to(float* target) const {
    for (std::int64_t first = 0; first < count_; first += kLanes) {
      const auto count = static_cast<int>(std::min(kLanes, count_ - first));
      native::store_first(target + first, count,
                          native::load_first(target + first, count) +
                              folded<kLanes>(memory_.data() + first * kLanes));
    }
  }

 private:
  static constexpr std::int64_t kLanes = native::kLanes;

  /// Each of these registers has an equal share of the result's lanes, which add up to its sum.
  template <std::int64_t Count>
  [[gnu::always_inline]] static native::Floats folded(const float* registers) {
    if constexpr (Count == 1) {
      return native::load(registers);
    } else {
      const native::Floats low = folded<Count / 2>(registers);
      const native::Floats high = folded<Count / 2>(registers + Count / 2 * kLanes);
      return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
        return __builtin_shufflevector(low, high, 2 * Lane...) +
               __builtin_shufflevector(low, high, 2 * Lane + 1 ...);
      }(std::make_integer_sequence<int, native::kLanes>{});
    }
  }

  std::int64_t count_;
  Buffer memory_;
};

}  // namespace wholeop::kernels::simd

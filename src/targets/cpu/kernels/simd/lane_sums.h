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

/// Each of `Count` registers has an equal share of the result's lanes, which add up to its sum.
template <int Count>
[[gnu::always_inline]] inline native::Floats sum_each(const auto& register_at, int first = 0) {
  if constexpr (Count == 1) {
    return register_at(first);
  } else {
    const native::Floats low = sum_each<Count / 2>(register_at, first);
    const native::Floats high = sum_each<Count / 2>(register_at, first + Count / 2);
    return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
      return __builtin_shufflevector(low, high, 2 * Lane...) +
             __builtin_shufflevector(low, high, 2 * Lane + 1 ...);
    }(std::make_integer_sequence<int, native::kLanes>{});
  }
}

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
                          native::load_first(target + first, count) + sum_each<kLanes>([&](int i) {
                            return native::load(memory_.data() + (first + i) * kLanes);
                          }));
    }
  }

 private:
  static constexpr std::int64_t kLanes = native::kLanes;

  std::int64_t count_;
  Buffer memory_;
};

}  // namespace wholeop::kernels::simd

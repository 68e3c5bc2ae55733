// Products whose operands both run along the depth, as a linear layer's do. With few rows or few
// columns, packing the right one would take longer than multiplying by it.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "targets/cpu/kernels/matrix/product.h"
#include "targets/cpu/kernels/simd/lane_sums.h"
#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels::matrix {

/// The first `count` of some lines that are `stride` apart.
template <typename Pointer>
struct DotLines {
  Pointer first;
  std::int64_t stride;
  std::int64_t count;

  /// Those past the last repeat it.
  [[nodiscard]] Pointer operator[](std::int64_t line) const {
    return first + std::min(line, count - 1) * stride;
  }
};

/// A block has one sum for each lane of a register, and at least four columns.
inline constexpr int kMostDotRows = simd::native::kLanes / 4;

/// The products of `Rows` rows with as many columns as fill a register, row by row. `fetch(column,
/// offset)` is called as each place is read.
template <int Rows, typename Pointer>
[[gnu::always_inline]] inline auto dots(const DotLines<const float*>& left,
                                        const DotLines<Pointer>& right, std::int64_t depth,
                                        const auto& fetch) {
  using simd::native::kLanes;
  constexpr int kColumns = kLanes / Rows;
  std::array<simd::Vector<1>, kLanes> sums;
#pragma GCC unroll 16
  for (auto& sum : sums) sum = 0;
  const auto add = [&](auto at) {
    std::array<simd::Vector<1>, Rows> factors;
#pragma GCC unroll 4
    for (int row = 0; row < Rows; ++row) factors[row] = at.load(left[row]);
#pragma GCC unroll 16
    for (int column = 0; column < kColumns; ++column) {
      const auto line = at.load(right[column]);
      fetch(column, at.offset);
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) {
        auto& sum = sums[row * kColumns + column];
        sum = multiply_add(factors[row], line, sum);
      }
    }
  };
  simd::for_each<1>(0, depth, add);
  return simd::sum_each<kLanes>([&](int place) { return sums[place].parts[0]; });
}

/// For a product that is small too, on the calling thread. Gives false, having done nothing, for
/// any other. It sums in another order than `compute` does.
bool compute_as_dots(const Product& product);

}  // namespace wholeop::kernels::matrix

#include "targets/cpu/kernels/matrix/dots.h"

#include <utility>

namespace wholeop::kernels::matrix {
namespace {

namespace native = simd::native;
using native::kLanes;

template <int Rows>
[[gnu::flatten]] void store_blocks(const Product& p) {
  constexpr std::int64_t kColumns = kLanes / Rows;
  const DotLines<const float*> left{p.left.data.floats(), p.left.row_stride, p.rows};
  const DotLines<const float*> right{p.right.data.floats(), p.right.column_stride, p.columns};
  for (std::int64_t top = 0; top < p.rows; top += Rows) {
    for (std::int64_t column = 0; column < p.columns; column += kColumns) {
      const native::Floats sums = dots<Rows, const float*>(
          {left[top], left.stride, p.rows - top}, {right[column], right.stride, p.columns - column},
          p.depth, [](auto...) {});
      const auto count = static_cast<int>(std::min(kColumns, p.columns - column));
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) {
        if (top + row >= p.rows) break;
        const std::int64_t place = (top + row) * p.result_stride + column;
        native::Floats total = [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
          return native::Floats{sums[(row * kColumns + Lane) % kLanes]...};
        }(std::make_integer_sequence<int, kLanes>{});
        if (p.bias) total += native::load_first(p.bias.floats() + column, count);
        if (p.addend) total += native::load_first(p.addend.floats() + place, count);
        native::store_first(p.result.floats() + place, count, total);
      }
    }
  }
}

}  // namespace

bool compute_as_dots(const Product& product) {
  constexpr std::int64_t kMostMultiplications = 1U << 18U;
  const Product& p = product;
  // Adding up a sum's lanes costs the same at any depth.
  const std::int64_t most_lines = std::clamp<std::int64_t>(p.depth / 8, 4, 8);
  if (!p.is_plain() || p.left.column_stride != 1 || p.right.row_stride != 1 || p.depth < kLanes ||
      std::min(p.rows, p.columns) > most_lines ||
      p.rows * p.columns * p.depth > kMostMultiplications)
    return false;
  p.rows == 1 ? store_blocks<1>(p) : store_blocks<kMostDotRows>(p);
  return true;
}

}  // namespace wholeop::kernels::matrix

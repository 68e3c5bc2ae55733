#include "ops/layout.h"

#include <algorithm>
#include <ranges>

#include "ir/stablehlo.h"

namespace wholeop::ops {

bool Layout::matches(const Layout& other) const {
  if (offset != other.offset || type != other.type) return false;
  for (size_t i = 0; i < strides.size(); ++i) {
    if (type.shape[i] != 1 && strides[i] != other.strides[i]) return false;
  }
  return true;
}

bool Layout::covers(std::int64_t bytes) const {
  if (offset != 0 || type.elements() * byte_width(type.dtype) != bytes) return false;
  const ir::Dims order = memory_order(strides);
  std::int64_t expected = 1;
  for (const std::int64_t dim : std::views::reverse(order)) {
    if (type.shape[dim] != 1 && strides[dim] != expected) return false;
    expected *= type.shape[dim];
  }
  return true;
}

std::int64_t Layout::bytes_needed() const {
  if (type.elements() == 0) return 0;
  std::int64_t last = offset;
  for (size_t i = 0; i < strides.size(); ++i) last += (type.shape[i] - 1) * strides[i];
  return (last + 1) * byte_width(type.dtype);
}

ir::Dims memory_order(const ir::Dims& strides) {
  ir::Dims order = ir::dims_between(0, std::ssize(strides));
  std::ranges::sort(order, [&](std::int64_t a, std::int64_t b) {
    return strides[a] != strides[b] ? strides[a] > strides[b] : a < b;
  });
  return order;
}

}  // namespace wholeop::ops

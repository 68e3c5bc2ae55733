// How a tensor lies in its storage.
#pragma once

#include <cstdint>

#include "ir/types.h"

namespace wholeop::ops {

struct Layout {
  ir::Type type;
  ir::Dims strides;
  /// In elements, as the strides are.
  std::int64_t offset = 0;

  static Layout flat(ir::DType dtype, std::int64_t elements) { return {{dtype, {elements}}, {1}}; }

  /// Whether both give the same element for every index.
  [[nodiscard]] bool matches(const Layout& other) const;
  /// Whether it holds each byte of a storage of that size exactly once.
  [[nodiscard]] bool covers(std::int64_t bytes) const;
  /// The size of the smallest storage that holds it.
  [[nodiscard]] std::int64_t bytes_needed() const;
};

/// Dimensions from the largest stride to the smallest.
ir::Dims memory_order(const ir::Dims& strides);

}  // namespace wholeop::ops

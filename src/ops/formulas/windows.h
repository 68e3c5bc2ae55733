// Windows that slide over the last dimensions of a tensor, as in pooling and convolution.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "ops/context.h"
#include "ops/splits.h"

namespace wholeop::ops {

/// A list argument with one number for each of `count` dimensions. A single number serves all.
Dims per_dimension(Context& op, std::string_view name, std::int64_t count);

/// The last `count` of `values`.
Dims last(const Dims& values, std::int64_t count);
/// `values` after as many copies of `filler` as make `rank` in all.
Dims filled_to(std::int64_t rank, const Dims& values, std::int64_t filler);
/// `shape` with `sizes` as its last dimensions.
Shape with_last(Shape shape, const Shape& sizes);

/// `x` as a matrix with one row for each plane of its last `count` dimensions.
Value planes(Value x, std::int64_t count);
/// `size` int64s from 0 on, `step` apart, along `dim` of `rank` dimensions. The others have size 1.
Value counting(ir::Builder& builder, std::int64_t size, std::int64_t dim, std::int64_t rank,
               std::int64_t step = 1);

/// Each member has one number for each of the last dimensions.
struct Windows {
  Shape size;
  Dims stride;
  /// Before the first element. What follows the last is as much as `count` needs.
  Dims padding;
  Dims dilation;
  Shape count;

  [[nodiscard]] std::int64_t rank() const { return std::ssize(size); }
  /// The padding after the last element of a tensor. It is negative if some are in no window.
  [[nodiscard]] Dims padding_after(const Shape& shape) const;
  /// As the `padding` attribute of a StableHLO op over `dimensions` of a tensor.
  [[nodiscard]] ir::Attribute padding_pairs(const Shape& shape, std::int64_t dimensions) const;
};

/// From a pooling op's arguments. `pooled` is the forward result's shape, which settles
/// `ceil_mode`.
Windows pooling_windows(Context& op, std::int64_t rank, const Shape& pooled);

/// `x` with `stride - 1` zeros between the elements of its last dimensions.
Value spaced(Value x, const Dims& stride);
/// The windows over `spaced(results, stride)` that hold, for each element of an input of
/// `input_shape`, the results that it went into, last first.
Windows reversed(const Windows& windows, const Shape& input_shape);

using Combine = std::function<Values(const Values& a, const Values& b)>;

/// Reduces each window of all operands together. `identities` have rank 0 and are the padding too.
Values reduce_windows(const Values& operands, const Values& identities, const Windows& windows,
                      const Combine& combine);

/// For pooling, which takes each plane of the last `kDims` dimensions alone.
template <std::int64_t kDims>
Splits by_plane(const Call& call) {
  return split_rows(call, kDims);
}

}  // namespace wholeop::ops

// How a product is cut into tasks, for the caches and the threads that there are.
#pragma once

#include <cstdint>

#include "targets/cpu/kernels/matrix/product.h"

namespace wholeop::kernels::matrix {

/// A task is a rectangle of the result. It packs its own part of the right operand, a step of the
/// depth at a time, and multiplies that by one strip of rows after another.
struct Schedule {
  Unit unit;
  std::int64_t threads;
  std::int64_t step;
  std::int64_t height;
  std::int64_t width;
  /// Each step is a task of its own, with its own sums. That is for a result too small to share.
  bool splits_depth;
};

Schedule schedule_for(const Product& product, std::int64_t threads);

/// Of the depth, in float32.
inline constexpr std::int64_t kLongestStep = 384;

/// Handing work to another thread takes about as long as this many multiplications.
inline constexpr std::int64_t kLeastWork = 1U << 20U;

/// Packing, not multiplying, is the work of a thin product.
constexpr std::int64_t work_of(std::int64_t rows, std::int64_t depth, std::int64_t columns) {
  return (rows + 16) * (columns + 16) * depth;
}

}  // namespace wholeop::kernels::matrix

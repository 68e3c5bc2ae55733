// Sums that several kernels take. Each is in an order that depends on the shape alone.
#pragma once

#include <cstdint>

#include "targets/cpu/kernels/definition.h"

namespace wholeop::kernels {

/// `count` stretches of `length` elements, `stride` apart.
struct Runs {
  std::int64_t length;
  std::int64_t count = 1;
  std::int64_t stride = 0;
};

struct Moments {
  float mean;
  float variance;
};

float sum_of(Input x, const Runs& runs);
float mean_square_of(Input x, const Runs& runs);
/// Accurate however large the mean is.
Moments moments_of(Input x, const Runs& runs);

struct Projection {
  float total;  ///< The sum of `gradient`.
  float along;  ///< The sum of `gradient * (x - mean)`.
};
Projection project(Input gradient, Input x, float mean, const Runs& runs);

/// The sum of `rows` rows, on all threads.
void add_rows(const Call& call, Input first, std::int64_t rows, std::int64_t width, Output result);

}  // namespace wholeop::kernels

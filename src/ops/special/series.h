// Chebyshev series, from which the special functions are built.
#pragma once

#include <vector>

#include "ops/context.h"

namespace wholeop::ops::special {

struct Series {
  double low = -1;
  double high = 1;
  /// From degree 0 up, as many as float64 needs.
  std::vector<double> terms;

  /// Sums as many terms as the type of `x` needs. Outside the interval the sum means nothing.
  Value operator()(Value x) const;
};

}  // namespace wholeop::ops::special

// Tests the values of small tensors on the host, from one copy of each and with no further op.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "device/backend/addresses.h"

namespace wholeop::device {

/// NaN is within none.
struct Limits {
  double lowest = 0;
  double highest = 0;
  bool are_whole = false;
  /// To within 1e-6, along the last dimension.
  bool sum_to_one = false;
  std::int64_t least_rank = 0;
};

/// Computes the tensors in one program, and takes the Lock itself. It also gives false unless all
/// are plain and small, and hold float32 or int64.
bool are_within(const std::vector<std::pair<TensorAddress, Limits>>& pairs);

}  // namespace wholeop::device

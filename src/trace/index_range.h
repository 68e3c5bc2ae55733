// What the host knows of the values in an integer tensor that it uploaded.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "ops/call.h"

namespace wholeop::trace {

/// A superset of the values. The default is the empty set.
struct IndexRange {
  std::int64_t lowest = std::numeric_limits<std::int64_t>::max();
  std::int64_t highest = std::numeric_limits<std::int64_t>::min();
  /// Tells labels whose only negative value is `ignore_index` from those that have others.
  std::int64_t highest_negative = std::numeric_limits<std::int64_t>::min();

  void add(std::int64_t value) {
    lowest = std::min(lowest, value);
    highest = std::max(highest, value);
    if (value < 0) highest_negative = std::max(highest_negative, value);
  }

  void add(const IndexRange& other) {
    lowest = std::min(lowest, other.lowest);
    highest = std::max(highest, other.highest);
    highest_negative = std::max(highest_negative, other.highest_negative);
  }

  [[nodiscard]] bool is_within(const ops::Bound& bound) const {
    const bool negatives_ignored = lowest == bound.ignored && highest_negative == lowest;
    return highest < bound.end && (lowest >= bound.low || negatives_ignored);
  }
};

}  // namespace wholeop::trace

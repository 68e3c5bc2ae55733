// What the host can tell about the values of an integer tensor without running anything.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "ops/call.h"

namespace wholeop::ops {

/// A superset of the values. The default is the empty set.
struct IndexRange {
  std::int64_t lowest = std::numeric_limits<std::int64_t>::max();
  std::int64_t highest = std::numeric_limits<std::int64_t>::min();
  /// Tells labels whose only negative value is `ignore_index` from those that have others.
  std::int64_t highest_negative = std::numeric_limits<std::int64_t>::min();

  void add(std::int64_t value);
  void add(const IndexRange& other);
  [[nodiscard]] bool is_within(const Bound& bound) const;
};

/// One for each operand of a call; absent where nothing is known.
using IndexRanges = std::vector<std::optional<IndexRange>>;

/// By the rule of the call's entry.
std::optional<IndexRange> range_of_last_result(const Call& call, IndexRanges operands);

// Rules for the range of a result.
/// Each element comes from an operand that is not a mask, an index or an offset.
std::optional<IndexRange> moved_range(const Call& call, const IndexRanges& operands);
/// For (self, other, alpha).
std::optional<IndexRange> added_range(const Call& call, const IndexRanges& operands);
std::optional<IndexRange> subtracted_range(const Call& call, const IndexRanges& operands);
/// For (self, other). The last two know only a positive divisor.
std::optional<IndexRange> multiplied_range(const Call& call, const IndexRanges& operands);
std::optional<IndexRange> quotient_range(const Call& call, const IndexRanges& operands);
std::optional<IndexRange> remainder_range(const Call& call, const IndexRanges& operands);
/// For (start, step).
std::optional<IndexRange> stepped_range(const Call& call, const IndexRanges& operands);

}  // namespace wholeop::ops

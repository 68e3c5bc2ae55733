// Runs a formula on a block of rows at a time, so that its temporaries stay small.
#pragma once

#include <functional>

#include "ops/context.h"

namespace wholeop::ops {

/// Whether it is a value at all. Lists of operands and results may have gaps.
inline bool is_given(Value x) { return x.builder != nullptr; }

template <typename Change>
Values each_given(Values values, const Change& change) {
  for (Value& value : values) value = is_given(value) ? change(value) : value;
  return values;
}

// A stack's first dimension counts its slices, and `i` is a rank-0 int64.
Shape with_first(std::int64_t size, Shape shape);
Shape shape_of_slice(Value stack);
Value slice_of(Value stack, Value i);
Value with_slice(Value stack, Value i, Value slice);

/// What a formula gets. Block `i` of `n` has the rows `i`, `i + n` and so on. Where rows are split
/// over devices, each device then has its share of every block.
struct RowBlock {
  /// This block's rows of each tensor that has rows. Zeros fill up the last ones.
  Values rows;
  Values shared;
  /// The numbers of the rows, as an int32 vector. Absent if the block is all of them.
  Value places;
};

struct BlockResults {
  /// Each has a row for each of the block's.
  Values rows;
  /// These are added up over the blocks.
  Values sums;
};

/// `whole.rows[0]` gives the number of rows along `dim`. Others may be broadcast along it. The
/// formula may use no value but its block's.
BlockResults in_blocks(const RowBlock& whole, std::int64_t dim, std::int64_t most_rows,
                       const std::function<BlockResults(const RowBlock&)>& formula);

}  // namespace wholeop::ops

// Runs a formula on a block of rows at a time, so that its temporaries stay small.
#pragma once

#include <functional>

#include "ops/context.h"

namespace wholeop::ops {

/// Whether it is a value at all. Lists of operands and results may have gaps.
inline bool is_given(Value x) { return x.builder != nullptr; }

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

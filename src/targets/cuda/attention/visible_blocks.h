// Which blocks of attention's scores a kernel can skip.
#pragma once

#include "targets/cuda/kernel.h"

namespace wholeop::cuda {

/// Bools of [batch or 1, blocks of queries, blocks of keys], which are false only where no weight
/// counts. Absent if nothing limits the keys.
Value visible_blocks(ops::Context& op, std::int64_t queries_at_once, std::int64_t keys_at_once);

/// The first true place along `dim`, and the end of the last, as int32 [batch or 1, blocks, 2].
Value ranges_along(Value visible, std::int64_t dim);

}  // namespace wholeop::cuda

// Products in which groups of rows each have a matrix of their own.
#pragma once

#include "ops/context.h"

namespace wholeop::ops {

/// `offsets` holds where each group's rows end.
struct GroupedProducts {
  /// Each group's rows of `a` times that group's matrix in `stack`, or times its transpose. Rows of
  /// no group give zeros.
  Value (*by_rows)(Value offsets, Value a, Value stack, bool is_transposed);
  /// For each group, the product of its rows of `a`, transposed, with its rows of `b`.
  Value (*by_terms)(Value offsets, Value a, Value b);
};

/// As loops over tiles of one size, so that no shape depends on the groups.
extern const GroupedProducts kTiledProducts;

}  // namespace wholeop::ops

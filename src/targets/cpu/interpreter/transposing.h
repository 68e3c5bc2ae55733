// Large copies in which source and target are contiguous along different dimensions, as between
// channels first and last. ATen goes in blocks only for a matrix, and else misses the cache at
// every element.
#pragma once

#include "targets/cpu/interpreter/array.h"

namespace wholeop::interpreter {

/// Gives false, and does nothing, for any other copy.
bool copy_transposed(const Array& source, const Array& target, const ir::Type& type);

}  // namespace wholeop::interpreter

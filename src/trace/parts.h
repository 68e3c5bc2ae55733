// Keeps a model whose shapes recur apart from the few small ops around it whose shapes grow, as in
// decoding with a static cache. The caller holds the EngineLock.
#pragma once

#include <vector>

#include "trace/cut.h"

namespace wholeop::trace {

/// For a cut that has no program, and differs from the last of its kind only in light ops before or
/// after the heavy ones: the values to compute first, and then those of the part that recurs. The
/// rest is light. For any other cut, nothing.
std::vector<std::vector<ValueRef>> parts_of(const Cut& cut, const compiler::Graph& graph);

}  // namespace wholeop::trace

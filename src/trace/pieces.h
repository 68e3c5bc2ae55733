// Divides a very long program that has to be compiled. XLA's time grows faster than a program's
// length, and the pieces of an unrolled loop or a stack of layers are mostly alike, so they share
// their programs. The caller holds the EngineLock.
#pragma once

#include <vector>

#include "trace/cut.h"

namespace wholeop::trace {

/// The values that each piece computes, in order. They leave out an optimizer's update, which stays
/// whole. For a cut that is not to be divided, nothing.
std::vector<std::vector<ValueRef>> pieces_of(const Cut& cut, const compiler::Graph& graph);

}  // namespace wholeop::trace

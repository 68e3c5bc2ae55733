// Lowers a graph to the module that users see, with its composites.
#pragma once

#include <cstddef>
#include <vector>

#include "ir/module.h"
#include "passes/graph.h"

namespace wholeop::passes {

struct BoundCheck {
  std::size_t node = 0;
  ops::Bound bound;
};

struct Lowered {
  /// Each op's origin is the index of its node.
  ir::Module module;
  /// The graph value that each argument of the main function stands for.
  std::vector<std::size_t> arguments;
  /// If there are any, one more result follows the outputs. It has two int64 values for each
  /// check: whether an index was out of range, and that index.
  std::vector<BoundCheck> checks;
};

/// Also runs the decompose pass, on the nodes whose treatment is Inline.
Lowered lower(const Graph& graph);

}  // namespace wholeop::passes

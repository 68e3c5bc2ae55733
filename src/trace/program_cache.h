// Compiled programs, found by comparing whole graphs. The caller holds the Lock.
#pragma once

#include <memory>
#include <vector>

#include "passes/graph.h"
#include "passes/lower.h"
#include "passes/select_kernels.h"
#include "trace/engine.h"

namespace wholeop::trace {

/// Its indices hold for every graph that it is found by.
struct Program {
  Handle executable;
  std::vector<std::size_t> arguments;
  std::vector<passes::NodeCheck> checks;
  passes::Outcomes outcomes;
};

/// Compiles if needed. A scalar starts as a constant; when the graph comes again with another
/// value for it, it is marked as varying, and the program is compiled once more.
std::shared_ptr<const Program> program_for(passes::Graph& graph);

}  // namespace wholeop::trace

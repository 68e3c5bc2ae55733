// Makes the module that XLA gets: lowered, with kernels in place of composites.
#pragma once

#include <vector>

#include "compiler/lower/lower.h"
#include "compiler/lower/user_composites.h"
#include "compiler/select/select_kernels.h"

namespace wholeop::compiler {

struct Finished {
  /// Its checks name nodes of the given graph.
  Lowered lowered;
  /// In the program's order.
  std::vector<Use> uses;
  /// If there are any, their result comes straight after the outputs.
  std::vector<Comparison> comparisons;
};

/// A user's composite with no kernel gives way to its body, whose own composites may have one. This
/// adds to `uses` why.
Expanded expand_for(const Graph& graph, const Destination& destination, std::vector<Use>& uses);

Finished finish(const Graph& graph, const Destination& destination);

/// For a module of ours that was parsed. It has no checks.
Finished finish(ir::Module module, const Options& options, const Destination& destination);

}  // namespace wholeop::compiler

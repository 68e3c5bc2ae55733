// Replaces composites by custom calls to kernels. XLA inlines composites, so this comes before it.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "ir/module.h"
#include "passes/comparisons.h"
#include "passes/graph.h"
#include "passes/target.h"

namespace wholeop::passes {

/// What became of the composites, by bare name.
struct Outcomes {
  std::map<std::string, std::int64_t> composites;
  std::map<std::string, std::int64_t> kernels;
  /// Why a use was left to its decomposition, or passed over by a user's kernel.
  std::map<std::string, std::string> declined;
};

struct Selected {
  Outcomes outcomes;
  /// If the target compares.
  std::vector<Replacement> replacements;
  /// Whether a kernel that was selected says so.
  bool may_raise = false;
};

/// `main` is what `graph` was lowered to.
Selected select_kernels(ir::Function& main, const Graph& graph, const Target& target);

}  // namespace wholeop::passes

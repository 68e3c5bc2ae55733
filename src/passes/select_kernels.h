// Replaces composites by custom calls to kernels. XLA inlines composites, so this comes before it.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "ir/kernel.h"
#include "ir/module.h"
#include "passes/graph.h"

namespace wholeop::passes {

/// What became of the composites, by bare name.
struct Outcomes {
  std::map<std::string, std::int64_t> composites;
  std::map<std::string, std::int64_t> kernels;
  /// Why a use was left to its decomposition.
  std::map<std::string, std::string> declined;
};

/// Turns the module that `graph` was lowered to into the one that XLA gets.
Outcomes select_kernels(ir::Module& module, const Graph& graph,
                        const std::vector<ir::Kernel>& kernels, const std::string& platform);

}  // namespace wholeop::passes

#include "passes/clean_up.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <string>
#include <vector>

namespace wholeop::passes {
namespace {

void sweep(ir::Module& module, ir::Function& function, std::set<std::string>& reached) {
  std::vector<bool> read(function.types.size());
  for (const ir::ValueId result : function.body.results) read[result] = true;
  const auto is_dead = [&](const ir::Op& op) {
    return std::ranges::none_of(op.results, [&](ir::ValueId result) { return read[result]; });
  };
  for (const ir::Op& op : std::views::reverse(function.body.ops)) {
    if (is_dead(op)) continue;
    for (const ir::ValueId operand : op.operands) read[operand] = true;
    const std::optional<ir::Composite>& composite = op.composite;
    if (!composite) continue;
    const std::string& name = composite->decomposition;
    if (reached.insert(name).second) sweep(module, module.decompositions.at(name), reached);
  }
  std::erase_if(function.body.ops, is_dead);
}

}  // namespace

void clean_up(ir::Module& module) {
  std::set<std::string> reached;
  sweep(module, module.main, reached);
  std::erase_if(module.decompositions,
                [&](const auto& named) { return !reached.contains(named.first); });
}

}  // namespace wholeop::passes

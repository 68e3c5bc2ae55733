#include "passes/finish.h"

#include <utility>

#include "passes/clean_up.h"
#include "passes/decompose.h"
#include "passes/hold_tables.h"
#include "passes/user_composites.h"

namespace wholeop::passes {
namespace {

/// Whether a kernel takes this composite of a user's. If none does, `outcomes` says why.
bool has_kernel(const Graph::Node& node, const Target& target, Outcomes& outcomes) {
  if (node.treatment == Treatment::Inline) return false;
  const ops::Call& call = *node.call;
  std::string reason = kLeftOut;
  if (node.treatment == Treatment::Kernel) {
    ir::Signature signature{.results = call.result_types(),
                            .attributes = call.attributes,
                            .result_places = call.result_places(),
                            .version = call.entry->version};
    for (const ops::Operand& operand : call.operands) signature.operands.push_back(operand.type);
    const Choice choice = choose_kernel(target, call.entry->name, signature, true);
    if (choice.kernel != nullptr) return true;
    reason = choice.declined.empty() ? kNoKernel : choice.declined;
  }
  ++outcomes.composites[call.entry->name];
  outcomes.declined[call.entry->name] = std::move(reason);
  return false;
}

void inline_helpers(ir::Module& module) {
  decompose(module, module.main,
            [](const ir::Op& op) { return op.composite && op.composite->version == 0; });
  // XLA may put its own approximation in place of a chlo composite. A composite would then differ
  // from its inlined decomposition.
  for (auto& [name, function] : module.decompositions) {
    decompose(module, function, [](const ir::Op& op) {
      return op.composite && op.composite->name.starts_with("chlo.");
    });
  }
  clean_up(module);
}

}  // namespace

Finished finish(const Graph& graph, const Target& target) {
  // A user's composite with no kernel gives way to its body, whose own composites may have one.
  Outcomes opened;
  const Expanded expanded =
      expand(graph, [&](const Graph::Node& node) { return has_kernel(node, target, opened); });
  Lowered lowered = lower_for_kernels(expanded.graph);
  for (NodeCheck& check : lowered.checks) check.node = expanded.sources[check.node];

  ir::Module& module = lowered.module;
  Selected selected = select_kernels(module.main, expanded.graph, target);
  Outcomes& outcomes = selected.outcomes;
  for (const auto& [name, count] : opened.composites) outcomes.composites[name] += count;
  outcomes.declined.merge(opened.declined);
  if (selected.may_raise) module.main.donations.clear();
  std::vector<Comparison> comparisons =
      add_comparisons(module, selected.replacements, graph.outputs.size());

  inline_helpers(module);
  for (const ir::Kernel& kernel : target.kernels) {
    const bool is_hold = kernel.composite == "composite.hold" && kernel.platform == target.platform;
    if (is_hold && !outcomes.kernels.empty()) hold_tables(module.main, kernel);
  }
  return {std::move(lowered), std::move(outcomes), std::move(comparisons), selected.may_raise};
}

}  // namespace wholeop::passes

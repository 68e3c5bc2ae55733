#include "compiler/finish.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "compiler/foreign/products.h"
#include "compiler/foreign/upgrading.h"
#include "compiler/lower/clean_up.h"
#include "compiler/lower/decompose.h"
#include "compiler/lower/user_composites.h"
#include "compiler/shard/partition.h"

namespace wholeop::compiler {
namespace {

Use use_of(const Graph::Node& node, Fate fate, std::string reason) {
  Use use{.name = node.call->entry->name,
          .fate = fate,
          .reason = std::move(reason),
          .place = node.source};
  for (const ops::Operand& operand : node.call->operands)
    use.operands.push_back(to_string(operand.type));
  for (const ops::Result& result : node.call->results)
    use.results.push_back(to_string(result.type));
  return use;
}

/// Whether a kernel takes this composite of a user's. If none does, `uses` says why.
bool has_kernel(const Graph::Node& node, const Destination& destination, std::vector<Use>& uses) {
  const ops::Call& call = *node.call;
  if (node.treatment == Treatment::Inline) {
    uses.push_back(use_of(node, Fate::Decomposed, kSwitchedOff));
    return false;
  }
  std::string reason = kLeftOut;
  if (node.treatment == Treatment::Kernel) {
    ir::Signature signature{.results = call.result_types(),
                            .attributes = call.attributes,
                            .result_places = call.result_places(),
                            .version = call.entry->version};
    for (const ops::Operand& operand : call.operands) signature.operands.push_back(operand.type);
    const Choice choice = choose_kernel(destination, call.entry->name, signature, true);
    if (choice.kernel != nullptr) return true;
    reason = choice.declined.empty() ? kNoKernel : choice.declined;
  }
  uses.push_back(use_of(node, Fate::Kept, std::move(reason)));
  return false;
}

void inline_helpers(ir::Module& module) {
  // XLA may put its own approximation in place of a chlo composite. A composite would then differ
  // from its inlined decomposition.
  const auto is_helper = [](const ir::Op& op, size_t, const ir::Function&) {
    return op.composite && (op.composite->version == 0 || op.composite->name.starts_with("chlo."));
  };
  for (ir::Function* function : module.functions()) decompose(module, *function, is_helper);
  clean_up(module);
}

/// Leaves only the composites that are a whole node, and not a part of a primitive.
void inline_parts(ir::Module& module, const std::vector<Graph::Node>& nodes) {
  decompose(module, module.main, [&](const ir::Op& op, size_t origin, const ir::Function&) {
    return op.composite && op.composite->name != nodes[origin].call->entry->composite_name();
  });
}

/// A module with its composites whole, and what is known of them beyond what it says.
struct Source {
  Lowered lowered;
  size_t outputs = 0;
  /// Of the composites that are gone already.
  std::vector<Use> uses;
  std::function<Offer(const ir::Op&)> offer;
  /// Only a module with a mesh needs it.
  std::function<ops::Splits(const ir::Op&)> splits;
  /// The place that a use is reported at, for the origin of its op.
  std::function<size_t(size_t)> place = std::identity();
};

Finished finish(Source source, const Destination& destination) {
  ir::Module& module = source.lowered.module;
  Selected selected;
  if (module.distribution.mesh != nullptr) {
    partition(module, source.offer, source.splits, destination, selected);
  } else {
    select_kernels(module.main, source.offer, destination, selected);
  }
  for (Use& use : selected.uses) {
    use.place = source.place(use.place);
    source.uses.push_back(std::move(use));
  }
  sort_by_place(source.uses);

  if (selected.may_raise) module.main.donations.clear();
  std::vector<Comparison> comparisons =
      add_comparisons(module, selected.replacements, source.outputs);
  inline_helpers(module);
  if (const auto passes = destination.target().after_kernels)
    passes(module, std::ranges::count(source.uses, Fate::Kernel, &Use::fate) > 0);
  return {std::move(source.lowered), std::move(source.uses), std::move(comparisons)};
}

}  // namespace

Expanded expand_for(const Graph& graph, const Destination& destination, std::vector<Use>& uses) {
  return expand(graph,
                [&](const Graph::Node& node) { return has_kernel(node, destination, uses); });
}

Finished finish(const Graph& graph, const Destination& destination) {
  Source source{.outputs = graph.outputs.size()};
  const Expanded expanded = expand_for(graph, destination, source.uses);
  const std::vector<Graph::Node>& nodes = expanded.graph.nodes;
  for (const Graph::Node& node : nodes) {
    if (node.call->entry->is_composite() && node.treatment == Treatment::Inline)
      source.uses.push_back(use_of(node, Fate::Decomposed, kSwitchedOff));
  }
  source.lowered = lower_for_kernels(expanded.graph, destination.target());
  for (NodeCheck& check : source.lowered.checks) check.node = expanded.sources[check.node];
  if (graph.mesh != nullptr) inline_parts(source.lowered.module, nodes);

  source.offer = [&](const ir::Op& op) {
    const Graph::Node& node = nodes[op.origin];
    return Offer{node.treatment == Treatment::Kernel, node.call->result_places(),
                 node.call->precision};
  };
  source.splits = [&](const ir::Op& op) { return splits_of(*nodes[op.origin].call); };
  source.place = [&](size_t origin) { return nodes[origin].source; };
  return finish(std::move(source), destination);
}

Finished finish(ir::Module module, const Options& options, const Destination& destination) {
  ParsedModule parsed(std::move(module));
  if (treatment(ops::entry("mm"), options, options) == Treatment::Kernel) name_products(parsed);
  parsed.decompose([&](const std::string& name) {
    return !options.composites.names.contains(name) || options.decompose.names.contains(name);
  });
  const auto chooses = [&](const std::string& name) {
    return options.kernels.names.contains(name);
  };
  upgrade_for_kernels(parsed, chooses, destination);
  parsed.open_for_kernels(chooses, destination);
  const size_t outputs = parsed.module.main.body.results.size();
  return finish(Source{.lowered = {.module = std::move(parsed.module)},
                       .outputs = outputs,
                       .uses = std::move(parsed.selected.uses),
                       .offer = [&](const ir::Op& op) { return offer_for(op, chooses); }},
                destination);
}

}  // namespace wholeop::compiler

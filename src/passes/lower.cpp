#include "passes/lower.h"

#include <optional>
#include <utility>

#include "ops/emit.h"
#include "passes/clean_up.h"
#include "passes/decompose.h"
#include "passes/user_composites.h"

namespace wholeop::passes {
namespace {

class Lowering {
 public:
  Lowering(const Graph& graph, Lowered& lowered, bool is_for_kernels)
      : graph_(graph),
        lowered_(lowered),
        is_for_kernels_(is_for_kernels),
        builder_(lowered.module, is_for_kernels ? graph.mesh : nullptr),
        values_(graph.values.size()) {}

  void run() {
    for (const size_t input : graph_.inputs) value(input);
    for (size_t i = 0; i < graph_.nodes.size(); ++i) lower_node(i);
    ir::Values results;
    for (const size_t output : graph_.outputs) results.push_back(value(output));
    if (!flags_.empty()) results.push_back(concatenate(flags_, 0));
    builder_.set_results(results);
    if (graph_.mesh != nullptr) annotate(lowered_.module.distribution, results.size());

    for (size_t i = 0; i < lowered_.arguments.size(); ++i) {
      const auto donation = graph_.donations.find(lowered_.arguments[i]);
      if (donation != graph_.donations.end()) lowered_.module.main.donations[i] = donation->second;
    }
  }

 private:
  [[nodiscard]] ir::ShardingRef sharding_of(size_t id) const {
    const ir::ShardingRef given = graph_.values[id].sharding;
    if (given == nullptr || graph_.mesh == nullptr) return nullptr;
    return given->mesh == *graph_.mesh ? given : replicated(*graph_.mesh, std::ssize(given->axes));
  }

  void annotate(ir::Distribution& distribution, size_t results) const {
    distribution.mesh = graph_.mesh;
    for (const size_t id : lowered_.arguments) distribution.arguments.push_back(sharding_of(id));
    for (const size_t id : graph_.outputs) distribution.results.push_back(sharding_of(id));
    distribution.results.resize(results, replicated(*graph_.mesh, 1));
  }

  ir::Value constrained(ir::Value x, ir::ShardingRef sharding) {
    if (sharding == nullptr) return x;
    return builder_.emit(ir::kShardingConstraint, {x}, x.type(),
                         {{"sharding", sharding_attribute(sharding)}});
  }

  void lower_node(size_t index) {
    const Graph::Node& node = graph_.nodes[index];
    builder_.set_origin(index);
    ir::Values operands;
    std::map<size_t, ir::Number> constants;
    for (const size_t id : node.operands) {
      const Graph::Value& operand = graph_.values[id];
      if (operand.number && !operand.varies) constants[operands.size()] = *operand.number;
      operands.push_back(value(id));
    }
    if (node.checked_at != nullptr) {
      for (auto& [check, flag] : ops::emit_checks(builder_, *node.call, operands)) {
        flags_.push_back(flag);
        lowered_.checks.push_back({index, std::move(check)});
      }
    }
    ir::Values results;
    if (node.call->entry->is_users()) {
      results = emit_user_composite(builder_, graph_, node, operands);
    } else if (is_for_kernels_ && node.treatment == Treatment::Kernel) {
      const auto splittable = graph_.mesh != nullptr ? splits_of(*node.call).emit : nullptr;
      results =
          (splittable != nullptr ? splittable : ops::emit_whole)(builder_, *node.call, operands);
    } else {
      results = emit(builder_, *node.call, operands, std::move(constants));
    }
    for (size_t i = 0; i < results.size(); ++i)
      values_[node.results[i]] = constrained(results[i], sharding_of(node.results[i]));
    if (node.call->entry->traits.collective) {
      lowered_.module.distribution.replicas =
          get(node.call->attributes, "replicas").as<std::int64_t>();
    }
  }

  /// Inputs and scalars enter the function where they are first used.
  ir::Value value(size_t id) {
    ir::Value& known = values_[id];
    if (known.builder != nullptr) return known;
    const Graph::Value& leaf = graph_.values[id];
    if (leaf.number && !leaf.varies) return known = constant(builder_, *leaf.type, *leaf.number);
    lowered_.arguments.push_back(id);
    return known = builder_.add_argument(*leaf.type);
  }

  const Graph& graph_;
  Lowered& lowered_;
  bool is_for_kernels_;
  ir::Builder builder_;
  ir::Values values_;
  ir::Values flags_;
};

Lowered lower_as(const Graph& graph, bool is_for_kernels) {
  Lowered lowered;
  Lowering(graph, lowered, is_for_kernels).run();
  decompose(lowered.module, lowered.module.main,
            [&](const ir::Op&, size_t origin, const ir::Function&) {
              return graph.nodes[origin].treatment == Treatment::Inline;
            });
  clean_up(lowered.module);
  return lowered;
}

}  // namespace

Lowered lower(const Graph& graph) {
  const auto is_kept = [](const Graph::Node& node) { return node.treatment != Treatment::Inline; };
  const Expanded expanded = expand(graph, is_kept);
  Lowered lowered = lower_as(expanded.graph, false);
  for (ir::Op& op : lowered.module.main.body.ops) op.origin = expanded.sources[op.origin];
  for (NodeCheck& check : lowered.checks) check.node = expanded.sources[check.node];
  return lowered;
}

Lowered lower_for_kernels(const Graph& graph) { return lower_as(graph, true); }

}  // namespace wholeop::passes

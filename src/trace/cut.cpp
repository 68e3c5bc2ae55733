#include "trace/cut.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "compiler/fuse/fuse.h"
#include "runtime/findings.h"
#include "trace/record.h"

namespace wholeop::trace {
namespace {

bool has_error(const ValueRef& value) { return value->error != nullptr; }

/// Gives whether there were any.
bool spread_errors(const Nodes& nodes) {
  bool any = false;
  for (const auto& node : nodes) {
    const auto failed = std::ranges::find_if(node->operands, has_error);
    if (failed == node->operands.end()) continue;
    any = true;
    for (const auto& weak : node->results) {
      if (const ValueRef result = weak.lock()) {
        result->error = (*failed)->error;
        result->node.reset();
      }
    }
  }
  return any;
}

/// Fusing must not take an op away from a kernel, unless the result has one that counts as much. A
/// user's counts for more than a built-in one, and a gradient's counts for its op.
bool is_worth_fusing(std::string_view part, std::string_view whole) {
  const std::string& platform = runtime::engine().platform();
  int of_part = 0;
  int of_whole = 0;
  for (const ir::Kernel& kernel : runtime::engine().kernels()) {
    if (kernel.platform != platform) continue;
    const int rank = kernel.is_users ? 2 : 1;
    if (kernel.composite.starts_with(part)) of_part = std::max(of_part, rank);
    if (kernel.composite.starts_with(whole)) of_whole = std::max(of_whole, rank);
  }
  return of_part <= of_whole;
}

compiler::Stage stage_of(const Node& node) {
  using enum compiler::Stage;
  if (node.is_recomputed) return Recomputation;
  return node.is_backward ? Backward : Forward;
}

bool has_collectives(const compiler::Graph& graph) {
  return std::ranges::any_of(graph.nodes,
                             [](const auto& node) { return node.call->entry->traits.collective; });
}

/// A program with collectives, or one that compares kernels, takes its tensors whole.
const ir::Mesh* mesh_for(const compiler::Graph& graph) {
  const auto split =
      std::ranges::find_if(graph.values, ir::is_split, &compiler::Graph::Value::sharding);
  if (split == graph.values.end() || runtime::findings_reader() != nullptr) return nullptr;
  return has_collectives(graph) ? nullptr : &split->sharding->mesh;
}

class CutBuilder {
 public:
  CutBuilder(const std::vector<ValueRef>& roots, Nodes more) {
    // Another thread may have run some while this one waited for the engine.
    std::erase_if(more, [](const auto& node) { return node->has_run; });
    cut_.nodes = ancestors(roots, more);
    if (spread_errors(cut_.nodes)) {
      std::erase_if(
          more, [](const auto& node) { return std::ranges::any_of(node->operands, has_error); });
      cut_.nodes = ancestors(roots, more);
    }
    for (const auto& node : cut_.nodes) add_node(*node);
  }

  size_t index_of(const ValueRef& value) {
    const auto [found, is_new] = indices_.try_emplace(value.get(), cut_.values.size());
    if (!is_new) return found->second;
    if (!value->buffer && !value->number) {
      throw Error("a tensor that autograd saved inside a composite has no value outside it");
    }
    add_value(value, value->type);
    return found->second;
  }

  void add_output(size_t index) { cut_.graph.outputs.push_back(index); }

  void discount_superseded(Journal& journal) {
    const auto is_run = [&](const Value& value) { return indices_.contains(&value); };
    for (const Value* const old : journal.superseded(is_run)) {
      if (const auto found = indices_.find(old); found != indices_.end()) ++readers_[found->second];
    }
  }

  void keep_held_and_donate_the_rest() {
    std::unordered_map<std::uint64_t, size_t> donors;
    for (size_t i = 0; i < cut_.values.size(); ++i) {
      const ValueRef& value = cut_.values[i];
      if (!value) continue;
      // The cut itself holds one reference.
      const bool is_held = value.use_count() > readers_[i] + 1;
      if (value->node && is_held) add_output(i);
      if (value->buffer && !is_held) donors[value->id] = i;
      value->is_spent = !is_held && !value->number;
    }
    // Another process can end it half way.
    if (has_collectives(cut_.graph)) return;
    for (size_t i = 0; i < cut_.graph.outputs.size(); ++i) {
      const Value& output = *cut_.values[cut_.graph.outputs[i]];
      const auto donor = donors.find(output.replaces);
      if (donor != donors.end() && cut_.values[donor->second]->type == output.type) {
        cut_.graph.donations.try_emplace(donor->second, i);
      }
    }
  }

  Cut finish() && {
    cut_.options = recording().options;
    cut_.graph.options = cut_.options.get();
    cut_.graph.mesh = mesh_for(cut_.graph);
    fuse_optimizers(cut_.graph);
    if (is_worth_fusing("composite.cross_entropy", "composite.linear_cross_entropy"))
      fuse_linear_cross_entropy(cut_.graph);
    for (compiler::Graph::Node& node : cut_.graph.nodes) {
      node.treatment = treatment(*node.call->entry, *node.options, *cut_.options);
    }
    return std::move(cut_);
  }

 private:
  void add_node(const Node& node) {
    compiler::Graph::Node added{.call = node.call,
                                .options = node.options.get(),
                                .checked_at = node.checked_at ? &*node.checked_at : nullptr,
                                .stage = stage_of(node),
                                .optimizer = node.optimizer,
                                .adam = node.adam.get(),
                                .source = cut_.graph.nodes.size()};
    for (const ValueRef& operand : node.operands) {
      added.operands.push_back(index_of(operand));
      ++readers_[added.operands.back()];
    }
    for (size_t i = 0; i < node.results.size(); ++i) {
      const ValueRef result = node.results[i].lock();
      added.results.push_back(cut_.values.size());
      if (result) indices_[result.get()] = cut_.values.size();
      add_value(result, node.call->results[i].type);
    }
    cut_.graph.nodes.push_back(std::move(added));
  }

  void add_value(const ValueRef& value, const ir::Type& type) {
    cut_.graph.values.push_back({&type, value ? value->number : std::nullopt,
                                 value && value->varies, value ? value->sharding : nullptr});
    cut_.values.push_back(value);
    readers_.push_back(0);
  }

  Cut cut_;
  std::unordered_map<const Value*, size_t> indices_;
  std::vector<long> readers_;
};

}  // namespace

Nodes ancestors(const std::vector<ValueRef>& roots, const Nodes& more) {
  Nodes nodes;
  std::unordered_set<const Node*> seen;
  const auto add = [&](const std::shared_ptr<Node>& node) {
    if (node && seen.insert(node.get()).second) nodes.push_back(node);
  };
  const auto visit = [&](const ValueRef& value) { add(value->node); };
  std::ranges::for_each(more, add);
  std::ranges::for_each(roots, visit);
  // NOLINTNEXTLINE(modernize-loop-convert): visiting appends to `nodes`.
  for (size_t i = 0; i < nodes.size(); ++i) std::ranges::for_each(nodes[i]->operands, visit);
  std::ranges::sort(nodes, {}, [](const auto& node) { return node->sequence; });
  return nodes;
}

Cut cut_to_run(const std::vector<ValueRef>& roots, const Nodes& more, Journal& journal) {
  CutBuilder builder(roots, more);
  builder.discount_superseded(journal);
  builder.keep_held_and_donate_the_rest();
  return std::move(builder).finish();
}

Cut cut_to_show(const std::vector<ValueRef>& roots, const Nodes& more) {
  CutBuilder builder(roots, more);
  for (const ValueRef& root : roots) {
    if (root->error) throw Error(*root->error);
    builder.add_output(builder.index_of(root));
  }
  return std::move(builder).finish();
}

}  // namespace wholeop::trace

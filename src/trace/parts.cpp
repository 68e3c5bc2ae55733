#include "trace/parts.h"

#include <algorithm>
#include <cstdint>
#include <optional>

#include "runtime/families.h"

namespace wholeop::trace {
namespace {

enum Part : std::uint8_t { kBefore, kRecurring, kAfter };

/// A step, or work that other processes share, stands or falls whole.
bool is_divisible(const compiler::Graph::Node& node) {
  return node.stage == compiler::Stage::Forward && node.optimizer == compiler::Optimizer::None &&
         !node.call->entry->traits.collective;
}

/// The part of each value's node. Inputs count as coming before.
std::optional<std::vector<Part>> divide(const compiler::Graph& graph,
                                        const std::vector<bool>& changed) {
  std::vector<Part> parts(graph.values.size(), kBefore);
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    const compiler::Graph::Node& node = graph.nodes[i];
    Part part = kBefore;
    for (const size_t operand : node.operands) part = std::max(part, parts[operand]);
    if (changed[i] && part != kBefore) part = kAfter;
    if (!runtime::is_light(node)) {
      if (changed[i] || part == kAfter) return std::nullopt;
      part = kRecurring;
    }
    for (const size_t result : node.results) parts[result] = part;
  }
  if (std::ranges::count(parts, kRecurring) == 0) return std::nullopt;

  // What has not changed and needs nothing heavy goes with the first part that reads it.
  std::vector<std::optional<Part>> first_reader(graph.values.size());
  for (size_t i = graph.nodes.size(); i-- > 0;) {
    const compiler::Graph::Node& node = graph.nodes[i];
    Part part = parts[node.results.front()];
    if (part == kBefore && !changed[i]) {
      part = kAfter;
      for (const size_t result : node.results)
        part = std::min(part, first_reader[result].value_or(kRecurring));
      for (const size_t result : node.results) parts[result] = part;
    }
    for (const size_t operand : node.operands)
      first_reader[operand] = std::min(part, first_reader[operand].value_or(part));
  }
  return parts;
}

}  // namespace

std::vector<std::vector<ValueRef>> parts_of(const Cut& cut, const compiler::Graph& graph) {
  if (graph.mesh != nullptr || graph.stays_on_host || graph.values.size() != cut.values.size() ||
      !std::ranges::all_of(graph.nodes, is_divisible))
    return {};
  const std::shared_ptr<runtime::Family> family = runtime::Family::of(graph);
  const std::vector<bool> changed = family->changed_nodes(graph);
  if (std::ranges::count(changed, true) == 0) return {};
  const auto parts = divide(graph, changed);
  if (!parts || runtime::has_program(graph)) return {};
  family->add(graph, std::nullopt, runtime::Family::Fate::Divided);

  std::vector<std::vector<ValueRef>> roots(kAfter);
  const auto add = [&](size_t index, Part reader) {
    const ValueRef& value = cut.values[index];
    if (value->node && (*parts)[index] < reader) roots[(*parts)[index]].push_back(value);
  };
  for (const size_t output : graph.outputs) add(output, kAfter);
  for (const compiler::Graph::Node& node : graph.nodes) {
    for (const size_t operand : node.operands) add(operand, (*parts)[node.results.front()]);
  }
  return roots;
}

}  // namespace wholeop::trace

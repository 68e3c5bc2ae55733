#include "trace/deferral.h"

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <unordered_map>

#include "compiler/fuse/fuse.h"

namespace wholeop::trace {
namespace {

const std::shared_ptr<const void>& for_ever() {
  static const auto& token = *new std::shared_ptr<const void>(std::make_shared<bool>());
  return token;
}

bool may_hold_logits(const Cut& cut) {
  std::set<std::int64_t> widths;
  for (const auto& node : cut.nodes) {
    if (const std::int64_t classes = compiler::classes_of(*node->call); classes > 0)
      widths.insert(classes);
  }
  return !widths.empty() && std::ranges::any_of(cut.outputs, [&](size_t output) {
    const Value& value = *cut.values[output];
    return value.type.rank() > 1 && widths.contains(value.type.shape.back()) &&
           value.node->optimizer == compiler::Optimizer::None;
  });
}

/// Their places among the cut's nodes. Deferring is always right, so the scalars do not count.
std::vector<size_t> makers_in(const Cut& cut) {
  struct Known {
    std::vector<size_t> places;
    std::vector<std::shared_ptr<const void>> referents;
  };
  constexpr size_t kMostKnown = 64;
  static auto& known = *new std::unordered_map<std::string, Known>;
  runtime::Trace trace = cut.trace();
  if (const auto found = known.find(trace.key); found != known.end()) return found->second.places;
  if (!cut.fuses_losses()) return {};
  std::vector<size_t> places = makers_of_held_logits(cut.unfused_graph());
  if (known.size() >= kMostKnown) known.clear();
  known.emplace(std::move(trace.key), Known{places, trace.referents()});
  return places;
}

/// For a node with one result.
ValueRef copy_of(const Node& node, const Value& result) {
  const auto copy = std::make_shared<Node>(node.owner);
  copy->call = node.call;
  copy->operands = node.operands;
  copy->options = node.options;
  copy->sequence = node.sequence;
  copy->depth = node.depth;
  copy->is_backward = node.is_backward;
  copy->is_recomputed = node.is_recomputed;
  copy->pass = node.pass;
  copy->needs_floats = node.needs_floats;
  copy->needs_check = node.needs_check;
  ValueRef value = std::make_shared<Value>(result.type, node.call);
  value->node = copy;
  value->sharding = result.sharding;
  copy->results.emplace_back(value);
  return value;
}

}  // namespace

bool defer_logits(const Cut& cut, const std::vector<ValueRef>& read) {
  // What syncs with no backward pass is an evaluation, which goes on to read what it has kept.
  const auto is_backward = [](const auto& node) { return node->is_backward; };
  if (!may_hold_logits(cut) || (read.empty() && std::ranges::none_of(cut.nodes, is_backward)))
    return false;
  std::set<const Node*> makers;
  for (const size_t place : makers_in(cut)) makers.insert(cut.nodes[place].get());
  const auto is_made = [&](const ValueRef& value) { return makers.contains(value->node.get()); };
  const auto is_abandoned = [](const Node* node) { return !node->owner; };
  if (makers.empty() || std::ranges::any_of(read, is_made) ||
      std::ranges::any_of(makers, is_abandoned))
    return false;

  std::map<const Value*, ValueRef> copies;
  for (const auto& node : cut.nodes) {
    Node* reader = node.get();
    if (makers.contains(reader)) {
      const ValueRef result = node->results[0].lock();
      reader = (copies[result.get()] = copy_of(*node, *result))->node.get();
      node->shelved_by = for_ever();
      // The gradient that it was part of must not seem pending.
      node->pass = nullptr;
    }
    for (ValueRef& operand : reader->operands) {
      if (is_made(operand)) operand = copies.at(operand.get());
    }
  }
  return true;
}

bool is_deferred(const ValueRef& value) {
  return value->node && value->node->shelved_by.lock() == for_ever();
}

}  // namespace wholeop::trace

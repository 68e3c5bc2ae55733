#include "trace/capture.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "trace/lane.h"
#include "trace/record.h"
#include "trace/storage.h"

namespace wholeop::trace {
namespace {

constexpr const char* kCaptured = "uses a tensor that is not among its arguments";
constexpr const char* kPassIt =
    "Pass that tensor as an argument, or make it a parameter or a buffer of the marked module.";

}  // namespace

Capture::Capture(std::string composite)
    : composite_(std::move(composite)), id_(take_id()), scopes_{id_} {}

void Capture::enter() {
  push();
  entered_at_ = take_id();
}

Error Capture::refusal(const std::string& deed, const Remedy& remedy) const {
  if (composite_.empty()) return Error("it " + deed);
  return Error("the composite '" + composite_ + "' " + deed + ". " + remedy.in_composite);
}

void Capture::require_readable(const Storage& storage) const {
  if (!scopes_.contains(storage.scope))
    throw refusal(std::string("captures a tensor: it ") + kCaptured, {kPassIt});
}

void Capture::note(const std::shared_ptr<Node>& node) {
  nodes_.push_back(node);
  for (const auto& weak : node->results) {
    if (const ValueRef result = weak.lock()) producers_[result->id] = node;
  }
}

void Capture::note_new(Storage& storage) { storage.scope = id_; }

bool Capture::note_written(Storage& storage) {
  storages_.push_back(storage.weak_from_this());
  return true;
}

std::shared_ptr<const ops::Body> Capture::finish(const std::vector<ValueRef>& operands,
                                                 const std::vector<ValueRef>& results) const {
  auto body = std::make_shared<ops::Body>();
  std::unordered_map<const Value*, size_t> numbers;
  size_t count = 0;
  for (const ValueRef& operand : operands) numbers[operand.get()] = count++;

  std::vector<const Node*> nodes;
  std::unordered_set<const Node*> seen;
  const auto visit = [&](const ValueRef& value) {
    if (numbers.contains(value.get())) return;
    if (value->number) {
      numbers[value.get()] = count++;
      body->literals.push_back({value->type, *value->number});
      return;
    }
    const auto found = producers_.find(value->id);
    if (found == producers_.end()) throw refusal(kCaptured, {kPassIt});
    if (seen.insert(found->second.get()).second) nodes.push_back(found->second.get());
  };
  std::ranges::for_each(results, visit);
  for (const auto& node : nodes_) {
    if (node->checked_at && node->sequence > entered_at_ && seen.insert(node.get()).second)
      nodes.push_back(node.get());
  }
  // NOLINTNEXTLINE(modernize-loop-convert): visiting appends to `nodes`.
  for (size_t i = 0; i < nodes.size(); ++i) std::ranges::for_each(nodes[i]->operands, visit);
  std::ranges::sort(nodes, {}, &Node::sequence);

  for (const Node* node : nodes) {
    ops::Body::Step step{.call = node->call, .is_checked = node->checked_at != nullptr};
    for (const ValueRef& operand : node->operands)
      step.operands.push_back(numbers.at(operand.get()));
    for (const auto& result : node->results) numbers[result.lock().get()] = count++;
    body->steps.push_back(std::move(step));
  }
  for (const ValueRef& result : results) body->results.push_back(numbers.at(result.get()));
  return body;
}

bool Capture::has_escapes() const {
  return std::ranges::any_of(storages_, [](const std::weak_ptr<Storage>& weak) {
    const auto storage = weak.lock();
    return storage && !storage->is_private;
  });
}

void Capture::release(const std::vector<ValueRef>& stand_ins, const std::vector<ValueRef>& values) {
  auto* const innermost = dynamic_cast<Capture*>(current());
  for (size_t i = 0; i < stand_ins.size(); ++i) {
    const ValueRef& stand_in = stand_ins[i];
    if (stand_in->node || stand_in->buffer || stand_in->error) continue;
    stand_in->error = values[i]->error;
    if (stand_in->error) continue;
    stand_in->node = copy_of(values[i], stand_in->type)->node;
    stand_in->node->results = {stand_in};
    if (innermost != nullptr) innermost->producers_[stand_in->id] = stand_in->node;
  }
  // The values may be younger than the nodes that now depend on them.
  for (const auto& node : std::exchange(nodes_, {})) {
    node->sequence = take_id();
    if (innermost != nullptr) {
      innermost->note(node);
    } else if (node->checked_at && is_live()) {
      lane().add_check(node);
    }
  }
  if (innermost != nullptr) innermost->scopes_.insert(scopes_.begin(), scopes_.end());
  for (const auto& weak : std::exchange(storages_, {})) {
    if (const auto storage = weak.lock()) storage->list();
  }
}

}  // namespace wholeop::trace

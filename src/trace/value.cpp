#include "trace/value.h"

#include <algorithm>
#include <atomic>
#include <iterator>
#include <utility>

#include "runtime/per_thread.h"

namespace wholeop::trace {
namespace {

/// Any thread may read it, but only the holder of the Lock advances it.
std::atomic<std::uint64_t> next_id{1};

}  // namespace

Value::Value(ir::Type type) : Value(std::make_shared<const ir::Type>(std::move(type))) {}

Value::Value(const ir::Type& type, std::shared_ptr<const void> keeper)
    : type(type), keeper(std::move(keeper)), id(take_id()) {}

Node::Node(std::shared_ptr<NodeCount> owner) : sequence(take_id()), owner(std::move(owner)) {
  ++*this->owner;
}

void Node::abandon() {
  if (owner) --*std::exchange(owner, nullptr);
}

// The outermost destructor frees the whole chain in a loop, since recursion would overflow the
// stack.
Node::~Node() {  // NOLINT(bugprone-exception-escape): out of memory here cannot be recovered from.
  abandon();
  auto& backlog = runtime::per_thread<std::vector<ValueRef>*>();
  if (backlog != nullptr) {
    std::ranges::move(operands, std::back_inserter(*backlog));
    return;
  }
  backlog = &operands;
  while (!operands.empty()) {
    const ValueRef last = std::move(operands.back());
    operands.pop_back();
  }
  backlog = nullptr;
}

bool is_pending(const Node& node) {
  return std::ranges::any_of(node.results, [](const std::weak_ptr<Value>& weak) {
    const ValueRef result = weak.lock();
    return result && result->node;
  });
}

bool is_constant(const Value& value) {
  return value.node && std::ranges::all_of(value.node->operands, [](const ValueRef& operand) {
           return operand->number.has_value();
         });
}

std::uint64_t next_value_id() { return next_id; }

std::uint64_t take_id() {
  const std::uint64_t id = next_id.load(std::memory_order_relaxed);
  next_id.store(id + 1, std::memory_order_relaxed);
  return id;
}

}  // namespace wholeop::trace

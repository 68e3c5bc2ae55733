#include "trace/value.h"

#include <atomic>
#include <iterator>
#include <utility>

namespace wholeop::trace {
namespace {

std::atomic<std::uint64_t> next_id{1};
std::atomic<std::int64_t> node_count{0};

}  // namespace

Value::Value(ir::Type type) : type(std::move(type)), id(next_id++) {}

Node::Node() : sequence(next_id++) { ++node_count; }

// The outermost destructor frees the whole chain in a loop, since recursion would overflow the
// stack.
Node::~Node() {  // NOLINT(bugprone-exception-escape): out of memory here cannot be recovered from.
  --node_count;
  thread_local std::vector<ValueRef>* backlog = nullptr;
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

std::int64_t pending_node_count() { return node_count; }
std::uint64_t next_value_id() { return next_id; }
std::uint64_t take_id() { return next_id++; }

}  // namespace wholeop::trace

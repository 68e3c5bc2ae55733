#include "trace/capture.h"

#include <string>
#include <unordered_map>
#include <utility>

#include "trace/cut.h"
#include "trace/record.h"

namespace wholeop::trace {
namespace {

Capture* innermost = nullptr;

}  // namespace

Capture::Capture() : outer_(std::exchange(innermost, this)), depth_(recording().depth) {}

Capture::~Capture() {
  innermost = outer_;
  recording().depth = depth_;
}

Capture* Capture::current() { return innermost; }

ValueRef Capture::add_operand(const ir::Type& type) {
  return operands_.emplace_back(std::make_shared<Value>(type));
}

ValueRef Capture::add_literal(const ir::Type& type, const void* data) {
  const auto size = static_cast<size_t>(type.elements() * byte_width(type.dtype));
  literals_.emplace_back(std::make_shared<Value>(type),
                         std::string(static_cast<const char*>(data), size));
  return literals_.back().first;
}

std::shared_ptr<const ops::Body> Capture::finish(const std::vector<ValueRef>& results) const {
  auto body = std::make_shared<ops::Body>();
  std::unordered_map<const Value*, size_t> numbers;
  size_t count = 0;
  const auto number_of = [&](const ValueRef& value) {
    const auto found = numbers.find(value.get());
    if (found == numbers.end()) throw Error("it reads a tensor that is not among its arguments");
    return found->second;
  };

  for (const ValueRef& operand : operands_) numbers[operand.get()] = count++;
  for (const auto& [value, bytes] : literals_) {
    numbers[value.get()] = count++;
    body->literals.push_back({.type = value->type, .bytes = bytes});
  }
  const std::vector<std::shared_ptr<Node>> nodes = ancestors(results);
  for (const auto& node : nodes) {
    for (const ValueRef& operand : node->operands) {
      if (!operand->number || !numbers.try_emplace(operand.get(), count).second) continue;
      ++count;
      body->literals.push_back({.type = operand->type, .number = operand->number});
    }
  }
  for (const auto& node : nodes) {
    ops::Body::Step step{.call = node->call, .is_checked = node->checked_at.has_value()};
    for (const ValueRef& operand : node->operands) step.operands.push_back(number_of(operand));
    for (const auto& result : node->results) numbers[result.lock().get()] = count++;
    body->steps.push_back(std::move(step));
  }
  for (const ValueRef& result : results) body->results.push_back(number_of(result));
  return body;
}

}  // namespace wholeop::trace

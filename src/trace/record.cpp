#include "trace/record.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "ops/catalogue.h"
#include "trace/lane.h"
#include "trace/sink.h"

namespace wholeop::trace {
namespace {

std::optional<ops::IndexRange> range_of_result(const Node& node) {
  if (!is_integer(node.call->results.back().type.dtype) ||
      node.call->entry->traits.range == nullptr)
    return std::nullopt;
  ops::IndexRanges ranges;
  for (const ValueRef& operand : node.operands) {
    ranges.push_back(operand->range);
    // Padding takes its value as a float even for integers.
    if (const auto& number = operand->number;
        number && std::abs(ir::number_as<double>(*number)) < 0x1p62)
      ranges.back().emplace().add(ir::number_as<std::int64_t>(*number));
  }
  return range_of_last_result(*node.call, std::move(ranges));
}

/// Using a refused value raises. But a running total that took in a refused loss must not make each
/// later batch fail, so its sums raise only when they are read, or written over a sound tensor.
ValueRef refused_result(const ops::Call& call, const std::shared_ptr<const Error>& error) {
  if (call.entry->name != "add" || call.result().elements() != 1 || recording().in_backward() ||
      in_optimizer() || !is_live())
    throw Error(*error);
  const auto result = std::make_shared<Value>(call.result());
  result->error = error;
  return result;
}

}  // namespace

std::vector<ValueRef> record(const ops::CallRef& call, std::vector<ValueRef> operands) {
  // A node that cannot be lowered would fail every sync for as long as its result lives.
  if (!std::ranges::equal(call->operands, operands, {}, &ops::Operand::type, type_of)) {
    throw Error(call->entry->name + ": an operand changed its shape during the call");
  }
  if (const auto failed = std::ranges::find_if(
          operands, [](const ValueRef& operand) { return operand->error != nullptr; });
      failed != operands.end())
    return {refused_result(*call, (*failed)->error)};
  const Recording& state = recording();
  Lane& own = lane();
  std::shared_ptr<Node> made = std::make_shared<Node>(own.nodes);
  Node* const node = made.get();
  node->call = call;
  node->operands = std::move(operands);
  node->options = state.options;
  node->optimizer = stepping_optimizer();
  node->needs_floats = is_float(real_type(call->result().dtype));
  node->is_backward = state.in_backward();
  node->is_recomputed = node->is_backward && state.tracks_gradients();
  if (const auto running = node->is_backward ? own.backward.lock() : nullptr)
    node->pass = running->pass;
  for (const ValueRef& operand : node->operands) {
    if (!operand->node) continue;
    node->depth = std::max(node->depth, operand->node->depth + 1);
    node->needs_floats = node->needs_floats || operand->node->needs_floats;
    node->needs_check = node->needs_check || operand->node->needs_check;
  }

  std::vector<ValueRef> results;
  results.reserve(call->results.size());
  node->results.reserve(call->results.size());
  for (const ops::Result& result : call->results) {
    results.push_back(std::make_shared<Value>(result.type, call));
    results.back()->node = results.size() < call->results.size() ? made : std::exchange(made, {});
    node->results.emplace_back(results.back());
  }
  results.back()->range = range_of_result(*node);
  if (Sink* const sink = Sink::current()) {
    sink->note(results.back()->node);
  } else {
    own.depth = std::max(own.depth, node->depth);
  }
  return results;
}

ValueRef scalar(const ir::Number& number, ir::DType dtype, bool varies) {
  static auto& types = *new std::array<ir::Type, static_cast<size_t>(ir::DType::C128) + 1>;
  ir::Type& type = types.at(static_cast<size_t>(dtype));
  if (type.dtype != dtype) type.dtype = dtype;
  auto value = std::make_shared<Value>(type, nullptr);
  value->number = number;
  value->varies = varies || in_optimizer();
  return value;
}

ValueRef convert(ValueRef value, const ir::Type& type) {
  return value->type == type && !value->number ? value : copy_of(std::move(value), type);
}

ValueRef copy_of(ValueRef value, const ir::Type& type) {
  static const ops::Entry& entry = ops::entry("convert");
  const ops::CallRef call = ops::intern(
      {.entry = &entry,
       .operands = {{.name = "self", .type = value->type, .is_scalar = value->number.has_value()}},
       .results = {{0, type}}});
  return record(call, {std::move(value)}).front();
}

ValueRef sharded(ValueRef value, ir::ShardingRef sharding) {
  if (value->sharding == sharding || value->error) return value;
  if (value->buffer && !is_exporting()) {
    const EngineLock engine;
    const auto placed = std::make_shared<Value>(value->type);
    placed->buffer = runtime::engine().place(value->buffer, sharding);
    placed->range = value->range;
    placed->known = value->known;
    value = placed;
  } else if (!value->node || value->home != 0 || value->sharding != nullptr) {
    const ir::Type type = value->type;
    value = copy_of(std::move(value), type);
  }
  value->sharding = sharding;
  return value;
}

ValueRef literal(const ir::Type& type, const void* data) {
  const std::string bytes(static_cast<const char*>(data), type.elements() * byte_width(type.dtype));
  return record(ops::intern({.entry = &ops::entry("literal"),
                             .attributes = {{"bytes", bytes}},
                             .results = {{0, type}}}),
                {})
      .front();
}

ValueRef zeros(const ir::Type& type) { return convert(whole_number(0), type); }

ValueRef whole_number(std::int64_t number) {
  ValueRef value = scalar(number, ir::DType::I64);
  value->varies = false;
  return value;
}

}  // namespace wholeop::trace

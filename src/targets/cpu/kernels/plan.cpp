#include "targets/cpu/kernels/plan.h"

#include <algorithm>
#include <utility>

#include "ir/stablehlo.h"
#include "targets/cpu/kernels/definition.h"

namespace wholeop::kernels {
namespace {

bool lists(const ir::Attribute* names, std::string_view name) {
  return names != nullptr && std::ranges::any_of(names->as<ir::List>(), [&](const auto& entry) {
           return entry.template as<std::string>() == name;
         });
}

void expect(std::string_view name, const ir::Type& actual, const ir::Type& expected) {
  if (actual == expected) return;
  throw Unfit(std::string(name) + " must be " + to_string(expected) + ", got " + to_string(actual));
}

void expect_floats(std::string_view name, const ir::Type& actual, const ir::Shape& shape) {
  const bool is_half = actual.dtype == ir::DType::BF16 || actual.dtype == ir::DType::F16;
  expect(name, actual, {is_half ? ir::DType::BF16 : ir::DType::F32, shape});
}

ir::Dims broadcast_strides(const ir::Shape& own, const ir::Dims& strides, const ir::Shape& shape) {
  require(own.size() <= shape.size(), "an operand has too many dimensions");
  ir::Dims spread(shape.size(), 0);
  const std::size_t extra = shape.size() - own.size();
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    const std::int64_t size = dim < extra ? 1 : own[dim - extra];
    require(size == 1 || size == shape[dim], "the operands do not broadcast");
    if (shape[dim] == 1) spread[dim] = 1;
    if (size > 1) spread[dim] = strides[dim - extra];
  }
  return spread;
}

}  // namespace

void require(bool condition, const char* reason) {
  if (!condition) throw Unfit(reason);
}

const ir::Attribute& Plan::attribute(std::string_view name) const {
  const ir::Attribute* found = ir::find(signature_.attributes, name);
  if (found == nullptr) throw Unfit("the attribute " + std::string(name) + " is missing");
  return *found;
}

bool Plan::has(std::string_view operand) const {
  return lists(ir::find(signature_.attributes, "operand_names"), operand);
}

bool Plan::gives(std::string_view result) const {
  return lists(ir::find(signature_.attributes, "result_names"), result);
}

const ir::Type& Plan::next_operand(std::size_t ahead) const {
  require(operands_.size() + ahead < signature_.operands.size(), "an operand is missing");
  return signature_.operands[operands_.size() + ahead];
}

const ir::Type& Plan::next_result() const {
  require(results_.size() < signature_.results.size(), "a result is missing");
  return signature_.results[results_.size()];
}

bool Plan::is_next_result_unread() const {
  return std::ranges::count(signature_.unread_results, std::ssize(results_)) > 0;
}

ir::Shape Plan::floats(std::string_view name) {
  ir::Shape shape = next_operand().shape;
  floats(name, shape);
  return shape;
}

void Plan::floats(std::string_view name, const ir::Shape& shape) {
  expect_floats(name, next_operand(), shape);
  add_operand(name);
}

void Plan::optional_floats(std::string_view name, const ir::Shape& shape) {
  if (has(name)) floats(name, shape);
}

void Plan::operand(std::string_view name, const ir::Type& type) {
  expect(name, next_operand(), type);
  add_operand(name);
}

void Plan::strided_floats(std::string_view name, const ir::Shape& shape,
                          bool (*accepts)(const ir::Dims&)) {
  const ir::Type& type = next_operand();
  expect_floats(name, type, type.shape);
  ir::Placement placement = signature_.placements.at(operands_.size());
  placement.strides = broadcast_strides(type.shape, placement.strides, shape);
  if (accepts(placement.strides)) {
    call_.placed_operands.push_back(std::ssize(operands_));
  } else {
    placement = {0, broadcast_strides(type.shape, ir::row_major_strides(type.shape), shape)};
    require(accepts(placement.strides), "the operands' shapes do not fit together");
  }
  set(std::string(name) + "_strides", ir::dense_array(placement.strides));
  add_operand(name, placement.offset);
}

void Plan::float_result(std::string_view name, const ir::Shape& shape) {
  expect_floats(name, next_result(), shape);
  add_result(name);
}

void Plan::optional_float_result(std::string_view name, const ir::Shape& shape) {
  if (gives(name)) float_result(name, shape);
}

void Plan::result(std::string_view name, const ir::Type& type) {
  expect(name, next_result(), type);
  add_result(name);
}

void Plan::strided_float_result(std::string_view name, const ir::Shape& shape) {
  expect_floats(name, next_result(), shape);
  ir::Dims strides = ir::row_major_strides(shape);
  const ir::Dims& order = signature_.result_orders.at(results_.size());
  if (!std::ranges::is_sorted(order) && order.back() == std::ssize(shape) - 1) {
    strides = ir::pick(ir::row_major_strides(ir::pick(shape, order)), ir::inverse(order));
    call_.ordered_results.push_back(std::ssize(results_));
  }
  set(std::string(name) + "_strides", ir::dense_array(strides));
  add_result(name);
}

void Plan::alias(std::string_view result, std::string_view operand) {
  const ir::KernelCall::Alias alias{results_.at(std::string(result)),
                                    operands_.at(std::string(operand))};
  if (operand != "addend") {
    expect(result, signature_.results[alias.result], signature_.operands[alias.operand]);
  }
  call_.aliases.push_back(alias);
}

void Plan::may_alias(std::string_view result, std::string_view operand) {
  const auto target = results_.find(result);
  const auto source = operands_.find(operand);
  if (target != results_.end() && source != operands_.end() &&
      signature_.results[target->second] == signature_.operands[source->second])
    call_.reusable.push_back({target->second, source->second});
}

bool Plan::take_addend() {
  call_.takes_addend = signature_.offers_addend;
  if (call_.takes_addend) add_operand("addend");
  return call_.takes_addend;
}

void Plan::take_activation() {
  call_.takes_activation = true;
  add_result("activated");
}

void Plan::set(std::string_view name, ir::Attribute value) {
  call_.config.push_back({std::string(name), std::move(value)});
}

ir::KernelCall Plan::finish() && {
  require(operands_.size() == signature_.operands.size() + (call_.takes_addend ? 1 : 0),
          "there are too many operands");
  require(results_.size() == signature_.results.size() + (call_.takes_activation ? 1 : 0),
          "there are too many results");
  if (signature_.precision == ir::Precision::Medium) set("may_round", true);
  if (call_.scratch_bytes > 0) add_result("scratch");
  return std::move(call_);
}

void Plan::add_operand(std::string_view name, std::int64_t offset) {
  set(operand_key(name), ir::dense_array({std::ssize(operands_), offset}));
  operands_.emplace(name, operands_.size());
}

void Plan::add_result(std::string_view name) {
  set(result_key(name), std::int64_t{std::ssize(results_)});
  results_.emplace(name, results_.size());
}

}  // namespace wholeop::kernels

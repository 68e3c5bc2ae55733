#include "ops/checks.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <utility>

#include "ops/body.h"

namespace wholeop::ops {
namespace {

Value flag(Value failed, Value witness) {
  const Dims all = ir::dims_between(0, failed.rank());
  return ir::concatenate(
      {reshape(convert(reduce("or", failed, all), DType::I64), {1}), reshape(witness, {1})}, 0);
}

Value bound_flag(const Bound& bound, Value indices) {
  const Value index = convert(indices, DType::I64);
  Value outside =
      (index < scalar_like(index, bound.low)) | (index >= scalar_like(index, bound.end));
  if (bound.ignored) outside = outside & not_equal(index, scalar_like(index, *bound.ignored));
  const Value lowest = scalar_like(index, std::numeric_limits<std::int64_t>::min());
  return flag(outside,
              reduce("maximum", select(outside, index, lowest), ir::dims_between(0, index.rank())));
}

std::vector<EmittedCheck> emit_value_checks(ir::Builder& builder, const Call& call,
                                            const Values& operands) {
  std::vector<EmittedCheck> checks;
  if (const auto requirements = call.entry->traits.requirements) {
    Context op(builder, call, operands);
    for (auto& [holds, message] : requirements(op)) {
      checks.push_back({{.message = std::move(message)},
                        flag(~holds, constant(builder, {DType::I64, {}}, false))});
    }
  }
  if (call.body && std::ranges::any_of(call.body->steps, &Body::Step::is_checked)) {
    call.body->emit(
        builder, operands, [&](const Body::Step& step, const Values& given, const auto&) {
          if (step.is_checked)
            std::ranges::move(emit_checks(builder, *step.call, given), std::back_inserter(checks));
          return Values();
        });
  }
  return checks;
}

}  // namespace

std::vector<EmittedCheck> emit_checks(ir::Builder& builder, const Call& call,
                                      const Values& operands) {
  std::vector<EmittedCheck> checks;
  if (const auto bounds = call.entry->traits.bounds) {
    for (const Bound& bound : bounds(call)) {
      checks.push_back({{.bound = bound}, bound_flag(bound, operands[bound.operand])});
    }
  }
  std::ranges::move(emit_value_checks(builder, call, operands), std::back_inserter(checks));
  return checks;
}

bool has_value_checks(const Call& call) {
  if (call.entry->traits.requirements == nullptr && !call.body) return false;
  ir::Module module;
  ir::Builder builder(module);
  Values operands;
  for (const Operand& operand : call.operands) {
    operands.push_back(builder.add_argument(operand.type));
  }
  const std::vector<EmittedCheck> checks = emit_value_checks(builder, call, operands);

  // Eager has passed the scalars already, when the call was planned.
  std::vector<bool> varies(module.main.types.size());
  for (size_t i = 0; i < operands.size(); ++i) varies[operands[i].id] = !call.operands[i].is_scalar;
  for (const ir::Op& op : module.main.body.ops) {
    const bool any = std::ranges::any_of(op.operands, [&](ir::ValueId id) { return varies[id]; });
    for (const ir::ValueId id : op.results) varies[id] = any;
  }
  return std::ranges::any_of(checks,
                             [&](const EmittedCheck& check) { return varies[check.flag.id]; });
}

}  // namespace wholeop::ops

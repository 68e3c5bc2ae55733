// Walks the StableHLO of a call that has neither a kernel nor an ATen op, and that of its checks.
#include <algorithm>
#include <limits>
#include <utility>

#include "ops/catalogue.h"
#include "ops/emit.h"
#include "targets/cpu/interpreter/memory.h"
#include "targets/cpu/interpreter/stablehlo/routine.h"
#include "targets/cpu/interpreter/step.h"

namespace wholeop::interpreter {
namespace {

/// Null if it has an op or a type that only XLA takes.
stablehlo::RoutineRef routine_for(const ir::Module& module) {
  try {
    stablehlo::Library library{&module};
    return std::make_shared<const stablehlo::Routine>(library, module.main, module.main.body);
  } catch (const stablehlo::Unsupported&) {
    return nullptr;
  }
}

stablehlo::Tensors walk(const stablehlo::Routine& routine, const ops::Call& call,
                        const Arrays& operands) {
  // A second owner keeps the routine from writing to them.
  stablehlo::Tensors lent;
  for (size_t i = 0; i < operands.size(); ++i) {
    const ir::Type& type = call.operands[i].type;
    lent.push_back(tensor_of(operands[i], type.shape, stablehlo::held_as(type.dtype)));
  }
  return routine(lent);
}

void check_bound(const ops::Bound& bound, const Array& operand, const ir::Type& type,
                 std::int64_t* flag) {
  const at::Tensor indices = tensor_of(operand, type).to(at::kLong).contiguous();
  flag[0] = 0;
  flag[1] = std::numeric_limits<std::int64_t>::min();
  for (const std::int64_t index :
       std::span(indices.const_data_ptr<std::int64_t>(), indices.numel())) {
    if (bound.allows(index)) continue;
    flag[0] = 1;
    flag[1] = std::max(flag[1], index);
  }
}

}  // namespace

Step decomposed_step(const ops::Call& call) {
  ir::Module module = emit_alone(call);
  const stablehlo::RoutineRef routine = routine_for(module);
  if (!routine) return {};
  Step step{.run =
                [&call, routine](Arrays& operands, Arrays& results, const Wishes&) {
                  for (const at::Tensor& tensor : walk(*routine, call, operands))
                    results.push_back(array_of(tensor));
                },
            .kind = Step::Kind::Decomposition,
            .working_bytes = peak_bytes(module)};
  for (ir::Function* function : module.functions())
    for_each_op(function->body, [&](ir::Op&) { ++step.ops; });
  return step;
}

Checker checker_for(const ops::Call& call) {
  Checker checker;
  const ops::Traits& traits = call.entry->traits;
  if (traits.requirements == nullptr && !call.body) {
    const auto bounds = traits.bounds != nullptr ? traits.bounds(call) : std::vector<ops::Bound>();
    for (const ops::Bound& bound : bounds) checker.checks.push_back({bound});
    checker.run = [&call, bounds](const Arrays& operands, std::int64_t* flags) {
      for (const ops::Bound& bound : bounds)
        check_bound(bound, operands[bound.operand], call.operands[bound.operand].type,
                    std::exchange(flags, flags + 2));
    };
    return checker;
  }

  ir::Module module;
  ir::Builder builder(module);
  ir::Values arguments;
  for (const ops::Operand& operand : call.operands)
    arguments.push_back(builder.add_argument(operand.type));
  ir::Values emitted;
  for (auto& [check, flag] : emit_checks(builder, call, arguments)) {
    checker.checks.push_back(std::move(check));
    emitted.push_back(flag);
  }
  builder.set_results(emitted);
  if (const stablehlo::RoutineRef routine = routine_for(module)) {
    checker.run = [&call, routine, passes = sampling_test(call)](const Arrays& operands,
                                                                 std::int64_t* flags) {
      if (passes && passes(operands)) return;
      for (const at::Tensor& flag : walk(*routine, call, operands))
        flags = std::copy_n(flag.contiguous().const_data_ptr<std::int64_t>(), 2, flags);
    };
  }
  return checker;
}

}  // namespace wholeop::interpreter

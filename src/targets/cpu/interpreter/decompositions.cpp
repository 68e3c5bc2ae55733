#include "targets/cpu/interpreter/decompositions.h"

#include "ops/emit.h"
#include "targets/cpu/interpreter/memory.h"
#include "targets/cpu/interpreter/step.h"

namespace wholeop::interpreter {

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

}  // namespace wholeop::interpreter

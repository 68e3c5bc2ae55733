// Walks StableHLO over the operands of a call.
#pragma once

#include "ir/module.h"
#include "ops/call.h"
#include "targets/cpu/interpreter/array.h"
#include "targets/cpu/interpreter/stablehlo/routine.h"

namespace wholeop::interpreter {

/// Null if it has an op or a type that only XLA takes.
stablehlo::RoutineRef routine_for(const ir::Module& module);
stablehlo::Tensors walk(const stablehlo::Routine& routine, const ops::Call& call,
                        const Arrays& operands);

}  // namespace wholeop::interpreter

#include "targets/cpu/passes/hold_order.h"

#include <algorithm>
#include <set>

#include "compiler/select/custom_call.h"

namespace wholeop::cpu {

void hold_order(ir::Function& function, const ir::Kernel& hold) {
  // It reads nothing, so one plan serves every type.
  const ir::Type any{ir::DType::F32, {1}};
  const auto call =
      std::get<ir::KernelCall>(hold.plan({.operands = {any}, .results = {any}, .version = 0}));
  std::set<ir::ValueId> read(function.body.results.begin(), function.body.results.end());
  for (const ir::Op& op : function.body.ops) read.insert(op.operands.begin(), op.operands.end());
  const auto is_read = [&](ir::ValueId value) { return read.contains(value); };
  for (ir::Op& op : function.body.ops) {
    if (op.name != "stablehlo.optimization_barrier") continue;
    if (std::any_of(op.results.begin() + 1, op.results.end(), is_read)) continue;  // A user's.
    op.results.resize(1);
    compiler::make_custom_call(function, op, hold.target, call);
  }
}

}  // namespace wholeop::cpu

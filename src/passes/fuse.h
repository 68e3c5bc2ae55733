// Replaces chains of calls by the catalogue op that they spell out.
#pragma once

#include <vector>

#include "passes/graph.h"

namespace wholeop::passes {

/// Finds the update of one parameter, as torch.optim's for-loop and foreach AdamW record it.
void fuse_adamw(Graph& graph);

/// The call of `adamw` for a parameter of this type. Its operands are param, grad, exp_avg and
/// exp_avg_sq, then lr, beta1, beta2, eps, weight_decay and step as float64 scalars.
ops::CallRef adamw_call(const ir::Type& parameter);

}  // namespace wholeop::passes

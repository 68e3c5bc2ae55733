#include "targets/cuda/saved_tensors.h"

#include <algorithm>
#include <array>
#include <set>
#include <string_view>
#include <utility>

namespace wholeop::cuda {
namespace {

/// Compiled for an H100, steps move fewer bytes with a barrier for each of these. They do not with
/// one for `silu`, `rms_norm` or `batch_norm`.
bool recomputes(const ir::Op& op) {
  constexpr std::array<std::string_view, 4> kNames{
      "composite.gelu_backward", "composite.swiglu_backward", "composite.layer_norm_backward",
      "composite.group_norm_backward"};
  return op.composite && std::ranges::count(kNames, op.composite->name) > 0;
}

}  // namespace

void separate_saved_tensors(ir::Module& module) {
  ir::Block& block = module.main.body;
  const std::set<ir::ValueId> arguments(block.arguments.begin(), block.arguments.end());
  for (ir::Op& op : std::exchange(block.ops, {})) {
    // The first operand is the upstream gradient.
    for (size_t i = 1; recomputes(op) && i < op.operands.size(); ++i) {
      if (arguments.contains(op.operands[i])) continue;
      const ir::ValueId saved = module.main.add_value(module.main.types[op.operands[i]]);
      block.ops.push_back({.name = "stablehlo.optimization_barrier",
                           .operands = {std::exchange(op.operands[i], saved)},
                           .results = {saved},
                           .origin = op.origin});
    }
    block.ops.push_back(std::move(op));
  }
}

}  // namespace wholeop::cuda

#include "passes/select_kernels.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "passes/clean_up.h"
#include "passes/decompose.h"

namespace wholeop::passes {
namespace {

ir::List row_major_layouts(const std::vector<ir::Type>& types) {
  ir::List layouts;
  for (const ir::Type& type : types) {
    ir::Dims order = ir::dims_between(0, type.rank());
    std::ranges::reverse(order);
    const std::string elements = order.empty() ? "" : '[' + ir::join(order) + ']';
    layouts.emplace_back(ir::Verbatim{"dense<" + elements + "> : tensor<" +
                                      std::to_string(type.rank()) + "xindex>"});
  }
  return layouts;
}

void make_custom_call(ir::Function& function, ir::Op& op, const std::string& target,
                      const ir::KernelCall& call) {
  if (call.scratch_bytes > 0) {
    op.results.push_back(function.add_value({ir::DType::U8, {call.scratch_bytes}}));
  }
  ir::List aliases;
  for (const auto& [result, operand] : call.aliases) {
    aliases.emplace_back(ir::Verbatim{"#stablehlo.output_operand_alias<output_tuple_indices = [" +
                                      (op.results.size() > 1 ? std::to_string(result) : "") +
                                      "], operand_index = " + std::to_string(operand) +
                                      ", operand_tuple_indices = []>"});
  }
  op.name = "stablehlo.custom_call";
  op.composite.reset();
  op.attributes = {{"call_target_name", target},
                   {"api_version", ir::Verbatim{"4 : i32"}},  // The typed FFI.
                   {"backend_config", call.config},
                   {"operand_layouts", row_major_layouts(function.types_of(op.operands))},
                   {"result_layouts", row_major_layouts(function.types_of(op.results))},
                   {"output_operand_aliases", aliases}};
}

/// Gives the reason if no kernel takes the composite.
std::optional<std::string> replace(ir::Function& function, ir::Op& op,
                                   const ir::Composite& composite,
                                   const std::vector<ir::Kernel>& kernels,
                                   const std::string& platform) {
  std::string reason = "no kernel";
  for (const ir::Kernel& kernel : kernels) {
    if (kernel.composite != composite.name) continue;
    if (kernel.platform != platform || kernel.version != composite.version) {
      reason =
          "the kernel is for version " + std::to_string(kernel.version) + " on " + kernel.platform;
      continue;
    }
    const ir::KernelPlan plan = kernel.plan(
        {function.types_of(op.operands), function.types_of(op.results), composite.attributes});
    if (const auto* call = std::get_if<ir::KernelCall>(&plan)) {
      make_custom_call(function, op, kernel.target, *call);
      return std::nullopt;
    }
    reason = std::get<ir::Declined>(plan).reason;
  }
  return reason;
}

}  // namespace

Outcomes select_kernels(ir::Module& module, const Graph& graph,
                        const std::vector<ir::Kernel>& kernels, const std::string& platform) {
  Outcomes outcomes;
  for (ir::Op& op : module.main.body.ops) {
    if (!op.composite) continue;
    const ir::Composite composite = *op.composite;
    const Graph::Node& node = graph.nodes[op.origin];
    const std::string& name = node.call->entry->name;
    ++outcomes.composites[name];
    if (node.treatment != Treatment::Kernel) {
      outcomes.declined[name] = "the kernels option leaves it out";
    } else if (auto reason = replace(module.main, op, composite, kernels, platform)) {
      outcomes.declined[name] = std::move(*reason);
    } else {
      ++outcomes.kernels[name];
    }
  }

  // XLA may put its own approximation in place of a chlo composite. A composite would then differ
  // from its inlined decomposition.
  for (auto& [name, function] : module.decompositions) {
    decompose(module, function, [](const ir::Op& op) {
      return op.composite && op.composite->name.starts_with("chlo.");
    });
  }
  clean_up(module);
  return outcomes;
}

}  // namespace wholeop::passes

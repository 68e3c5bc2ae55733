#include "passes/custom_call.h"

#include <algorithm>

#include "ir/stablehlo.h"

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

}  // namespace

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

}  // namespace wholeop::passes

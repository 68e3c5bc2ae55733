#include "targets/cuda/custom_call.h"

#include <algorithm>

#include "ir/stablehlo.h"

namespace wholeop::cuda {
namespace {

using ir::Dims;
using ir::Value;
using ir::Values;

Dims innermost_first(const ir::Type& type) {
  Dims order = ir::dims_between(0, type.rank());
  std::ranges::reverse(order);
  return order;
}

ir::Attribute layout(const Dims& order) {
  return ir::Verbatim{"dense<[" + ir::join(order) + "]> : tensor<" + std::to_string(order.size()) +
                      "xindex>"};
}

}  // namespace

Values custom_call(const std::string& target, const Values& operands,
                   const std::vector<ir::Type>& results, const ir::Attribute& config,
                   std::vector<Dims> result_orders) {
  ir::List given;
  for (const Value operand : operands) given.push_back(layout(innermost_first(operand.type())));
  while (result_orders.size() < results.size())
    result_orders.push_back(innermost_first(results[result_orders.size()]));
  ir::List taken(results.size());
  std::ranges::transform(result_orders, taken.begin(), layout);
  const bool is_text = config.as_if<std::string>() != nullptr;
  return operands[0].builder->emit_many(
      "custom_call", operands, results,
      {{"call_target_name", target},
       {"api_version", ir::Verbatim{is_text ? "2 : i32" : "4 : i32"}},
       {"backend_config", config},
       {"operand_layouts", given},
       {"result_layouts", taken}});
}

}  // namespace wholeop::cuda

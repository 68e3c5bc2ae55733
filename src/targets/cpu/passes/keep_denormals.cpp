#include "targets/cpu/passes/keep_denormals.h"

#include <bit>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "compiler/select/custom_call.h"
#include "ir/stablehlo.h"

namespace wholeop::cpu {
namespace {

using ir::Value;
using Formula = Value (*)(Value);

/// It makes any denormal of either type a normal number.
constexpr int kBoostBits = 64;

double least_normal(Value x) {
  return x.dtype() == ir::DType::F64 ? std::numeric_limits<double>::min()
                                     : std::numeric_limits<float>::min();
}

Value either(Value condition, double on_true, double on_false, Value like) {
  return select(condition, scalar_like(like, on_true), on_false);
}

// Each of these gives XLA's own result, bit for bit, away from the denormals.

Value gradual_log(Value x) {
  const Value is_tiny = x < least_normal(x);
  return log(x * either(is_tiny, std::ldexp(1, kBoostBits), 1, x)) -
         either(is_tiny, kBoostBits * std::numbers::ln2, 0, x);
}

Value gradual_rsqrt(Value x) {
  const Value root = either(x < least_normal(x), std::ldexp(1, kBoostBits / 2), 1, x);
  return rsqrt(x * root * root) * root;
}

Value gradual_exp(Value x) {
  constexpr double kShift = 40;  // Wider than the range of the denormals, and exact to add.
  const Value is_tiny = x < std::log(least_normal(x)) + 1;
  // XLA would fold the product to zero. It drops the barrier after folding, and before fusing.
  const Value factor = scalar_like(x, std::exp(-kShift));
  const Value unfolded = x.builder->emit("optimization_barrier", {factor}, factor.type());
  return exp(x + either(is_tiny, kShift, 0, x)) * select(is_tiny, unfolded, 1);
}

Formula formula_for(const ir::Function& function, const ir::Op& op) {
  if (op.operands.size() != 1) return nullptr;
  const ir::Type& type = function.types[op.operands[0]];
  if (type.elements() == 0 || (type.dtype != ir::DType::F32 && type.dtype != ir::DType::F64))
    return nullptr;
  if (op.name == "stablehlo.log") return gradual_log;
  if (op.name == "stablehlo.rsqrt") return gradual_rsqrt;
  return op.name == "stablehlo.exponential" ? gradual_exp : nullptr;
}

/// Appends the formula's ops, which take the operand of `replaced` and give its result.
void expand(ir::Function& function, const ir::Op& replaced, Formula formula,
            std::vector<ir::Op>& ops) {
  ir::Module scratch;
  ir::Builder builder(scratch);
  const Value operand = builder.add_argument(function.types[replaced.operands[0]]);
  const Value result = formula(operand);
  std::vector<ir::ValueId> ids(scratch.main.types.size());
  ids[operand.id] = replaced.operands[0];
  for (ir::Op& op : scratch.main.body.ops) {
    for (ir::ValueId& id : op.operands) id = ids[id];
    const ir::ValueId own = op.results[0];
    ids[own] = own == result.id ? replaced.results[0] : function.add_value(scratch.main.types[own]);
    op.results = {ids[own]};
    op.location = replaced.location;
    ops.push_back(std::move(op));
  }
}

void rescale(ir::Function& function, ir::Block& block) {
  std::vector<ir::Op> ops;
  for (ir::Op& op : block.ops) {
    for (ir::Block& region : op.regions) rescale(function, region);
    if (const Formula formula = formula_for(function, op)) {
      expand(function, op, formula, ops);
    } else {
      ops.push_back(std::move(op));
    }
  }
  block.ops = std::move(ops);
}

/// The value of a rank-0 float constant, which is written as its bits or in decimal.
template <typename Float, typename Bits>
Float value_of(const ir::Op& constant) {
  std::string_view text = get(constant.attributes, "value").as<ir::Verbatim>().text;
  text.remove_prefix(text.find('<') + 1);
  if (text.starts_with("0x")) {
    Bits bits = 0;
    std::from_chars(text.begin() + 2, text.end(), bits, 16);
    return std::bit_cast<Float>(bits);
  }
  Float value = 0;
  std::from_chars(text.begin(), text.end(), value);
  return value;
}

/// The bits of a constant that is a denormal, or whose product with another may be one.
template <typename Float, typename Bits>
std::optional<std::int64_t> bits_if_tiny(const ir::Op& constant) {
  const auto value = value_of<Float, Bits>(constant);
  if (value == 0 || !(std::abs(value) < std::sqrt(std::numeric_limits<float>::min()))) return {};
  return static_cast<std::int64_t>(std::bit_cast<Bits>(value));
}

std::optional<std::int64_t> tiny_bits(const ir::Function& function, const ir::Op& op) {
  if (op.name != "stablehlo.constant") return {};
  const ir::Type& type = function.types[op.results[0]];
  if (type.rank() > 0) return {};
  if (type.dtype == ir::DType::F32) return bits_if_tiny<float, std::uint32_t>(op);
  if (type.dtype == ir::DType::F64) return bits_if_tiny<double, std::uint64_t>(op);
  return {};
}

ir::Op call_giving(ir::Function& function, ir::ValueId result, const ir::Kernel& kernel,
                   std::int64_t bits) {
  ir::Op call{.results = {result}};
  compiler::make_custom_call(function, call, kernel.target,
                             {.config = {{"whole_pool", false}, {"bits", bits}}});
  return call;
}

/// XLA compiles on threads that flush. They would fold a denormal as zero, and share one loop among
/// ops that differ only in such a constant. So it must not be known before the program runs.
void hide_tiny_constants(ir::Function& function, ir::Block& block, const ir::Kernel& kernel) {
  for (ir::Op& op : block.ops) {
    // The regions of other ops, such as a reduction's, cannot hold a custom call.
    if (op.name == "stablehlo.while" || op.name == "sdy.manual_computation") {
      for (ir::Block& region : op.regions) hide_tiny_constants(function, region, kernel);
    } else if (const auto bits = tiny_bits(function, op)) {
      op = call_giving(function, op.results[0], kernel, *bits);
    }
  }
}

ir::Op opening_call(ir::Function& main, const ir::Kernel& kernel, const ir::Mesh* mesh) {
  const ir::Type unread{ir::DType::Bool, {}};
  ir::Op call = call_giving(main, main.add_value(unread), kernel, 0);
  call.attributes.push_back({"has_side_effect", true});
  if (mesh == nullptr) return call;

  // Only so does the partitioner let a side effect run on every device. It needs a result.
  ir::Block block{.results = call.results, .terminator = "sdy.return"};
  block.ops.push_back(std::move(call));
  return {.name = "sdy.manual_computation",
          .results = {main.add_value(unread)},
          .attributes = {{"in_shardings", ir::shardings_attribute({})},
                         {"out_shardings", ir::shardings_attribute({replicated(*mesh, 0)})},
                         {"manual_axes", all_axes_attribute(*mesh)}},
          .regions = {std::move(block)}};
}

}  // namespace

void keep_denormals(ir::Module& module, const ir::Kernel& kernel) {
  for (ir::Function* function : module.functions()) {
    hide_tiny_constants(*function, function->body, kernel);
    rescale(*function, function->body);
  }
  std::vector<ir::Op>& ops = module.main.body.ops;
  ops.insert(ops.begin(), opening_call(module.main, kernel, module.distribution.mesh));
}

}  // namespace wholeop::cpu

#include "targets/cuda/attention/calls.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <tuple>

#include "ops/formulas/common.h"
#include "ops/formulas/random_bits.h"

namespace wholeop::cuda {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kLowestFloat16 = -65504;

Value rows_of(Value x) { return iota(*x.builder, {DType::I32, x.shape()}, x.rank() - 2); }
Value columns_of(Value x) { return iota(*x.builder, {DType::I32, x.shape()}, x.rank() - 1); }

/// Scattered keys, and the early ones for late queries, as a window has it. Never a query's
/// own, or the last for a query that has none.
Value sample_hidden(Value key, const Shape& shape) {
  const Value chances = noise(key, 0, {DType::F32, ir::broadcast_shapes(shape, {1, 1})});
  const Value rows = rows_of(chances);
  const Value columns = columns_of(chances);
  return ((chances < -1) | (columns * 2 < rows)) &
         not_equal(minimum(rows, static_cast<double>(chances.size(-1) - 1)), columns);
}

/// The third row has the lowest finite number all over. The second may see nothing.
Value sample_mask(Value key, const ir::Type& type, bool has_empty_row) {
  Value hidden = sample_hidden(key, type.shape);
  const Value rows = rows_of(hidden);
  if (has_empty_row) hidden = hidden | equal(rows, 1);
  Value mask = select(hidden, -kInfinity, noise(key, 0, {DType::F32, hidden.shape()}));
  mask = select(equal(rows, 2), type.dtype == DType::F16 ? kLowestFloat16 : -0x1.FEp127, mask);
  return reshape(convert(mask, type.dtype), type.shape);
}

/// Three documents. A few keys are hidden, though no two in a row and no document's first.
Value sample_tokens(Value key, const std::string& name, const ir::Type& type) {
  const Value place = iota(*key.builder, {DType::I64, type.shape}, 1);
  const auto document = [&](Value x) { return x * 3 / scalar_like(x, type.shape[1]); };
  if (type.dtype != DType::Bool)
    return convert(name.ends_with("_positions") ? place : document(place), type.dtype);
  return (noise(key, 0, {DType::F32, type.shape}) > -1) | equal(place & 1, 0) |
         not_equal(document(place), document(place - 1));
}

bool is_spelled_out(const ops::Call& call) {
  const ir::Attribute* const found = find(call.attributes, "spelled_out");
  return found != nullptr && found->number() != 0;
}

/// Kernels take a row's mean gradient from the rounded output, where the decomposition of what is
/// spelled out takes it from the weights. For a gradient at right angles to the rounding, they
/// agree.
Value blind_to(Value rounding, Value grad) {
  const Value along =
      sum(wide(grad) * rounding, {3}, true) / ops::nonzero(sum(rounding * rounding, {3}, true));
  return convert(wide(grad) - along * rounding, grad.dtype());
}

Value sample_operand(const ops::Call& call, const ops::Operand& operand, Value key) {
  const auto& [name, type] = std::tie(operand.name, operand.type);
  if (name == "seed" || name == "offset") return constant(*key.builder, type, std::int64_t{7});
  if (name == "hidden") return reshape(sample_hidden(key, type.shape), type.shape);
  if (!is_float(type.dtype)) return sample_tokens(key, name, type);
  // A NaN would drown all gradients.
  if (name == "attn_mask") return sample_mask(key, type, !is_spelled_out(call));
  const Value x = noise(key, 0, type);
  // The third row's weights are not normalised, and would drown the other gradients.
  if (name == "grad_output")
    return select(equal(rows_of(x), 2), x / static_cast<double>(call.type("key").shape[2]), x);
  if (name != "query") return x;
  // Whatever the scale, the scores have a spread of about 2.
  const double spread = std::abs(get(call.attributes, "scale").number()) *
                        std::sqrt(static_cast<double>(type.shape[3]));
  return x * (2 / std::clamp(spread, 0x1p-4, 0x1p8));
}

}  // namespace

std::string_view objection_to_shapes(const ops::Call& call) {
  const ir::Type& query = call.type("query");
  const ir::Type& key = call.type("key");
  if (query.rank() != 4 || key.rank() != 4 || call.type("value").rank() != 4 ||
      query.shape[1] % key.shape[1] != 0)
    return "the shapes are not those of attention";
  if (widened(query.dtype) != DType::F32) return "no kernel takes float64";
  if (std::max(query.shape[3], call.type("value").shape[3]) > kWidestHead)
    return "its heads are over 256 wide";
  if (query.shape[2] == 1 || key.shape[2] == 1) return "a single query or key gains nothing";
  if (!std::isfinite(get(call.attributes, "scale").number())) return "the scale is not finite";
  return "";
}

Values sample_attention(const ops::Call& call, Value key) {
  std::map<std::string, Value> made;
  ops::Call first{.entry = &ops::entry("scaled_dot_product_attention"),
                  .attributes = call.attributes};
  const DType dtype = call.type("query").dtype;
  const bool hides_rounding =
      is_spelled_out(call) && is_half(dtype) && call.type("value").shape[3] > 1;
  Values inputs;
  for (const ops::Operand& operand : call.operands) {
    const std::string& name = operand.name;
    const Value x = sample_operand(call, operand, ops::split_key(key, std::ssize(made)));
    made[name] = x;
    if (name == "grad_output" || name == "output" || name == "logsumexp") continue;
    const bool is_widened = hides_rounding && (name == "query" || name == "key" || name == "value");
    inputs.push_back(is_widened ? wide(x) : x);
    first.operands.push_back({name, inputs.back().type()});
  }
  if (call.find("output")) {
    first.results = {{0, {inputs[0].dtype(), call.type("output").shape}},
                     {1, call.type("logsumexp")}};
    const Values found = ops::Context(*key.builder, first, inputs).lower();
    made["output"] = convert(found[0], dtype);
    if (hides_rounding)
      made["grad_output"] = blind_to(wide(made["output"]) - found[0], made["grad_output"]);
    made["logsumexp"] = found[1];
  }
  Values operands;
  for (const ops::Operand& operand : call.operands) operands.push_back(made[operand.name]);
  return operands;
}

}  // namespace wholeop::cuda

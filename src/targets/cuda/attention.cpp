// Attention through cuDNN: which calls it takes, and what makes a mask fit for it.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "ops/formulas/key_limits.h"
#include "targets/cuda/cudnn.h"

namespace wholeop::cuda {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kLowestFloat16 = -65504;

bool is_set(const ops::Call& call, const char* name) {
  const ir::Attribute* const found = find(call.attributes, name);
  return found != nullptr && found->number() != 0;
}

bool has(const ops::Call& call, const char* name) {
  return call.find(name) || find(call.attributes, name) != nullptr;
}

/// Whether all that it hides is the keys after each query's own, and those long before.
bool is_causal_window(const ops::Call& call) {
  const auto has_any = [&](std::initializer_list<const char*> names) {
    return std::ranges::any_of(names, [&](const char* name) { return has(call, name); });
  };
  return has(call, "window_right") && !is_set(call, "window_right") &&
         (!has(call, "window_left") || get(call.attributes, "window_left").number() >= 0) &&
         call.type("query").shape[2] == call.type("key").shape[2] &&
         !has_any({"attn_mask", "hidden", "key_segments", "key_mask", "query_positions",
                   "key_positions", "mask_value"});
}

bool needs_bias(const ops::Call& call) {
  constexpr std::array kMasks{"attn_mask", "hidden",      "key_segments",
                              "key_mask",  "window_left", "window_right"};
  return !is_causal_window(call) &&
         std::ranges::any_of(kMasks, [&](const char* name) { return has(call, name); });
}

std::string_view objection(const ops::Call& call) {
  const ir::Type& query = call.type("query");
  const ir::Type& key = call.type("key");
  const ir::Type& value = call.type("value");
  if (query.rank() != 4 || key.rank() != 4 || value.rank() != 4 ||
      query.shape[1] % key.shape[1] != 0)
    return "the shapes are not those of attention";
  if (!is_half(query.dtype)) return "cuDNN's attention takes only bfloat16 and float16";
  if (is_set(call, "dropout_p")) return "cuDNN's dropout would draw other numbers";
  constexpr std::int64_t kWidest = 256;
  for (const std::int64_t width : {query.shape[3], value.shape[3]}) {
    if (width % 8 != 0 || width > kWidest)
      return "cuDNN's heads are a multiple of 8 wide, up to 256";
  }
  if (query.shape[2] == 1 || key.shape[2] == 1) return "a single query or key gains nothing";
  if (!std::isfinite(get(call.attributes, "scale").number())) return "the scale is not finite";
  if (has(call, "softcap") || has(call, "sinks"))
    return "cuDNN's attention has no soft cap or sinks";
  if (!needs_bias(call)) return "";
  if (is_set(call, "spelled_out"))
    return "cuDNN rounds a mask otherwise than attention that is spelled out in small ops";
  if (call.find("attn_mask") && call.type("attn_mask").dtype != query.dtype)
    return "the mask has more precision than cuDNN's";
  if (query.shape[2] % 2 != 0 || key.shape[2] % 2 != 0)
    return "with a mask, cuDNN needs even lengths";
  // Beyond this, a mask that the call does not already have would make memory quadratic.
  constexpr std::int64_t kLargestShare = 4;
  if (!call.find("attn_mask") && key.shape[2] > kLargestShare * query.shape[1] * query.shape[3])
    return "its window or its segments would be too large as a mask";
  return "";
}

Value rows_of(Value x) { return iota(*x.builder, {DType::I32, x.shape()}, x.rank() - 2); }
Value columns_of(Value x) { return iota(*x.builder, {DType::I32, x.shape()}, x.rank() - 1); }

/// cuDNN may give NaN where it subtracts one huge score from another. So it gets no infinity, and a
/// row whose highest entry is huge is moved to where that entry is a harmless `top_`.
class Bias {
 public:
  Bias(ops::Context& op, Value query, Value key) {
    const Shape matrix{1, 1, query.size(2), key.size(2)};
    mask_ = op.has("attn_mask") ? wide(op.raw("attn_mask")) : scalar_like(wide(query), 0.0);
    const Value rows = iota(op.builder(), {DType::I32, {matrix[2], matrix[3]}}, 0);
    if (const Value visible = ops::KeyLimits::of(op).visible(op, rows); ops::is_given(visible))
      mask_ = select(visible, mask_,
                     mask_ + (op.has("mask_value") ? op.number("mask_value") : -kInfinity));
    mask_ = broadcast_to(mask_, ir::broadcast_shapes(mask_.shape(), matrix));
    if (op.flag("is_causal"))
      mask_ = select(columns_of(mask_) <= rows_of(mask_), mask_, -kInfinity);
    // A bfloat16 mask that is so low absorbs the scores, as this power of two still does.
    const bool absorbs = query.dtype() == DType::BF16;
    top_ = absorbs ? -0x1p41 : 0;
    highest_ = reduce("maximum", mask_, {3}, true);
    is_empty_ = equal(highest_, -kInfinity);
    is_low_ = (highest_ < (absorbs ? top_ : -0x1p14)) & ~is_empty_;
    const Value moved = select(is_low_, mask_ - highest_ + top_, mask_);
    const double floor = absorbs ? 2 * top_ : kLowestFloat16;
    values = convert(select(moved < floor, floor, moved), query.dtype());
  }

  /// A row that sees nothing gives zeros.
  [[nodiscard]] Value unless_empty(Value rows) const { return select(is_empty_, 0, rows); }

  [[nodiscard]] Value logsumexp_from_cudnn(Value given) const {
    const Value x = as_column(given);
    return unless_empty(select(is_low_, x - top_ + highest_, x));
  }
  [[nodiscard]] Value logsumexp_for_cudnn(Value given) const {
    const Value x = as_column(given);
    return reshape(select(is_low_, x - highest_ + top_, x), given.shape());
  }

  /// What the weights of each row add up to in the backward pass; see the entry.
  [[nodiscard]] Value total_weights() const {
    const Value count = sum(convert(equal(mask_, highest_), DType::F32), {3}, true);
    return top_ == 0 ? scalar_like(count, 1.0) : select(is_low_, count, 1);
  }

  Value values;

 private:
  static Value as_column(Value x) { return reshape(x, {x.size(0), x.size(1), x.size(2), 1}); }

  Value mask_;
  Value highest_;
  Value is_empty_;
  Value is_low_;
  double top_;
};

FusedAttention fused(ops::Context& op) {
  const bool is_window = is_causal_window(op.call());
  return {.query = op.raw("query"),
          .key = op.raw("key"),
          .value = op.raw("value"),
          .scale = op.number("scale"),
          .is_causal = op.flag("is_causal") || is_window,
          .window = is_window && op.has("window_left") ? op.integer("window_left") + 1 : 0};
}

Values forward(ops::Context& op, const ir::Signature& /*signature*/) {
  FusedAttention a = fused(op);
  if (!needs_bias(op.call())) return a.forward();
  const Bias bias(op, a.query, a.key);
  a.bias = bias.values;
  const Values found = a.forward();
  return {bias.unless_empty(found[0]), bias.logsumexp_from_cudnn(found[1])};
}

Values backward(ops::Context& op, const ir::Signature& /*signature*/) {
  FusedAttention a = fused(op);
  Value grad = op.raw("grad_output");
  if (!needs_bias(op.call())) return a.backward(grad, op.raw("output"), op.raw("logsumexp"), false);
  const Bias bias(op, a.query, a.key);
  a.bias = bias.values;
  const bool learns = op.gives("grad_attn_mask");
  // Each gradient is linear in a row's weights and in its upstream gradient alike.
  if (learns || grad.size(3) != a.query.size(3))
    grad = convert(wide(grad) / bias.total_weights(), grad.dtype());
  Values found =
      a.backward(grad, op.raw("output"), bias.logsumexp_for_cudnn(op.raw("logsumexp")), learns);
  if (!learns) return found;
  const Shape shape = ir::broadcast_shapes(op.raw("attn_mask").shape(), {1, 1, 1, 1});
  Dims spread;
  for (const std::int64_t dim : {2, 3}) {
    if (shape[dim] == 1) spread.push_back(dim);
  }
  found[3] = sum(wide(found[3]), spread);
  return found;
}

/// It hides scattered keys, and the early ones from late queries, as a window does. The second row
/// sees nothing, and the third has the lowest finite number all over.
Value sample_mask(Value key, const ir::Type& type) {
  Value mask = noise(key, 0, {DType::F32, ir::broadcast_shapes(type.shape, {1, 1})});
  const Value rows = rows_of(mask);
  const Value is_past = columns_of(mask) * 2 < rows;
  mask = select((mask < -1) | is_past | equal(rows, 1), -kInfinity, mask);
  mask = select(equal(rows, 2), type.dtype == DType::BF16 ? -0x1.FEp127 : kLowestFloat16, mask);
  return reshape(convert(mask, type.dtype), type.shape);
}

/// Three documents, with a few keys hidden.
Value sample_tokens(Value key, const std::string& name, const ir::Type& type) {
  if (type.dtype == DType::Bool) return noise(key, 0, {DType::F32, type.shape}) > -1;
  const Value place = iota(*key.builder, type, 1);
  return name.ends_with("_positions") ? place : place * 3 / scalar_like(place, type.shape[1]);
}

Values sample(const ops::Call& call, Value key) {
  std::map<std::string, Value> made;
  ops::Call first{.entry = &ops::entry("scaled_dot_product_attention"),
                  .attributes = call.attributes};
  Values inputs;
  // Whatever the scale, the scores have a spread of about 2.
  const double spread = std::abs(get(call.attributes, "scale").number()) *
                        std::sqrt(static_cast<double>(call.type("query").shape[3]));
  for (const ops::Operand& operand : call.operands) {
    const std::string& name = operand.name;
    Value x = noise(key, 1 + std::ssize(made), operand.type);
    if (!is_float(operand.type.dtype)) x = sample_tokens(key, name, operand.type);
    if (name == "query") x = x * (2 / std::clamp(spread, 0x1p-4, 0x1p8));
    if (name == "attn_mask") x = sample_mask(key, operand.type);
    // The third row's weights are not normalised, and would drown the other gradients.
    if (name == "grad_output")
      x = select(equal(rows_of(x), 2), x / static_cast<double>(call.type("key").shape[2]), x);
    made[name] = x;
    if (name == "grad_output" || name == "output" || name == "logsumexp") continue;
    first.operands.push_back(operand);
    inputs.push_back(x);
  }
  if (call.find("output")) {
    first.results = {{0, call.type("output")}, {1, call.type("logsumexp")}};
    const Values found = ops::Context(*key.builder, first, inputs).lower();
    made["output"] = found[0];
    made["logsumexp"] = found[1];
  }
  Values operands;
  for (const ops::Operand& operand : call.operands) operands.push_back(made[operand.name]);
  return operands;
}

}  // namespace

const Definition kAttention{objection, forward, sample};
const Definition kAttentionBackward{objection, backward, sample};

}  // namespace wholeop::cuda

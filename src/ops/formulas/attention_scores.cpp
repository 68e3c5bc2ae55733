#include "ops/formulas/attention_scores.h"

#include <limits>

#include "ops/formulas/random_bits.h"

namespace wholeop::ops {
namespace {

/// A sum in a half type loses the scores under a mask such as -10000. That shows in a row that is
/// masked entirely. Higher scores keep float32's precision.
Value rounded_if_deep(Value scores, DType half) {
  constexpr double kDeepScore = -1024;
  return select(scores < kDeepScore, convert(convert(scores, half), scores.dtype()), scores);
}

}  // namespace

bool is_spelled_out(Context& op) { return op.has("spelled_out") && op.flag("spelled_out"); }

bool normalizes_weights_again(Context& op) {
  const auto width = [&](const char* name) { return op.call().type(name).shape[3]; };
  return is_spelled_out(op) || op.number("dropout_p") > 0 || width("value") != width("query") ||
         op.gives("grad_attn_mask");
}

KeyLimits KeyLimits::named(const std::function<Value(const std::string&)>& operand) {
  return {operand("query_segments"), operand("query_positions"), operand("key_segments"),
          operand("key_mask"), operand("key_positions")};
}

KeyLimits KeyLimits::of(Context& op) {
  return named([&](const std::string& name) {
    if (!op.has(name)) return Value();
    Shape shape{op.raw(name).size(0), 1, 1, 1};
    shape[name.starts_with("query") ? 2 : 3] = op.raw(name).size(1);
    return reshape(op.raw(name), shape);
  });
}

Value KeyLimits::visible(Context& op, Value rows, Value columns) const {
  Value all = key_mask;
  const auto require = [&](Value holds) { all = is_given(all) ? all & holds : holds; };
  if (is_given(key_segments)) require(equal(query_segments, key_segments));
  const DType dtype = is_given(positions) || is_given(key_positions) ? DType::I64 : DType::I32;
  const Value query = is_given(positions) ? positions : convert(rows, dtype);
  const Value key = is_given(key_positions) ? key_positions : convert(columns, dtype);
  const auto bound = [&](const char* name) { return scalar_like(query, op.integer(name)); };
  if (op.has("window_left")) require(query - bound("window_left") <= key);
  if (op.has("window_right")) require(key <= query + bound("window_right"));
  return all;
}

Value AttentionScores::products(Value dots) const {
  const Value scaled = dots * op.number("scale");
  return op.has("softcap") ? squash(scaled / op.number("softcap")) : scaled;
}

Value AttentionScores::of(Value products) const {
  constexpr double kHidden = -std::numeric_limits<double>::infinity();
  Value s = op.has("softcap") ? products * op.number("softcap") : products;
  if (is_given(hidden)) s = select(hidden, op.number("fill"), s);
  if (is_given(mask)) {
    s = s + convert(mask, s.dtype());
    if (is_spelled_out(op) && is_half(mask.dtype())) s = rounded_if_deep(s, mask.dtype());
  }
  if (const Value visible = limits.visible(op, rows, columns); is_given(visible))
    s = select(visible, s, s + (op.has("mask_value") ? op.number("mask_value") : kHidden));
  return op.flag("is_causal") ? select(columns <= rows, s, kHidden) : s;
}

Value AttentionScores::gradient(Value of_scores, Value products) const {
  Value seen = is_given(hidden) ? select(hidden, 0, of_scores) : of_scores;
  if (op.has("softcap")) seen = seen * (1 - products * products);
  return seen * op.number("scale");
}

Value AttentionScores::first_numbers(Value samples, Value heads) const {
  const auto number = [](Value x) { return convert(x, DType::U32); };
  const auto times = [](Value n, std::int64_t size) { return n * scalar_like(n, size); };
  const Shape& query = op.call().type("query").shape;
  const Value row =
      times(times(number(samples), query[1]) + number(heads), query[2]) + number(rows);
  return times(row, op.call().type("key").shape[2]);
}

Value AttentionScores::dropout(Value bits) const {
  const double p = op.number("dropout_p");
  return dropout_factor(has_chance(bits, 1 - p), p, widened(op.call().type("query").dtype));
}

}  // namespace wholeop::ops

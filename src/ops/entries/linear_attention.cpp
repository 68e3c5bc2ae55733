// The gated delta rule and Mamba-2's scan. formulas/linear_attention.h has their recurrence and the
// shapes of its tensors. A state has the type that is computed in.
#include "ops/formulas/linear_attention.h"

#include "ops/catalogue.h"
#include "ops/formulas/blocks.h"
#include "ops/formulas/lookup.h"
#include "ops/specification.h"

namespace wholeop::ops {
namespace {

Value if_any(Context& op, std::string_view name) {
  return op.has(name) ? op.tensor(name) : Value();
}

/// With `norm_eps`, queries and keys are first divided by their lengths.
class Normalized {
 public:
  Normalized(Context& op, std::string_view name) : value(op.tensor(name)) {
    if (!op.has("norm_eps")) return;
    factor_ = rsqrt(sum(value * value, {3}, true) + op.number("norm_eps"));
    value = value * factor_;
  }

  [[nodiscard]] Value backward(Value grad) const {
    return is_given(factor_) ? factor_ * (grad - value * sum(grad * value, {3}, true)) : grad;
  }

  Value value;

 private:
  Value factor_;
};

LinearAttention delta_rule(Context& op, const Normalized& query, const Normalized& key) {
  return {query.value * op.number("scale"),
          key.value,
          op.tensor("value"),
          op.tensor("g"),
          op.tensor("beta"),
          if_any(op, "initial_state"),
          /*corrects=*/true};
}

LinearAttention state_space(Context& op) {
  const Value dt = op.tensor("dt");
  return {op.tensor("c"),
          op.tensor("b"),
          op.tensor("input"),
          dt * op.tensor("a"),
          dt,
          if_any(op, "initial_state")};
}

/// Mamba-2's `d` multiplies an input that skips the scan.
Value with_skip(Context& op, Value scanned, Value input) {
  return op.has("d") ? scanned + input * unsqueezed(op.tensor("d"), 1) : scanned;
}

Splits by_sample_and_head(const Call& call) {
  std::map<std::string_view, std::string_view> letters{
      {"a", "h"}, {"d", "h"}, {"initial_state", "bh"}, {"grad_final_state", "bh"}};
  for (const ops::Operand& operand : call.operands) letters.try_emplace(operand.name, "b.h");
  const std::vector<std::string>& names = call.entry->traits.result_names;
  std::vector<std::string_view> results;
  results.reserve(names.size());
  for (const std::string& name : names) {
    const bool is_by_head = name == "grad_a" || name == "grad_d";
    results.emplace_back(name.ends_with("_state") ? "bh" : is_by_head ? "h" : "b.h");
  }
  return split_by_letters(call, letters, results);
}

}  // namespace

WHOLEOP_SPECIFY(gated_delta_rule, R"(
Linear attention whose state decays, and is corrected towards each token's value.

if norm_eps is not None:
    query, key = (x / sqrt(sum(x**2, 3) + norm_eps) for x in (query, key))
heads = arange(shape(value)[2]) // (shape(value)[2] // shape(key)[2])
state, rows = default(initial_state, 0), []
for t in range(shape(value)[1]):
    q, k = query[:, t, heads, :, None] * scale, key[:, t, heads, :, None]
    state = state * exp(reshape(g[:, t], [*shape(k)[:2], -1, 1]))
    state = state + k * beta[:, t, :, None, None] * (value[:, t, :, None] - sum(k * state, 2))
    rows.append(reshape(sum(q * state, 2), shape(value[:, :1])))
output, final_state = concatenate(rows, 1), state

query, key, value: [batch, length, heads, width].
g: The logarithm of the decay, as [batch, length, heads], or with the width of a key last.
beta: The strength of the correction, as [batch, length, heads].
initial_state: [batch, heads, the width of a key, that of a value].
scale: The factor of the query.
norm_eps: With it, queries and keys are first divided by their lengths.
-> output: The shape of `value`.
-> final_state: The state after the last token.

shape(query) == shape(key) and shape(output) == shape(value)
)");
WHOLEOP_COMPOSITE(gated_delta_rule, 1,
                  .signature =
                      "(query, key, value, g, beta, initial_state?){scale: f64, norm_eps: f64?} -> "
                      "(output, final_state)",
                  .result_names = {"output", "final_state"}, .multiplies = true,
                  .splits = by_sample_and_head) {
  return delta_rule(op, {op, "query"}, {op, "key"}).forward();
}

WHOLEOP_SPECIFY(gated_delta_rule_backward, R"(
grad_query, grad_key, grad_value = gradients("query", "key", "value")
grad_g, grad_beta, grad_initial_state = gradients("g", "beta", "initial_state")

grad_final_state: The gradient of `final_state`.
)");
WHOLEOP_COMPOSITE(gated_delta_rule_backward, 1,
                  .signature =
                      "(grad_output, grad_final_state?, query, key, value, g, beta, initial_state?)"
                      "{scale: f64, norm_eps: f64?} -> (grad_query, grad_key, grad_value, grad_g, "
                      "grad_beta, grad_initial_state)",
                  .result_names = {"grad_query", "grad_key", "grad_value", "grad_g", "grad_beta",
                                   "grad_initial_state"},
                  .multiplies = true, .splits = by_sample_and_head) {
  const Normalized query(op, "query");
  const Normalized key(op, "key");
  const LinearAttention grads =
      delta_rule(op, query, key).backward(op.tensor("grad_output"), if_any(op, "grad_final_state"));
  return {query.backward(grads.query * op.number("scale")),
          key.backward(grads.key),
          grads.value,
          grads.log_decay,
          grads.strength,
          grads.state};
}

// `c` is the query, `b` the key, `input` the value and `dt` the strength. The logarithm of the
// decay is `dt * a`. `a` and `d` have a number for each head.
WHOLEOP_COMPOSITE(
    mamba2_scan, 1,
    .signature = "(input, dt, a, b, c, d?, initial_state?){} -> (output, final_state)",
    .result_names = {"output", "final_state"}, .multiplies = true, .splits = by_sample_and_head) {
  const Values found = state_space(op).forward();
  return {with_skip(op, found[0], op.tensor("input")), found[1]};
}

WHOLEOP_COMPOSITE(mamba2_scan_backward, 1,
                  .signature =
                      "(grad_output, grad_final_state?, input, dt, a, b, c, d?, initial_state?){} "
                      "-> (grad_input, grad_dt, grad_a, grad_b, grad_c, grad_d, "
                      "grad_initial_state)",
                  .result_names = {"grad_input", "grad_dt", "grad_a", "grad_b", "grad_c", "grad_d",
                                   "grad_initial_state"},
                  .multiplies = true, .splits = by_sample_and_head) {
  const Value grad = op.tensor("grad_output");
  const LinearAttention grads = state_space(op).backward(grad, if_any(op, "grad_final_state"));
  return {with_skip(op, grads.value, grad),
          grads.strength + grads.log_decay * op.tensor("a"),
          sum(grads.log_decay * op.tensor("dt"), {0, 1}),
          grads.key,
          grads.query,
          sum(grad * op.tensor("input"), {0, 1, 3}),
          grads.state};
}

}  // namespace wholeop::ops

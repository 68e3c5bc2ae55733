// RMSprop, Adafactor and Muon as torch.optim has them, and clipping by the global norm. Their
// hyperparameters are operands, in the types that optimizer.cpp explains.
#include <cmath>

#include "ir/control.h"
#include "ops/catalogue.h"
#include "ops/formulas/common.h"
#include "ops/formulas/p_norm.h"
#include "ops/specification.h"

namespace wholeop::ops {
namespace {

Dims all_of(Value x) { return ir::dims_between(0, x.rank()); }
Value root_mean_square(Value x) { return sqrt(mean(x * x, all_of(x))); }
Value descent_grad(Context& op) {
  return op.flag("maximize") ? -op.tensor("grad") : op.tensor("grad");
}
Value decayed_param(Context& op) {
  return op.tensor("param") * (1 - op.tensor("lr") * op.tensor("weight_decay"));
}
/// As Python's `max(floor, x)`, which takes NaN for less.
Value at_least(double floor, Value x) { return select(x > floor, x, floor); }

/// Newton-Schulz steps in bfloat16, which take the singular values towards 1.
Value orthogonalized(Context& op, Value matrix) {
  const auto half = [](Value x) { return convert(x, DType::BF16); };
  const bool is_tall = matrix.size(0) > matrix.size(1);
  const Value x = wide(half(is_tall ? transpose(matrix, {1, 0}) : matrix));
  const Value norm = wide(half(maximum(p_norm(x, {0, 1}, 2), op.number("eps"))));
  const auto& factors = op.attribute("ns_coefficients").as<ir::List>();
  const Value last =
      ir::repeat(op.integer("ns_steps"), {half(x / norm)}, [&](Value, const Values& state) {
        const Value y = state[0];
        const Value gram = half(dot(y, 1, y, 1));
        const Value update = half(wide(gram) * factors.at(1).number() +
                                  dot(gram, 1, gram, 0) * factors.at(2).number());
        return Values{half(wide(y) * factors.at(0).number() + dot(update, 1, y, 0))};
      })[0];
  return convert(is_tall ? transpose(last, {1, 0}) : last, matrix.dtype());
}

}  // namespace

// `grad_avg` is present if it is centred.
WHOLEOP_COMPOSITE(rmsprop, 1,
                  .signature =
                      "(param, grad, square_avg, grad_avg?, momentum_buffer?, lr, alpha, eps, "
                      "weight_decay, momentum, one_minus_alpha){maximize: bool} -> (param, "
                      "square_avg, grad_avg, momentum_buffer)",
                  .result_names = {"param", "square_avg", "grad_avg", "momentum_buffer"},
                  .splits = split_anywhere) {
  op.ignore({"momentum"});
  const Value param = op.tensor("param");
  const Value decay = op.tensor("weight_decay");
  const Value grad = select(equal(decay, 0), descent_grad(op), descent_grad(op) + param * decay);
  const Value share = op.tensor("one_minus_alpha");
  const Value square = op.tensor("square_avg") * op.tensor("alpha") + share * grad * grad;
  const Value average = op.has("grad_avg") ? lerp(op.tensor("grad_avg"), grad, share) : Value();
  const Value spread = sqrt(op.has("grad_avg") ? square - average * average : square);
  Value step = grad / (spread + op.tensor("eps"));
  if (op.has("momentum_buffer")) step = op.tensor("momentum_buffer") * op.tensor("momentum") + step;
  return {param - op.tensor("lr") * step, square, average, step};
}

// A parameter of two or more dimensions has `row_var` and `col_var`, and any other `variance`.
// `step` counts this update too.
WHOLEOP_COMPOSITE(adafactor, 1,
                  .signature =
                      "(param, grad, row_var?, col_var?, variance?, lr, weight_decay, step){"
                      "beta2_decay: f64, eps1: f64, eps2: f64, d: f64, maximize: bool} -> (param, "
                      "row_var, col_var, variance)",
                  .result_names = {"param", "row_var", "col_var", "variance"}) {
  const Value grad = descent_grad(op);
  const Value step = op.tensor("step");
  const double eps = op.number("eps1");
  const auto averaged = [&](std::string_view name, Value squares) {
    return lerp(op.tensor(name), squares, power(step, op.number("beta2_decay")));
  };
  Value rows;
  Value columns;
  Value variance;
  if (op.has("variance")) {
    variance = averaged("variance", grad * grad);
  } else {
    rows = averaged("row_var", mean(grad * grad, {grad.rank() - 1}, true));
    columns = averaged("col_var", mean(grad * grad, {grad.rank() - 2}, true));
    variance = rows * columns / maximum(mean(rows, {grad.rank() - 2}, true), eps);
  }
  const Value update = rsqrt(maximum(variance, eps * eps)) * grad;
  const Value rate = at_least(op.number("eps2"), root_mean_square(op.tensor("param"))) *
                     minimum(op.tensor("lr"), rsqrt(step)) /
                     at_least(1, root_mean_square(update) / op.number("d"));
  return {decayed_param(op) - rate * update, rows, columns, variance};
}

WHOLEOP_SPECIFY(muon, R"(
One update of Muon, for one matrix. It takes the singular values of the momentum towards 1.

momentum_buffer = momentum_buffer + one_minus_momentum * (grad - momentum_buffer)
g = grad + momentum * (momentum_buffer - grad) if nesterov else momentum_buffer
is_tall, (a, b, c) = shape(g)[0] > shape(g)[1], ns_coefficients
x = bfloat16(g.T if is_tall else g)
x = bfloat16(x / bfloat16(maximum(norm(x, 2), eps)))
for _ in range(ns_steps):
    gram = bfloat16(x @ x.T)
    x = bfloat16(a * x + bfloat16(b * gram + c * gram @ gram) @ x)
param = param * (1 - lr * weight_decay) - lr * lr_scale * (x.T if is_tall else x)

param, grad, momentum_buffer: The parameter, its gradient, and its momentum.
lr, weight_decay, momentum: Scalars, in float32 unless the parameter is float64.
one_minus_momentum: This scalar was subtracted before rounding.
nesterov: Whether the momentum looks ahead.
ns_coefficients, ns_steps: The polynomial and the number of the Newton-Schulz steps.
eps: A floor under the norm.
lr_scale: Adjusts the rate of the update, but not of the decay, to the matrix's shape.
-> param, momentum_buffer: The new values.

rank(param) == 2 and shape(param) == shape(grad) == shape(momentum_buffer)
)");
WHOLEOP_COMPOSITE(muon, 1,
                  .signature =
                      "(param, grad, momentum_buffer, lr, weight_decay, momentum, "
                      "one_minus_momentum){nesterov: bool, ns_coefficients: f64[], ns_steps: i64, "
                      "eps: f64, lr_scale: f64} -> (param, momentum_buffer)") {
  op.ignore({"momentum"});
  const Value grad = op.tensor("grad");
  const Value buffer = convert(
      lerp(op.tensor("momentum_buffer"), grad, op.tensor("one_minus_momentum")), op.result().dtype);
  const Value direction =
      op.flag("nesterov") ? lerp(grad, wide(buffer), op.tensor("momentum")) : wide(buffer);
  const Value rate = op.tensor("lr") * op.number("lr_scale");
  return {decayed_param(op) - rate * orthogonalized(op, direction), buffer};
}

WHOLEOP_SPECIFY(clip_grad_norm, R"(
Scales gradients down, so that their joint norm is at most a limit.

norms = [reshape(round_like(norm(each, norm_type), each), [1]) for each in grads]
total_norm = norm(concatenate(norms, 0), norm_type)
if max_norm is not None:
    grads = [each * reshape(minimum(max_norm / (total_norm + 1e-6), 1), []) for each in grads]

grads: The gradients.
max_norm: The limit, a scalar. Without it, the norm is the only result.
norm_type: The order of the norm.
-> total_norm: The norm before scaling.
-> grads: The scaled gradients.

shape(total_norm) == []
)");
// Half types round as between eager's small ops.
WHOLEOP_COMPOSITE(clip_grad_norm, 1,
                  .signature = "(grads[], max_norm?){norm_type: f64} -> (total_norm, grads[])") {
  const double order = op.number("norm_type");
  const auto rounded = [&](Value x) { return wide(convert(x, op.result().dtype)); };
  const auto grads = op.list("grads");
  Values norms;
  for (const auto& [position, grad] : grads)
    norms.push_back(reshape(rounded(p_norm(wide(grad), all_of(grad), order)), {1}));
  Values results{rounded(p_norm(concatenate(norms, 0), {0}, order))};
  if (!op.has("max_norm")) return results;
  const Value factor = rounded(rounded(1 / rounded(results[0] + 1e-6)) * op.tensor("max_norm"));
  for (const auto& [position, grad] : grads) results.push_back(wide(grad) * minimum(factor, 1));
  return results;
}

}  // namespace wholeop::ops

// Optimizer updates, one composite for each parameter.
#include "ops/catalogue.h"
#include "ops/formulas.h"

namespace wholeop::ops {

// The scalars are float64, as in torch.optim: in float32, 1 - beta2 would keep only four digits.
WHOLEOP_COMPOSITE(adamw, 1,
                  .signature =
                      "(param, grad, exp_avg, exp_avg_sq, lr, beta1, beta2, eps, weight_decay, "
                      "step){} -> (param, exp_avg, exp_avg_sq)") {
  const Value grad = op.tensor("grad");
  const auto rounded = [&](Value scalar) { return convert(scalar, grad.dtype()); };
  const Value lr = op.raw("lr");
  const Value beta1 = op.raw("beta1");
  const Value beta2 = op.raw("beta2");
  const Value step = op.raw("step");

  const Value average = lerp(op.tensor("exp_avg"), grad, rounded(1 - beta1));
  const Value square = op.tensor("exp_avg_sq") * rounded(beta2) + rounded(1 - beta2) * grad * grad;
  const Value denominator =
      sqrt(square) / rounded(sqrt(1 - power(beta2, step))) + rounded(op.raw("eps"));
  const Value decayed = op.tensor("param") * rounded(1 - lr * op.raw("weight_decay"));
  return {decayed - rounded(lr / (1 - power(beta1, step))) * average / denominator, average,
          square};
}

}  // namespace wholeop::ops

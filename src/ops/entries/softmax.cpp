// Softmax, log-softmax and their gradients.
#include "ops/catalogue.h"
#include "ops/formulas.h"

namespace wholeop::ops {

WHOLEOP_COMPOSITE(softmax, 1, .aten = {"_softmax"}) {
  op.ignore({"half_to_float"});
  const Value x = op.tensor("self");
  const Dims dims = op.dims("dim", x);
  const Value e = exp(x - reduce("maximum", x, dims, true));
  return e / sum(e, dims, true);
}

// As softmax, but a row of -inf gives zeros.
WHOLEOP_COMPOSITE(safe_softmax, 1, .aten = {"_safe_softmax"}) {
  op.ignore({"dtype"});
  const Value x = op.tensor("self");
  const Dims dims = op.dims("dim", x);
  const Value e = exp(x - softmax_shift(x, dims));
  return e / nonzero(sum(e, dims, true));
}

WHOLEOP_COMPOSITE(softmax_backward, 1, .aten = {"_softmax_backward_data"}) {
  op.ignore({"input_dtype"});
  const Value grad = op.tensor("grad_output");
  const Value y = op.tensor("output");
  return y * (grad - sum(grad * y, op.dims("dim", y), true));
}

WHOLEOP_COMPOSITE(log_softmax, 1, .aten = {"_log_softmax"}) {
  op.ignore({"half_to_float"});
  const Value x = op.tensor("self");
  const Dims dims = op.dims("dim", x);
  const Value shifted = x - reduce("maximum", x, dims, true);
  return shifted - log(sum(exp(shifted), dims, true));
}

WHOLEOP_COMPOSITE(log_softmax_backward, 1, .aten = {"_log_softmax_backward_data"}) {
  op.ignore({"input_dtype"});
  const Value grad = op.tensor("grad_output");
  const Value y = op.tensor("output");
  return grad - exp(y) * sum(grad, op.dims("dim", y), true);
}

}  // namespace wholeop::ops

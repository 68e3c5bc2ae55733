// Softmax, log-softmax and their gradients.
#include "ops/catalogue.h"
#include "ops/formulas/common.h"
#include "ops/formulas/floats.h"
#include "ops/specification.h"
#include "ops/tidy.h"

namespace wholeop::ops {
namespace {

Dims given_or_last_dim(Context& op, Value x) {
  return op.has("dim") || x.rank() == 0 ? op.dims("dim", x) : Dims{x.rank() - 1};
}

/// A matrix beside scores of four dimensions is an attention mask (type 0) or a padding mask (1).
Value aligned_mask(Context& op, Value x) {
  const Value mask = op.raw("mask");
  if (mask.rank() == x.rank()) return mask;
  return broadcast_in_dim(mask, x.shape(), {op.integer("mask_type") == 0 ? 2 : 0, 3});
}

Splits keeps_dim(const Call& call) {
  const std::int64_t dim = get(call.attributes, "dim").as<std::int64_t>();
  return split_all_but(call, {dim - call.result().rank()});
}

[[maybe_unused]] const bool kAreTidy = tidy_from(
    2, {"softmax", "softmax_backward", "log_softmax", "log_softmax_backward", "safe_softmax"});

}  // namespace

WHOLEOP_SPECIFY(softmax, R"(
Turns scores into probabilities along one dimension. A line of -inf gives NaN.

e = exp(self - max(self, dim))
output = e / sum(e, dim)

self: The scores.
dim: The dimension along which the results add up to 1.
-> output: The probabilities.

0 <= dim < rank(self) or dim == rank(self) == 0
shape(output) == shape(self)
)");
WHOLEOP_COMPOSITE(softmax, 2, .aten = {"_softmax"}, .keeps_sizes = true, .splits = keeps_dim) {
  const Value x = op.tensor("self");
  const Dims dims = op.dims("dim", x);
  const Value e = exp(x - reduce("maximum", x, dims, true));
  return e / sum(e, dims, true);
}

WHOLEOP_SPECIFY(safe_softmax, R"(
As `softmax`, but a line of -inf gives zeros. Its gradient is `softmax_backward`.

e = exp(self - max(self, dim))
output = where(max(self, dim) == -inf, 0, e / sum(e, dim))

self: The scores.
dim: The dimension along which the results add up to 1.
-> output: The probabilities.

0 <= dim < rank(self) or dim == rank(self) == 0
shape(output) == shape(self)
)");
WHOLEOP_COMPOSITE(safe_softmax, 2, .aten = {"_safe_softmax"}, .keeps_sizes = true,
                  .splits = keeps_dim) {
  const Value x = op.tensor("self");
  const Dims dims = op.dims("dim", x);
  const Value e = exp(x - softmax_shift(x, dims));
  return e / nonzero(sum(e, dims, true));
}

WHOLEOP_SPECIFY(softmax_backward, R"(
grad_input = output * (grad_output - sum(grad_output * output, dim))
)");
WHOLEOP_COMPOSITE(softmax_backward, 2, .aten = {"_softmax_backward_data"}, .keeps_sizes = true,
                  .splits = keeps_dim) {
  const Value grad = op.tensor("grad_output");
  const Value y = op.tensor("output");
  return y * (grad - sum(grad * y, op.dims("dim", y), true));
}

// A row that is masked out entirely gives NaN.
WHOLEOP_COMPOSITE(masked_softmax, 1, .aten = {"_masked_softmax"}) {
  op.ignore({"mask_type"});
  const Value given = op.tensor("self");
  const Value x = select(aligned_mask(op, given), -floats::kInfinity, given);
  const Dims dims = given_or_last_dim(op, x);
  const Value e = exp(x - reduce("maximum", x, dims, true));
  return e / sum(e, dims, true);
}

WHOLEOP_COMPOSITE(masked_softmax_backward, 1, .aten = {"_masked_softmax_backward"}) {
  const Value grad = op.tensor("grad_output");
  const Value y = op.tensor("output");
  const Value mask = op.raw("mask");
  return select(mask, 0,
                y * (grad - sum(select(mask, 0, grad * y), given_or_last_dim(op, y), true)));
}

WHOLEOP_SPECIFY(log_softmax, R"(
The logarithm of `softmax`, without its underflow.

shifted = self - max(self, dim)
output = shifted - log(sum(exp(shifted), dim))

self: The scores.
dim: The dimension along which the probabilities add up to 1.
-> output: The log-probabilities.

0 <= dim < rank(self) or dim == rank(self) == 0
shape(output) == shape(self)
)");
WHOLEOP_COMPOSITE(log_softmax, 2, .aten = {"_log_softmax"}, .keeps_sizes = true,
                  .splits = keeps_dim) {
  const Value x = op.tensor("self");
  const Dims dims = op.dims("dim", x);
  const Value shifted = x - reduce("maximum", x, dims, true);
  return shifted - log(sum(exp(shifted), dims, true));
}

WHOLEOP_SPECIFY(log_softmax_backward, R"(
grad_input = grad_output - exp(output) * sum(grad_output, dim)
)");
WHOLEOP_COMPOSITE(log_softmax_backward, 2, .aten = {"_log_softmax_backward_data"},
                  .keeps_sizes = true, .splits = keeps_dim) {
  const Value grad = op.tensor("grad_output");
  const Value y = op.tensor("output");
  return grad - exp(y) * sum(grad, op.dims("dim", y), true);
}

}  // namespace wholeop::ops

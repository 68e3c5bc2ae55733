// Layer norm, batch norm and their gradients.
#include <stdexcept>

#include "ops/catalogue.h"
#include "ops/formulas.h"

namespace wholeop::ops {
namespace {

struct Moments {
  Value mean;
  Value variance;
};

/// In two passes, since one loses the variance when the mean is large.
Moments moments(Value x, const Dims& dims) {
  const Value average = mean(x, dims, true);
  const Value centred = x - average;
  return {average, mean(centred * centred, dims, true)};
}

/// The gradient of the input, from that of the normalized input.
Value normalize_backward(Value grad, Value normalized, Value rstd, const Dims& dims) {
  return rstd * (grad - mean(grad, dims, true) - normalized * mean(grad * normalized, dims, true));
}

Dims normalized_dims(Context& op, Value x) {
  const auto count = std::ssize(op.attribute("normalized_shape").as<ir::List>());
  return ir::dims_between(x.rank() - count, x.rank());
}

/// An argument with one element for each channel, shaped to broadcast against `x`.
Value per_channel(Context& op, std::string_view name, Value x) {
  Shape shape(x.rank(), 1);
  shape[1] = x.size(1);
  const Value flat = op.tensor(name);
  if (flat.elements() != x.size(1)) throw std::logic_error("expected one element a channel");
  return reshape(flat, shape);
}

bool has_rows(const Call& call) {
  return ir::element_count(ir::get(call.attributes, "normalized_shape").integers()) > 0;
}

}  // namespace

WHOLEOP_COMPOSITE(layer_norm, 1, .aten = {"native_layer_norm"}, .accepts = has_rows) {
  const Value x = op.tensor("input");
  const auto [average, variance] = moments(x, normalized_dims(op, x));
  const Value rstd = rsqrt(variance + op.number("eps"));
  Value y = (x - average) * rstd;
  if (op.has("weight")) y = y * op.tensor("weight");
  if (op.has("bias")) y = y + op.tensor("bias");
  return {y, average, rstd};
}

WHOLEOP_COMPOSITE(layer_norm_backward, 1, .aten = {"native_layer_norm_backward"},
                  .result_names = {"grad_input", "grad_weight", "grad_bias"}, .accepts = has_rows) {
  op.ignore({"bias", "output_mask"});
  const Value grad = op.tensor("grad_out");
  const Value x = op.tensor("input");
  const Dims inner = normalized_dims(op, x);
  const Dims outer = ir::other_dims(x.rank(), inner);
  const Value rstd = op.tensor("rstd");
  const Value normalized = (x - op.tensor("mean")) * rstd;
  const Value scaled = op.has("weight") ? grad * op.tensor("weight") : grad;
  return {normalize_backward(scaled, normalized, rstd, inner), sum(grad * normalized, outer),
          sum(grad, outer)};
}

// The schema declares no mutation, yet training updates the running statistics.
WHOLEOP_COMPOSITE(batch_norm, 1, .aten = {"native_batch_norm"},
                  .result_names = {"output", "save_mean", "save_invstd", "running_mean",
                                   "running_var"},
                  .updates = {"running_mean", "running_var"}, .updates_if = "training",
                  .accepts = has_elements) {
  const Value x = op.tensor("input");
  const Dims dims = ir::other_dims(x.rank(), {1});
  const double momentum = op.number("momentum");
  const bool training = op.flag("training");
  const auto [average, variance] =
      training ? moments(x, dims)
               : Moments{per_channel(op, "running_mean", x), per_channel(op, "running_var", x)};
  const Value rstd = rsqrt(variance + op.number("eps"));
  Value y = (x - average) * rstd;
  if (op.has("weight")) y = y * per_channel(op, "weight", x);
  if (op.has("bias")) y = y + per_channel(op, "bias", x);
  if (!training) return {y, op.constant(0.0), op.constant(0.0)};

  const auto running = [&](std::string_view name, Value batch) {
    return op.has(name) ? momentum * batch + (1 - momentum) * per_channel(op, name, x) : batch;
  };
  const auto count = static_cast<double>(ir::element_count(ir::pick(x.shape(), dims)));
  return {y, average, rstd, running("running_mean", average),
          running("running_var", variance * count / (count - 1))};
}

WHOLEOP_COMPOSITE(batch_norm_backward, 1, .aten = {"native_batch_norm_backward"},
                  .result_names = {"grad_input", "grad_weight", "grad_bias"},
                  .accepts = has_elements) {
  // Training reads the saved statistics, and evaluation the running ones.
  op.ignore({"output_mask", "running_mean", "running_var", "save_mean", "save_invstd"});
  const Value grad = op.tensor("grad_out");
  const Value x = op.tensor("input");
  const Dims dims = ir::other_dims(x.rank(), {1});
  const bool training = op.flag("train");
  const double eps = op.number("eps");
  const Value rstd =
      training ? per_channel(op, "save_invstd", x) : rsqrt(per_channel(op, "running_var", x) + eps);
  const Value normalized = (x - per_channel(op, training ? "save_mean" : "running_mean", x)) * rstd;
  const Value scaled = op.has("weight") ? grad * per_channel(op, "weight", x) : grad;
  return {training ? normalize_backward(scaled, normalized, rstd, dims) : scaled * rstd,
          sum(grad * normalized, dims), sum(grad, dims)};
}

}  // namespace wholeop::ops

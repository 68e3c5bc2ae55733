// Activation functions and their gradients.
#include <utility>

#include "ops/catalogue.h"
#include "ops/formulas/activations.h"
#include "ops/formulas/common.h"

namespace wholeop::ops {
namespace {

bool uses_tanh(Context& op) { return op.attribute("approximate").as<std::string>() == "tanh"; }

Value leaky(Value x, Value kept, const ir::Term& slope) {
  return select(x > 0, kept, kept * slope);
}

Value relu6_of_shifted(Value x) { return minimum(maximum(x + 3, 0), 6); }

Value shrunk_gradient(Context& op, Value grad) {
  return select(abs(op.tensor("self")) <= op.tensor("lambd"), 0, grad);
}

/// The halves of `self` along `dim`.
std::pair<Value, Value> halves(Context& op) {
  const Value x = op.tensor("self");
  const std::int64_t dim = op.dims("dim", x).at(0);
  const std::int64_t half = x.size(dim) / 2;
  return {narrow(x, dim, 0, half), narrow(x, dim, half, half)};
}

void with_two_halves(Sizes& sizes) {
  Shape& shape = sizes["self"];
  shape.at(wrap_dim(sizes["dim"][0], std::ssize(shape))) = 4;
}

}  // namespace

WHOLEOP_COMPOSITE(gelu, 1, .splits = split_anywhere) {
  return gelu(op.tensor("self"), uses_tanh(op));
}

WHOLEOP_COMPOSITE(gelu_backward, 1, .splits = split_anywhere) {
  const Value grad = op.tensor("grad_output");
  return grad * gelu_slope(op.tensor("self"), uses_tanh(op));
}

WHOLEOP_COMPOSITE(silu, 1, .splits = split_anywhere) {
  const Value x = op.tensor("self");
  return x * logistic(x);
}

WHOLEOP_COMPOSITE(silu_backward, 1, .splits = split_anywhere) {
  const Value x = op.tensor("self");
  const Value s = logistic(x);
  return op.tensor("grad_output") * s * (1 + x * (1 - s));
}

WHOLEOP_COMPOSITE(swiglu, 1, .signature = "(gate, up){} -> 1", .splits = split_anywhere) {
  const Value gate = op.tensor("gate");
  return gate * logistic(gate) * op.tensor("up");
}

WHOLEOP_COMPOSITE(swiglu_backward, 1,
                  .signature = "(grad_output, gate, up){} -> (grad_gate, grad_up)",
                  .splits = split_anywhere) {
  const Value grad = op.tensor("grad_output");
  const Value gate = op.tensor("gate");
  const Value s = logistic(gate);
  return {grad * op.tensor("up") * s * (1 + gate * (1 - s)), grad * (gate * s)};
}

WHOLEOP_COMPOSITE(relu, 1) { return maximum(op.tensor("self"), 0); }

WHOLEOP_COMPOSITE(threshold, 1) {
  const Value x = op.tensor("self");
  return select(x <= op.tensor("threshold"), op.tensor("value"), x);
}

// Autograd gives this for relu too.
WHOLEOP_COMPOSITE(threshold_backward, 1) {
  return select(op.tensor("self") <= op.tensor("threshold"), 0, op.tensor("grad_output"));
}

WHOLEOP_COMPOSITE(tanh_backward, 1, .complex = true) {
  const Value y = op.tensor("output");
  return op.tensor("grad_output") * conj(1 - y * y);
}

WHOLEOP_COMPOSITE(sigmoid_backward, 1, .complex = true) {
  const Value y = conj(op.tensor("output"));
  return op.tensor("grad_output") * (1 - y) * y;
}

WHOLEOP_COMPOSITE(elu, 1) {
  const Value x = op.tensor("self");
  const double scale = op.number("scale");
  return select(x < 0, expm1(x * op.number("input_scale")) * (op.number("alpha") * scale),
                x * scale);
}

WHOLEOP_COMPOSITE(elu_backward, 1, .keeps_sizes = true) {
  const Value x = op.tensor("self_or_result");
  const double scale = op.number("scale");
  const double input_scale = op.number("input_scale");
  const double depth = op.number("alpha") * scale;
  const Value above_floor = op.flag("is_result") ? x + depth : depth * exp(x * input_scale);
  return op.tensor("grad_output") * select(x <= 0, input_scale * above_floor, scale);
}

WHOLEOP_COMPOSITE(hardtanh, 1) {
  return minimum(maximum(op.tensor("self"), op.tensor("min_val")), op.tensor("max_val"));
}

WHOLEOP_COMPOSITE(hardtanh_backward, 1, .keeps_sizes = true) {
  const Value x = op.tensor("self");
  const Value is_clamped = (x <= op.tensor("min_val")) | (x >= op.tensor("max_val"));
  return select(is_clamped, 0, op.tensor("grad_output"));
}

WHOLEOP_COMPOSITE(hardshrink_backward, 1, .keeps_sizes = true) {
  return shrunk_gradient(op, op.tensor("grad_out"));
}

WHOLEOP_COMPOSITE(softshrink_backward, 1, .keeps_sizes = true) {
  return shrunk_gradient(op, op.tensor("grad_output"));
}

WHOLEOP_COMPOSITE(leaky_relu, 1) {
  const Value x = op.tensor("self");
  return leaky(x, x, op.number("negative_slope"));
}

WHOLEOP_COMPOSITE(leaky_relu_backward, 1, .keeps_sizes = true) {
  op.ignore({"self_is_result"});
  return leaky(op.tensor("self"), op.tensor("grad_output"), op.number("negative_slope"));
}

WHOLEOP_COMPOSITE(prelu, 1, .aten = {"_prelu_kernel"}, .keeps_sizes = true) {
  const Value x = op.tensor("self");
  return leaky(x, x, op.tensor("weight"));
}

// Autograd sums the second result to the weight's shape.
WHOLEOP_COMPOSITE(prelu_backward, 1, .aten = {"_prelu_kernel_backward"}, .keeps_sizes = true) {
  const Value grad = op.tensor("grad_output");
  const Value x = op.tensor("self");
  return {leaky(x, grad, op.tensor("weight")), select(x > 0, 0, x * grad)};
}

WHOLEOP_COMPOSITE(softplus, 1) {
  const Value x = op.tensor("self");
  const double beta = op.number("beta");
  return select(x * beta > op.number("threshold"), x, log1p(exp(x * beta)) / beta);
}

WHOLEOP_COMPOSITE(softplus_backward, 1, .keeps_sizes = true) {
  const Value grad = op.tensor("grad_output");
  const Value scaled = op.tensor("self") * op.number("beta");
  const Value e = exp(scaled);
  return select(scaled > op.number("threshold"), grad, grad * e / (e + 1));
}

WHOLEOP_COMPOSITE(hardsigmoid, 1) { return relu6_of_shifted(op.tensor("self")) / 6; }

WHOLEOP_COMPOSITE(hardsigmoid_backward, 1, .keeps_sizes = true) {
  constexpr double kSixth = 1.0F / 6;  // Eager rounds it to float32 for every dtype.
  return select(abs(op.tensor("self")) < 3, op.tensor("grad_output") * kSixth, 0);
}

WHOLEOP_COMPOSITE(hardswish, 1, .keeps_sizes = true) {
  const Value x = op.tensor("self");
  return x * relu6_of_shifted(x) / 6;
}

WHOLEOP_COMPOSITE(hardswish_backward, 1, .keeps_sizes = true) {
  const Value grad = op.tensor("grad_output");
  const Value x = op.tensor("self");
  return select(x <= -3, 0, select(x >= 3, grad, grad * (x / 3 + 0.5)));
}

WHOLEOP_COMPOSITE(mish, 1) {
  const Value x = op.tensor("self");
  return x * tanh(log1p(exp(x)));
}

WHOLEOP_COMPOSITE(mish_backward, 1, .keeps_sizes = true) {
  const Value x = op.tensor("self");
  const Value t = tanh(log1p(exp(x)));
  return op.tensor("grad_output") * (t + x * logistic(x) * (1 - t * t));
}

WHOLEOP_COMPOSITE(glu, 1, .miniature = with_two_halves) {
  const auto [x, gate] = halves(op);
  return x * logistic(gate);
}

WHOLEOP_COMPOSITE(glu_backward, 1, .miniature = with_two_halves) {
  const auto [x, gate] = halves(op);
  const Value s = logistic(gate);
  const Value grad = op.tensor("grad_output") * s;
  return ir::concatenate({grad, grad * (1 - s) * x}, op.dims("dim", x).at(0));
}

WHOLEOP_COMPOSITE(log_sigmoid, 1, .aten = {"log_sigmoid_forward"}, .keeps_sizes = true) {
  const Value x = op.tensor("self");
  const Value buffer = exp(-abs(x));
  return {minimum(x, 0) - log1p(buffer), buffer};
}

WHOLEOP_COMPOSITE(log_sigmoid_backward, 1, .keeps_sizes = true) {
  op.ignore({"buffer"});  // Computing it again is cheaper than keeping it.
  return op.tensor("grad_output") * logistic(-op.tensor("self"));
}

}  // namespace wholeop::ops

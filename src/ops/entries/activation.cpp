// Activation functions and their gradients.
#include <utility>

#include "ops/catalogue.h"
#include "ops/formulas/activations.h"
#include "ops/formulas/common.h"
#include "ops/specification.h"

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

WHOLEOP_SPECIFY(gelu, R"(
The Gaussian error linear unit, exact or approximated.

if approximate == "tanh":
    output = self / 2 * (1 + tanh(sqrt(2 / pi) * (self + 0.044715 * self**3)))
else:
    output = self / 2 * (1 + erf(self / sqrt(2)))

self: Floats.
approximate: Which formula to use.
-> output: The activation.

approximate in ("none", "tanh")
shape(output) == shape(self)
)");
WHOLEOP_COMPOSITE(gelu, 1, .splits = split_anywhere) {
  return gelu(op.tensor("self"), uses_tanh(op));
}

WHOLEOP_SPECIFY(gelu_backward, R"(
grad_input = gradients("self")
)");
WHOLEOP_COMPOSITE(gelu_backward, 1, .splits = split_anywhere) {
  const Value grad = op.tensor("grad_output");
  return grad * gelu_slope(op.tensor("self"), uses_tanh(op));
}

WHOLEOP_SPECIFY(silu, R"(
The sigmoid linear unit, also called swish.

output = self * sigmoid(self)

self: Floats.
-> output: The activation.

shape(output) == shape(self)
)");
WHOLEOP_COMPOSITE(silu, 1, .splits = split_anywhere) {
  const Value x = op.tensor("self");
  return x * logistic(x);
}

WHOLEOP_SPECIFY(silu_backward, R"(
grad_input = grad_output * sigmoid(self) * (1 + self * (1 - sigmoid(self)))
)");
WHOLEOP_COMPOSITE(silu_backward, 1, .splits = split_anywhere) {
  const Value x = op.tensor("self");
  const Value s = logistic(x);
  return op.tensor("grad_output") * s * (1 + x * (1 - s));
}

WHOLEOP_SPECIFY(swiglu, R"(
The gate of a gated feed-forward layer.

output = gate * sigmoid(gate) * up

gate, up: The results of the layer's two projections.
-> output: The gated values.

shape(output) == shape(gate) == shape(up)
)");
WHOLEOP_COMPOSITE(swiglu, 1, .signature = "(gate, up){} -> 1", .splits = split_anywhere) {
  const Value gate = op.tensor("gate");
  return gate * logistic(gate) * op.tensor("up");
}

WHOLEOP_SPECIFY(swiglu_backward, R"(
grad_gate = grad_output * up * sigmoid(gate) * (1 + gate * (1 - sigmoid(gate)))
grad_up = grad_output * gate * sigmoid(gate)
)");
WHOLEOP_COMPOSITE(swiglu_backward, 1,
                  .signature = "(grad_output, gate, up){} -> (grad_gate, grad_up)",
                  .splits = split_anywhere) {
  const Value grad = op.tensor("grad_output");
  const Value gate = op.tensor("gate");
  const Value s = logistic(gate);
  return {grad * op.tensor("up") * s * (1 + gate * (1 - s)), grad * (gate * s)};
}

WHOLEOP_SPECIFY(relu, R"(
The rectified linear unit. NaN stays NaN. Its gradient is `threshold_backward`.

output = maximum(self, 0)

self: Floats or integers.
-> output: The activation.

shape(output) == shape(self)
)");
WHOLEOP_COMPOSITE(relu, 1) { return maximum(op.tensor("self"), 0); }

WHOLEOP_COMPOSITE(threshold, 1) {
  const Value x = op.tensor("self");
  return select(x <= op.tensor("threshold"), op.tensor("value"), x);
}

WHOLEOP_SPECIFY(threshold_backward, R"(
The gradient of `relu` and of `threshold`.

grad_input = where(self <= threshold, 0, grad_output)

self: The forward op's operand, or for `relu` its result.
threshold: For `relu`, 0.

shape(grad_input) == broadcast_shapes(grad_output, self)
)");
// Autograd gives this for relu too.
WHOLEOP_COMPOSITE(threshold_backward, 1) {
  return select(op.tensor("self") <= op.tensor("threshold"), 0, op.tensor("grad_output"));
}

WHOLEOP_SPECIFY(tanh_backward, R"(
The gradient of `stablehlo.tanh`.

grad_input = grad_output * (1 - output**2)

output: The result of `tanh`.

shape(grad_input) == broadcast_shapes(grad_output, output)
)");
WHOLEOP_COMPOSITE(tanh_backward, 1, .complex = true) {
  const Value y = op.tensor("output");
  return op.tensor("grad_output") * conj(1 - y * y);
}

WHOLEOP_SPECIFY(sigmoid_backward, R"(
The gradient of `stablehlo.logistic`.

grad_input = grad_output * output * (1 - output)

output: The result of `logistic`.

shape(grad_input) == broadcast_shapes(grad_output, output)
)");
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

WHOLEOP_SPECIFY(softplus, R"(
A smooth `relu`.

output = where(self * beta > threshold, self, log(1 + exp(self * beta)) / beta)

self: Floats.
beta: The sharpness.
threshold: Where it becomes the identity.
-> output: The activation.

shape(output) == shape(self)
)");
WHOLEOP_COMPOSITE(softplus, 1) {
  const Value x = op.tensor("self");
  const double beta = op.number("beta");
  return select(x * beta > op.number("threshold"), x, log1p(exp(x * beta)) / beta);
}

WHOLEOP_SPECIFY(softplus_backward, R"(
grad_input = grad_output * where(self * beta > threshold, 1, sigmoid(self * beta))
)");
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

// The experts of a mixture, and their gradients.
#include "ops/formulas/experts.h"

#include "ops/catalogue.h"
#include "ops/specification.h"

namespace wholeop::ops {
namespace {

Splits by_token(const Call& call) {
  return split_by_letters(call,
                          {{"input", "t"},
                           {"indices", "t"},
                           {"weights", "t"},
                           {"workspace", "t"},
                           {"grad_output", "t"}},
                          {"t", "t"});
}

}  // namespace

WHOLEOP_SPECIFY(experts, R"(
The experts of a mixture. Each token goes through its chosen experts, and their results are added.

is_routed = ((0 <= indices) & (indices < len(up_weight)))[..., None]
chosen = where(is_routed[..., 0], indices, 0)
def layer(x, weight, bias):
    return einsum("tci,tcoi->tco", x, weight[chosen]) + (0 if bias is None else bias[chosen])
workspace = where(is_routed, round_like(layer(input[:, None], up_weight, up_bias), input), 0)
x, up, s = workspace, 1, default(sharpness, 1)
if gated:
    x, up = (x[..., 0::2], x[..., 1::2]) if interleaved else split(x, -1)
    up = minimum(maximum(up, -default(up_limit, inf)), default(up_limit, inf))
    up = up + default(up_offset, 0)
x = activate(activation, s * minimum(x, default(gate_limit, inf))) / s
x = minimum(x, default(activation_limit, inf)) * up
output = sum(where(is_routed, weights[..., None] * layer(x, down_weight, down_bias), 0), 1)

input: [tokens, width].
indices, weights: [tokens, choices]. An index that names no expert adds nothing.
up_weight, up_bias, down_weight, down_bias: The two layers. Weights are [experts, outputs, inputs].
activation: Its name.
gated, interleaved: Whether the first layer gives a gate and its values, and whether in pairs.
sharpness, gate_limit, activation_limit, up_limit, up_offset: As GPT-OSS and its kin have them.
-> output: [tokens, width].
-> workspace: The first layer's results, as [tokens, choices, outputs].

shape(indices) == shape(weights) and len(indices) == len(input)
shape(output) == shape(input)
)");
WHOLEOP_COMPOSITE(
    experts, 1,
    .signature =
        "(input, indices, weights, up_weight, up_bias?, down_weight, down_bias?)"
        "{activation: string, gated: bool, interleaved: bool?, sharpness: f64?, gate_limit: f64?, "
        "activation_limit: f64?, up_limit: f64?, up_offset: f64?} -> (output, workspace)",
    .result_names = {"output", "workspace"}, .multiplies = true, .splits = by_token) {
  return experts(op, kTiledProducts);
}

WHOLEOP_SPECIFY(experts_backward, R"(
The gradients of `experts`. `workspace` is the forward op's, and only saves work.

grad_input, grad_weights = gradients("input", "weights")
grad_up_weight, grad_down_weight = gradients("up_weight", "down_weight")
grad_up_bias, grad_down_bias = gradients("up_bias", "down_bias")
)");
WHOLEOP_COMPOSITE(experts_backward, 1,
                  .signature =
                      "(grad_output, input, indices, weights, up_weight, up_bias?, down_weight, "
                      "down_bias?, workspace){activation: string, gated: bool, interleaved: bool?, "
                      "sharpness: f64?, gate_limit: f64?, activation_limit: f64?, up_limit: f64?, "
                      "up_offset: f64?} -> (grad_input, "
                      "grad_weights, grad_up_weight, grad_up_bias, grad_down_weight, "
                      "grad_down_bias)",
                  .result_names = {"grad_input", "grad_weights", "grad_up_weight", "grad_up_bias",
                                   "grad_down_weight", "grad_down_bias"},
                  .multiplies = true, .splits = by_token) {
  return experts_backward(op, kTiledProducts);
}

}  // namespace wholeop::ops

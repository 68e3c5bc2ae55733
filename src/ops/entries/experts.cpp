// The experts of a mixture: each token's output is the sum, over its choices, of a weight times
// what the chosen expert makes of the token.
//
// `input` is [tokens, width], and `indices` and `weights` are [tokens, choices]. An index that
// names no expert adds nothing. An expert is a linear layer, an activation and another linear
// layer, whose weights are [experts, outputs, inputs]. The workspace has the first layer's outputs,
// as [tokens, choices, outputs].
//
// If an expert is `gated`, those outputs are `gate` and `up`, as two halves or `interleaved`. With
// s for `sharpness`, the second layer gets this, where an absent attribute changes nothing:
//
//   min(activation(s * min(gate, gate_limit)) / s, activation_limit) *
//       (clamp(up, -up_limit, up_limit) + up_offset)
#include "ops/formulas/experts.h"

#include "ops/catalogue.h"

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

WHOLEOP_COMPOSITE(
    experts, 1,
    .signature =
        "(input, indices, weights, up_weight, up_bias?, down_weight, down_bias?)"
        "{activation: string, gated: bool, interleaved: bool?, sharpness: f64?, gate_limit: f64?, "
        "activation_limit: f64?, up_limit: f64?, up_offset: f64?} -> (output, workspace)",
    .result_names = {"output", "workspace"}, .multiplies = true, .splits = by_token) {
  return experts(op, kTiledProducts);
}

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

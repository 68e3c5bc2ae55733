// The experts of a mixture: each token's output is the sum, over its choices, of a weight times
// what the chosen expert makes of the token.
//
// `input` is [tokens, width], and `indices` and `weights` are [tokens, choices]. An index that
// names no expert adds nothing. An expert is a linear layer, an activation and another linear
// layer, whose weights are [experts, outputs, inputs]. If it is `gated`, the first layer's outputs
// are two halves, and the second multiplies the activation of the first. The workspace has those
// outputs, as [tokens, choices, outputs].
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

WHOLEOP_COMPOSITE(experts, 1,
                  .signature =
                      "(input, indices, weights, up_weight, up_bias?, down_weight, down_bias?)"
                      "{activation: string, gated: bool} -> (output, workspace)",
                  .result_names = {"output", "workspace"}, .multiplies = true, .splits = by_token) {
  return experts(op, kTiledProducts);
}

WHOLEOP_COMPOSITE(experts_backward, 1,
                  .signature =
                      "(grad_output, input, indices, weights, up_weight, up_bias?, down_weight, "
                      "down_bias?, workspace){activation: string, gated: bool} -> (grad_input, "
                      "grad_weights, grad_up_weight, grad_up_bias, grad_down_weight, "
                      "grad_down_bias)",
                  .result_names = {"grad_input", "grad_weights", "grad_up_weight", "grad_up_bias",
                                   "grad_down_weight", "grad_down_bias"},
                  .multiplies = true, .splits = by_token) {
  return experts_backward(op, kTiledProducts);
}

}  // namespace wholeop::ops

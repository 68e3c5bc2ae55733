// A depthwise convolution over the tokens up to each one, and its activation.
#include "ops/catalogue.h"
#include "ops/formulas/activations.h"
#include "ops/specification.h"

namespace wholeop::ops {
namespace {

/// `x` as one tap sees it. With a `direction` of -1, as its gradient does.
Value shifted(Context& op, Value x, std::int64_t tap, std::int64_t direction) {
  const std::int64_t distance = (op.raw("weight").size(1) - 1 - tap) * op.integer("dilation");
  const std::int64_t steps = direction * std::min(distance, x.size(1));
  return pad(x, 0, {0, steps, 0}, {0, -steps, 0}, {0, 0, 0});
}

Value convolved(Context& op, Value x, std::int64_t direction) {
  const Value weight = op.tensor("weight");
  Value total;
  for (std::int64_t tap = 0; tap < weight.size(1); ++tap) {
    const Value term =
        shifted(op, x, tap, direction) * reshape(narrow(weight, 1, tap, 1), {weight.size(0)});
    total = tap == 0 ? term : total + term;
  }
  return total;
}

Activated activated(Context& op) {
  const Value sums = convolved(op, op.tensor("input"), 1);
  return activate(op.text("activation"), op.has("bias") ? sums + op.tensor("bias") : sums);
}

Splits by_sample_and_channel(const Call& call) {
  return split_by_letters(
      call, {{"input", "b.c"}, {"grad_output", "b.c"}, {"weight", "c"}, {"bias", "c"}},
      {"b.c", "c", "c"});
}

}  // namespace

WHOLEOP_SPECIFY(causal_conv1d, R"(
A depthwise convolution over the tokens up to each one, and its activation.

length, taps = shape(input)[1], shape(weight)[1]
x = concatenate([zeros([len(input), (taps - 1) * dilation, len(weight)]), input], 1)
y = default(bias, 0)
for tap in range(taps):
    y = y + x[:, tap * dilation : tap * dilation + length] * weight[:, tap]
output = activate(activation, y)

input: [batch, length, channels].
weight, bias: [channels, taps] and [channels]. The last tap is the token's own.
activation: Its name.
dilation: The distance between taps.
-> output: The activations.

shape(output) == shape(input) and shape(input)[2] == len(weight)
)");
WHOLEOP_COMPOSITE(causal_conv1d, 1,
                  .signature = "(input, weight, bias?){activation: string, dilation: i64} -> 1",
                  .splits = by_sample_and_channel) {
  return activated(op).value;
}

WHOLEOP_SPECIFY(causal_conv1d_backward, R"(
grad_input, grad_weight, grad_bias = gradients("input", "weight", "bias")
)");
WHOLEOP_COMPOSITE(causal_conv1d_backward, 1,
                  .signature =
                      "(grad_output, input, weight, bias?){activation: string, dilation: i64} -> "
                      "(grad_input, grad_weight, grad_bias)",
                  .result_names = {"grad_input", "grad_weight", "grad_bias"},
                  .splits = by_sample_and_channel) {
  const Value grad = op.tensor("grad_output") * activated(op).slope;
  Values taps;
  for (std::int64_t tap = 0; tap < op.raw("weight").size(1); ++tap) {
    const Value total = sum(grad * shifted(op, op.tensor("input"), tap, 1), {0, 1});
    taps.push_back(reshape(total, {total.size(0), 1}));
  }
  return {convolved(op, grad, -1), concatenate(taps, 1), sum(grad, {0, 1})};
}

}  // namespace wholeop::ops

// Rotary position embedding.
#include "ops/catalogue.h"
#include "ops/specification.h"

namespace wholeop::ops {
namespace {

/// Turns each pair (a, b) into (-b, a).
Value quarter_turn(Context& op, Value x) {
  Shape pairs = x.shape();
  if (op.flag("interleaved")) {
    pairs.back() /= 2;
    pairs.push_back(2);
  }
  const Value paired = reshape(x, pairs);
  const std::int64_t last = paired.rank() - 1;
  const std::int64_t half = pairs.back() / 2;
  return reshape(
      ir::concatenate({-narrow(paired, last, half, half), narrow(paired, last, 0, half)}, last),
      x.shape());
}

Splits keeps_pairs(const Call& call) { return split_rows(call, 1); }

}  // namespace

WHOLEOP_SPECIFY(rope, R"(
Rotary position embedding. The last dimension holds pairs, which are rotated.

pairs = [*shape(self)[:-1], -1, 2] if interleaved else [*shape(self)[:-1], 2, -1]
first, second = split(reshape(self, pairs), -1 if interleaved else -2)
turned = concatenate([-second, first], -1 if interleaved else -2)
output = self * cos + reshape(turned, shape(self)) * sin

self: Queries or keys.
cos, sin: The angles' cosines and sines. They are as wide as `self`, and broadcast to it.
interleaved: Whether a pair is two neighbours, or else an element of each half.
-> output: The rotated values.

shape(self)[-1] % 2 == 0
shape(output) == shape(self) == broadcast_shapes(self, cos, sin)
)");
WHOLEOP_COMPOSITE(rope, 1, .signature = "(self, cos, sin){interleaved: bool} -> 1",
                  .splits = keeps_pairs) {
  const Value x = op.tensor("self");
  return x * op.tensor("cos") + quarter_turn(op, x) * op.tensor("sin");
}

WHOLEOP_SPECIFY(rope_backward, R"(
The gradient of `rope`.

pairs = [*shape(grad_output)[:-1], -1, 2] if interleaved else [*shape(grad_output)[:-1], 2, -1]
first, second = split(reshape(grad_output * sin, pairs), -1 if interleaved else -2)
turned = concatenate([second, -first], -1 if interleaved else -2)
grad_input = grad_output * cos + reshape(turned, shape(grad_output))
)");
WHOLEOP_COMPOSITE(rope_backward, 1, .signature = "(grad_output, cos, sin){interleaved: bool} -> 1",
                  .splits = keeps_pairs) {
  const Value grad = op.tensor("grad_output");
  return grad * op.tensor("cos") - quarter_turn(op, grad * op.tensor("sin"));
}

}  // namespace wholeop::ops

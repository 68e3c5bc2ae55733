// Rotary position embedding. The last dimension holds pairs: an element of each half, or with
// `interleaved` two neighbours. `cos` and `sin` are as wide as the input, and broadcast to it.
#include "ops/catalogue.h"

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

WHOLEOP_COMPOSITE(rope, 1, .signature = "(self, cos, sin){interleaved: bool} -> 1",
                  .splits = keeps_pairs) {
  const Value x = op.tensor("self");
  return x * op.tensor("cos") + quarter_turn(op, x) * op.tensor("sin");
}

WHOLEOP_COMPOSITE(rope_backward, 1, .signature = "(grad_output, cos, sin){interleaved: bool} -> 1",
                  .splits = keeps_pairs) {
  const Value grad = op.tensor("grad_output");
  return grad * op.tensor("cos") - quarter_turn(op, grad * op.tensor("sin"));
}

}  // namespace wholeop::ops

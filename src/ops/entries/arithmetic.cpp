// Elementwise arithmetic on several tensors.
#include "ops/catalogue.h"
#include "ops/formulas.h"

namespace wholeop::ops {
namespace {

Value scaled_other(Context& op) {
  const Value other = op.tensor("other");
  return op.fixed("alpha") == 1.0 ? other : op.tensor("alpha") * other;
}

}  // namespace

WHOLEOP_PRIMITIVE(add, .aten = {"add.Tensor"}, .range = added_range) {
  const Value x = op.tensor("self");
  return x + scaled_other(op);
}

WHOLEOP_PRIMITIVE(sub, .aten = {"sub.Tensor"}) {
  const Value x = op.tensor("self");
  return x - scaled_other(op);
}

WHOLEOP_PRIMITIVE(mul, .aten = {"mul.Tensor"}) { return op.tensor("self") * op.tensor("other"); }
WHOLEOP_PRIMITIVE(div, .aten = {"div.Tensor"}) { return op.tensor("self") / op.tensor("other"); }
WHOLEOP_PRIMITIVE(maximum) { return maximum(op.tensor("self"), op.tensor("other")); }
WHOLEOP_PRIMITIVE(minimum) { return minimum(op.tensor("self"), op.tensor("other")); }

WHOLEOP_PRIMITIVE(pow, .aten = {"pow.Tensor_Tensor", "pow.Tensor_Scalar", "pow.Scalar"},
                  .accepts = gives_floats) {
  const Value x = op.tensor("self");
  const Value exponent = op.tensor("exponent");
  // Eager multiplies for a cube, which is far cheaper than a power. It takes roots for the other
  // two, which differ from powers at -inf and -0.
  if (const auto fixed = op.fixed("exponent")) {
    if (*fixed == 3) return x * x * x;
    if (*fixed == 0.5) return sqrt(x);
    if (*fixed == -0.5) return rsqrt(x);
  } else if (op.is_scalar("exponent")) {
    return select(equal(exponent, 0.5), sqrt(x),
                  select(equal(exponent, -0.5), rsqrt(x), power(x, exponent)));
  }
  return power(x, exponent);
}

WHOLEOP_PRIMITIVE(clamp, .aten = {"clamp", "clamp_min", "clamp_max", "clamp.Tensor",
                                  "clamp_min.Tensor", "clamp_max.Tensor"}) {
  Value x = op.tensor("self");
  if (op.has("min")) x = maximum(x, op.tensor("min"));
  if (op.has("max")) x = minimum(x, op.tensor("max"));
  return x;
}

WHOLEOP_COMPOSITE(lerp, 1, .aten = {"lerp.Scalar", "lerp.Tensor"}, .scalar_operands = {"weight"}) {
  return lerp(op.tensor("self"), op.tensor("end"), op.tensor("weight"));
}

WHOLEOP_COMPOSITE(addcmul, 1, .scalar_operands = {"value"}) {
  return op.tensor("self") + op.tensor("value") * op.tensor("tensor1") * op.tensor("tensor2");
}

WHOLEOP_COMPOSITE(addcdiv, 1, .scalar_operands = {"value"}) {
  return op.tensor("self") + op.tensor("value") * op.tensor("tensor1") / op.tensor("tensor2");
}

}  // namespace wholeop::ops

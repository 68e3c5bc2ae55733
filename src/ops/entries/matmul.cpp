// Matrix products.
#include "ops/catalogue.h"

namespace wholeop::ops {
namespace {

Value product(Value a, Value b) { return dot(a, a.rank() - 1, b, b.rank() - 2); }

/// `beta * self + alpha * products`. A beta of 0 ignores `self`, even where it is NaN.
Value accumulated(Context& op, Value products) {
  const Value bias = broadcast_to(op.tensor("self"), products.shape());
  if (op.number("alpha") != 1) products = op.tensor("alpha") * products;
  if (op.number("beta") == 0) return products;
  return products + (op.number("beta") == 1 ? bias : op.tensor("beta") * bias);
}

}  // namespace

WHOLEOP_PRIMITIVE(mm, .aten = {"mm", "bmm"}) { return product(op.raw("self"), op.raw("mat2")); }

WHOLEOP_COMPOSITE(addmm, 1) { return accumulated(op, product(op.raw("mat1"), op.raw("mat2"))); }

WHOLEOP_COMPOSITE(baddbmm, 1) {
  return accumulated(op, product(op.raw("batch1"), op.raw("batch2")));
}

}  // namespace wholeop::ops

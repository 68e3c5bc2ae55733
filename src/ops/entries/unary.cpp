// Elementwise functions of one tensor.

#include "ops/catalogue.h"
#include "ops/formulas.h"

namespace wholeop::ops {
namespace {

/// Rounding leaves integers as they are.
Value rounded(const std::string& name, Value x) { return is_float(x.dtype()) ? unary(name, x) : x; }

}  // namespace

WHOLEOP_PRIMITIVE(neg) { return -op.tensor("self"); }
WHOLEOP_PRIMITIVE(reciprocal) { return 1 / op.tensor("self"); }
WHOLEOP_PRIMITIVE(exp) { return exp(op.tensor("self")); }
WHOLEOP_PRIMITIVE(expm1) { return unary("exponential_minus_one", op.tensor("self")); }
WHOLEOP_PRIMITIVE(log) { return log(op.tensor("self")); }
WHOLEOP_PRIMITIVE(log1p) { return unary("log_plus_one", op.tensor("self")); }
WHOLEOP_PRIMITIVE(sqrt) { return sqrt(op.tensor("self")); }
WHOLEOP_PRIMITIVE(rsqrt) { return rsqrt(op.tensor("self")); }
WHOLEOP_PRIMITIVE(sin) { return unary("sine", op.tensor("self")); }
WHOLEOP_PRIMITIVE(cos) { return unary("cosine", op.tensor("self")); }
WHOLEOP_PRIMITIVE(tanh) { return tanh(op.tensor("self")); }
WHOLEOP_PRIMITIVE(sigmoid) { return logistic(op.tensor("self")); }
WHOLEOP_PRIMITIVE(floor) { return rounded("floor", op.tensor("self")); }
WHOLEOP_PRIMITIVE(ceil) { return rounded("ceil", op.tensor("self")); }
WHOLEOP_PRIMITIVE(round) { return rounded("round_nearest_even", op.tensor("self")); }
WHOLEOP_PRIMITIVE(bitwise_not) { return ~op.tensor("self"); }
WHOLEOP_PRIMITIVE(logical_not) { return ~op.tensor("self"); }

WHOLEOP_PRIMITIVE(abs) { return abs(op.raw("self")); }

WHOLEOP_PRIMITIVE(isnan) {
  const Value x = op.raw("self");
  return not_equal(x, x);
}

WHOLEOP_COMPOSITE(erf, 1) { return erf(op.tensor("self")); }

// stablehlo.sign keeps NaN and -0, where PyTorch gives 0.
WHOLEOP_COMPOSITE(sign, 1, .aten = {"sign", "sgn"}) {
  const Value x = op.tensor("self");
  return select(x > 0, 1, select(x < 0, op.constant(-1.0), 0));
}

}  // namespace wholeop::ops

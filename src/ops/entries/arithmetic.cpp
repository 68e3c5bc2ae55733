// Elementwise arithmetic on several tensors.
#include "ir/control.h"
#include "ops/catalogue.h"
#include "ops/formulas/common.h"
#include "ops/formulas/elementary.h"
#include "ops/formulas/floats.h"

namespace wholeop::ops {
namespace {

Value times_alpha(Context& op, std::string_view name) {
  const Value x = op.tensor(name);
  return op.fixed("alpha") == 1.0 ? x : op.tensor("alpha") * x;
}

/// By repeated squaring, wrapping as eager does. XLA's own power reads only an exponent's low bits.
Value integer_power(Value base, Value exponent) {
  const Shape shape = ir::broadcast_shapes(base.shape(), exponent.shape());
  // Of a negative exponent only the parity matters, since all bases but 1 and -1 give 0.
  const Values start{constant(*base.builder, {base.dtype(), shape}, true), base,
                     select(exponent < 0, exponent & 1, exponent)};
  const Values end = ir::loop(
      start, [](const Values& now) { return floats::any(not_equal(now[2], 0)); },
      [](const Values& now) -> Values {
        return {select(equal(now[2] & 1, 0), now[0], now[0] * now[1]), now[1] * now[1],
                now[2] >> 1};
      });
  return select((exponent < 0) & not_equal(abs(base), 1), 0, end[0]);
}

/// Eager multiplies or takes roots for some exponents that are plain numbers. The results differ
/// from powers at infinities and zeros.
Value complex_power(Value z, Value exponent, bool is_number) {
  Value result = select(equal(z, 0) & (real(exponent) > 0), 0, power(z, exponent));
  if (!is_number) return result;
  const Value root = elementary::square_root(z);
  const std::vector<std::pair<double, Value>> shortcuts{
      {1, z},      {2, z * z},      {3, z * z * z}, {-1, 1 / z}, {-2, 1 / (z * z)},
      {0.5, root}, {-0.5, 1 / root}};
  for (const auto& [number, value] : shortcuts) {
    result = select(equal(exponent, number), value, result);
  }
  return result;
}

/// The `choice` of two operands, or the other one where one is NaN.
Value ignoring_nan(Context& op, const std::string& choice) {
  const Value a = op.tensor("self");
  const Value b = op.tensor("other");
  return select(is_nan(a), b, select(is_nan(b), a, binary(choice, a, b)));
}

}  // namespace

WHOLEOP_PRIMITIVE(add, .aten = {"add.Tensor"}, .complex = true, .range = added_range) {
  const Value x = op.tensor("self");
  return x + times_alpha(op, "other");
}

WHOLEOP_PRIMITIVE(sub, .aten = {"sub.Tensor"}, .complex = true, .range = subtracted_range) {
  const Value x = op.tensor("self");
  return x - times_alpha(op, "other");
}

WHOLEOP_PRIMITIVE(rsub, .aten = {"rsub.Tensor"}, .complex = true) {
  const Value x = op.tensor("other");
  return x - times_alpha(op, "self");
}

WHOLEOP_PRIMITIVE(mul, .aten = {"mul.Tensor"}, .complex = true, .range = multiplied_range) {
  return op.tensor("self") * op.tensor("other");
}

WHOLEOP_PRIMITIVE(maximum) { return maximum(op.tensor("self"), op.tensor("other")); }
WHOLEOP_PRIMITIVE(minimum) { return minimum(op.tensor("self"), op.tensor("other")); }
WHOLEOP_COMPOSITE(fmax, 1) { return ignoring_nan(op, "maximum"); }
WHOLEOP_COMPOSITE(fmin, 1) { return ignoring_nan(op, "minimum"); }

WHOLEOP_PRIMITIVE(pow, .aten = {"pow.Tensor_Tensor", "pow.Tensor_Scalar", "pow.Scalar"},
                  .complex = true) {
  const Value x = op.tensor("self");
  const Value exponent = op.tensor("exponent");
  if (x.dtype() == DType::Bool) return x | ~exponent;
  if (is_complex(x.dtype())) return complex_power(x, exponent, op.is_scalar("exponent"));
  if (is_integer(x.dtype()))
    return op.fixed("exponent") == 2.0 ? x * x : integer_power(x, exponent);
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

WHOLEOP_COMPOSITE(lerp, 1, .aten = {"lerp.Scalar", "lerp.Tensor"}, .scalar_operands = {"weight"},
                  .complex = true) {
  return lerp(op.tensor("self"), op.tensor("end"), op.tensor("weight"));
}

WHOLEOP_COMPOSITE(addcmul, 1, .scalar_operands = {"value"}, .complex = true) {
  return op.tensor("self") + op.tensor("value") * op.tensor("tensor1") * op.tensor("tensor2");
}

WHOLEOP_COMPOSITE(addcdiv, 1, .scalar_operands = {"value"}, .complex = true) {
  return op.tensor("self") + op.tensor("value") * op.tensor("tensor1") / op.tensor("tensor2");
}

WHOLEOP_COMPOSITE(copysign, 1, .aten = {"copysign.Tensor"}) {
  return floats::copysign(op.tensor("self"), op.tensor("other"));
}

WHOLEOP_COMPOSITE(nextafter, 1) {
  return floats::nextafter(op.promoted("self"), op.promoted("other"));
}

WHOLEOP_COMPOSITE(ldexp, 1, .aten = {"ldexp.Tensor"}, .complex = true) {
  const Value x = op.tensor("self");
  const Value exponent = op.raw("other");
  if (is_float(op.raw("self").dtype()) && is_integer(exponent.dtype())) {
    return floats::ldexp(x, exponent);
  }
  if (is_complex(exponent.dtype())) return x * elementary::exp2(op.tensor("other"));
  return elementary::scaled(x, elementary::exp2(convert(exponent, real_type(x.dtype()))));
}

}  // namespace wholeop::ops

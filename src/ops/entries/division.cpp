// Division, remainders and common divisors.
#include <utility>

#include "ir/control.h"
#include "ops/catalogue.h"
#include "ops/formulas/floats.h"

namespace wholeop::ops {
namespace {

std::vector<Requirement> divisor_is_not_zero(Context& op) {
  if (!is_integer(op.result().dtype)) return {};
  return {{not_equal(op.tensor("other"), 0), "ZeroDivisionError"}};
}

// A last bit decides which way a quotient is rounded, so half types are rounded where eager rounds
// them: operands always, and each step of a quotient unless the divisor is a single number.
Value narrow_operand(Context& op, std::string_view name) {
  return convert(op.raw(name), op.result().dtype);
}

std::pair<Value, Value> quotient_operands(Context& op) {
  const Value dividend = narrow_operand(op, "self");
  if (op.raw("other").elements() != 1) return {dividend, narrow_operand(op, "other")};
  return {convert(dividend, widened(dividend.dtype())), op.tensor("other")};
}

/// Has the sign of `a`.
Value fmod(Value a, Value b) { return binary("remainder", a, b); }

/// Whether truncating the quotient rounded it up.
Value has_other_sign(Value rest, Value b) { return not_equal(rest, 0) & ((rest < 0) ^ (b < 0)); }

Value floored_quotient(Value a, Value b) {
  const Value rest = fmod(a, b);
  const Value truncated = is_float(a.dtype()) ? (a - rest) / b : a / b;
  const Value quotient = select(has_other_sign(rest, b), truncated - 1, truncated);
  if (!is_float(a.dtype())) return quotient;
  // The quotient is whole but for rounding.
  const Value below = floor(quotient);
  const Value whole = select(quotient - below > 0.5, below + 1, below);
  return select(equal(b, 0), a / b, select(equal(quotient, 0), floats::copysign(0, a / b), whole));
}

Value gcd(Value a, Value b) {
  const Shape shape = ir::broadcast_shapes(a.shape(), b.shape());
  const auto is_unfinished = [](const Values& pair) { return floats::any(not_equal(pair[0], 0)); };
  const auto step = [](const Values& pair) -> Values {
    const Value is_done = equal(pair[0], 0);
    return {select(is_done, 0, fmod(pair[1], pair[0])), select(is_done, pair[1], pair[0])};
  };
  return ir::loop({broadcast_to(abs(a), shape), broadcast_to(abs(b), shape)}, is_unfinished,
                  step)[1];
}

}  // namespace

WHOLEOP_PRIMITIVE(div, .aten = {"div.Tensor"}, .complex = true) {
  return op.tensor("self") / op.tensor("other");
}

WHOLEOP_COMPOSITE(divide, 1, .aten = {"div.Tensor_mode"}, .complex = true,
                  .requirements = divisor_is_not_zero, .range = quotient_range) {
  if (!op.has("rounding_mode")) return op.tensor("self") / op.tensor("other");
  const auto [a, b] = quotient_operands(op);
  if (op.text("rounding_mode") == "floor") return floored_quotient(a, b);
  return is_float(a.dtype()) ? floats::trunc(a / b) : a / b;
}

WHOLEOP_COMPOSITE(floor_divide, 1, .requirements = divisor_is_not_zero, .range = quotient_range) {
  const auto [a, b] = quotient_operands(op);
  return floored_quotient(a, b);
}

WHOLEOP_PRIMITIVE(fmod, .aten = {"fmod.Tensor"}, .requirements = divisor_is_not_zero) {
  return fmod(narrow_operand(op, "self"), narrow_operand(op, "other"));
}

WHOLEOP_COMPOSITE(remainder, 1, .aten = {"remainder.Tensor", "remainder.Scalar_Tensor"},
                  .scalar_operands = {"self"}, .requirements = divisor_is_not_zero,
                  .range = remainder_range) {
  const Value b = narrow_operand(op, "other");
  const Value rest = fmod(narrow_operand(op, "self"), b);
  return select(has_other_sign(rest, b), rest + b, rest);
}

WHOLEOP_COMPOSITE(gcd, 1) { return gcd(op.tensor("self"), op.tensor("other")); }

WHOLEOP_COMPOSITE(lcm, 1) {
  const Value a = op.tensor("self");
  const Value b = op.tensor("other");
  const Value divisor = gcd(a, b);
  const Value multiple = select(equal(divisor, 0), 0, a / divisor);
  // Eager takes the magnitude of a narrow product before it wraps.
  if (byte_width(a.dtype()) < 4) return abs(convert(multiple, DType::I32) * convert(b, DType::I32));
  return abs(multiple * b);
}

}  // namespace wholeop::ops

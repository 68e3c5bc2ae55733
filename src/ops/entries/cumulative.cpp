// Running sums, products and extremes along a dimension.
#include <bit>

#include "ir/control.h"
#include "ops/catalogue.h"
#include "ops/floats.h"
#include "ops/lookup.h"

namespace wholeop::ops {
namespace {

Value running(Context& op, const std::string& combiner, Value given) {
  op.ignore({"dtype"});
  const auto [x, dim] = lines_of(op, given);
  return cumulative(combiner, x, dim);
}

/// `self` with single precision doubled, as eager accumulates it. A partial product can overflow
/// float32 where no result does, and a logarithm's rounding grows with its size.
Value accumulated_self(Context& op) {
  const Value x = op.tensor("self");
  if (real_type(op.result().dtype) != DType::F32) return x;
  return convert(x, is_complex(x.dtype()) ? DType::C128 : DType::F64);
}

/// With the last place where the extreme was reached. NaN is more extreme than any number.
Results running_extreme(Context& op, const std::string& combiner) {
  const auto [x, dim] = lines_of(op, op.raw("self"));
  const Value reaches = equal(x, cumulative(combiner, x, dim)) | is_nan(x);
  const Value places = cumulative("maximum", select(reaches, places_along(x, dim), 0), dim);
  return {take_along(x, places, dim), places};
}

Value log_add_exp(Value a, Value b) {
  const Value is_ordered = real(a) >= real(b);
  const Value high = select(is_ordered, a, b);
  const Value low = select(is_ordered, b, a);
  // The difference of two equal infinities is NaN.
  const Value is_settled = equal(real(low), real(high)) & floats::is_infinite(real(high));
  return select(is_settled, high, high + log1p(exp(low - high)));
}

}  // namespace

WHOLEOP_COMPOSITE(cumsum, 1, .complex = true) { return running(op, "add", op.tensor("self")); }
WHOLEOP_COMPOSITE(cumprod, 1, .complex = true) {
  return running(op, "multiply", accumulated_self(op));
}
WHOLEOP_COMPOSITE(cummax, 1, .range = place_range) { return running_extreme(op, "maximum"); }
WHOLEOP_COMPOSITE(cummin, 1, .range = place_range) { return running_extreme(op, "minimum"); }

// Each step doubles the number of elements that every place has summed.
WHOLEOP_COMPOSITE(logcumsumexp, 1, .aten = {"logcumsumexp", "_logcumsumexp"}, .complex = true) {
  const Lines lines = lines_of(op, accumulated_self(op));
  const auto step = [&](Value i, const Values& now) -> Values {
    const Value earlier = places_along(now[0], lines.dim) - binary("shift_left", 1, i);
    return {
        select(earlier < 0, now[0], log_add_exp(take_along(now[0], earlier, lines.dim), now[0]))};
  };
  const auto steps = std::bit_width(static_cast<std::uint64_t>(lines.length() - 1));
  return ir::repeat(static_cast<std::int64_t>(steps), {lines.x}, step);
}

}  // namespace wholeop::ops

// Running sums, products and extremes along a dimension.
#include "ir/control.h"
#include "ops/catalogue.h"
#include "ops/formulas/floats.h"
#include "ops/formulas/lookup.h"
#include "ops/specification.h"
#include "ops/tidy.h"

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
  const Value x = wide(convert(op.raw("self"), op.result().dtype));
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

[[maybe_unused]] const bool kAreTidy = tidy_from(2, {"cumsum"});

}  // namespace

WHOLEOP_SPECIFY(cumsum, R"(
Running sums, of elements that are first converted to the result's type.

output = concatenate([sum(first(self, i + 1, dim), dim) for i in range(shape(self)[dim])], dim)

self: Numbers.
dim: The dimension that they run along.
-> output: For each element, the sum up to and including it.

0 <= dim < rank(self) or dim == rank(self) == 0
shape(output) == shape(self)
)");
WHOLEOP_COMPOSITE(cumsum, 2, .complex = true, .keeps_sizes = true) {
  return running(op, "add", wide(convert(op.raw("self"), op.result().dtype)));
}
WHOLEOP_COMPOSITE(cumprod, 1, .complex = true) {
  return running(op, "multiply", accumulated_self(op));
}
WHOLEOP_COMPOSITE(cummax, 1, .range = place_range) { return running_extreme(op, "maximum"); }
WHOLEOP_COMPOSITE(cummin, 1, .range = place_range) { return running_extreme(op, "minimum"); }

// One element at a time, since the branch of a complex logarithm depends on the order.
WHOLEOP_COMPOSITE(logcumsumexp, 1, .aten = {"logcumsumexp", "_logcumsumexp"}, .complex = true) {
  const Lines lines = lines_of(op, accumulated_self(op));
  const auto step = [&](Value i, const Values& now) -> Values {
    const Value total = log_add_exp(slice_at(now[2], lines.dim, i + 1), now[1]);
    return {with_slice_at(now[0], total, lines.dim, i + 1), total, now[2]};
  };
  const Value first = narrow(lines.x, lines.dim, 0, 1);
  return ir::repeat(lines.length() - 1, {lines.x, first, lines.x}, step)[0];
}

}  // namespace wholeop::ops

// Ops that find where values lie among others.
#include <string>

#include "ops/catalogue.h"
#include "ops/formulas/floats.h"
#include "ops/formulas/ordering.h"

namespace wholeop::ops {
namespace {

/// The comparisons are negated so that NaN goes last.
Value insertion_places(Value sorted, Value values, bool is_right) {
  return bisect(sorted, values, [&](Value element, Value value) {
    return is_right ? ~(element > value) : ~(element >= value);
  });
}

std::int64_t sequence_length(const Call& call) {
  return call.type(call.find("boundaries") ? "boundaries" : "sorted_sequence").shape.back();
}

std::vector<Bound> sorter_bounds(const Call& call) {
  if (!call.find("sorter")) return {};
  const std::int64_t length = sequence_length(call);
  return {{.operand = call.index_of("sorter"),
           .end = length,
           .extent = "a sequence of length " + std::to_string(length),
           .is_runtime_error = true}};
}

std::optional<IndexRange> insertion_range(const Call& call, const IndexRanges& /*operands*/) {
  return IndexRange{.lowest = 0, .highest = sequence_length(call)};
}

struct Span {
  Value low;
  Value high;
};

/// Equal limits stand for the extremes of the data.
Value counted(Context& op) {
  const Value x = as_vector(op.raw("self"));
  return is_integer(x.dtype()) ? convert(x, DType::I64) : x;
}

Span histogram_span(Context& op) {
  const Value x = counted(op);
  Span span{scalar_like(x, op.number("min")), scalar_like(x, op.number("max"))};
  if (op.number("min") != op.number("max")) return span;
  if (x.elements() > 0) span = {reduce("minimum", x, {0}), reduce("maximum", x, {0})};
  const Value is_point = equal(span.low, span.high);
  return {select(is_point, span.low - 1, span.low), select(is_point, span.high + 1, span.high)};
}

std::vector<Requirement> has_finite_span(Context& op) {
  if (op.number("min") != op.number("max")) return {};
  return {{abs(op.raw("self")) < floats::kInfinity, "the range of the input is not finite"}};
}

}  // namespace

WHOLEOP_COMPOSITE(searchsorted, 1, .aten = {"searchsorted.Tensor", "searchsorted.Scalar"},
                  .scalar_operands = {"self"}, .bounds = sorter_bounds, .range = insertion_range) {
  op.ignore({"out_int32"});
  Value sorted = op.promoted("sorted_sequence");
  if (op.has("sorter")) sorted = take_along(sorted, op.raw("sorter"), sorted.rank() - 1);
  const bool says_right = op.has("side") && op.text("side") == "right";
  return insertion_places(sorted, op.promoted("self"), op.flag("right") || says_right);
}

WHOLEOP_COMPOSITE(bucketize, 1, .aten = {"bucketize.Tensor", "bucketize.Scalar"},
                  .scalar_operands = {"self"}, .range = insertion_range) {
  op.ignore({"out_int32"});
  const Value boundaries = op.promoted("boundaries");
  return insertion_places(boundaries, op.promoted("self"), op.flag("right"));
}

WHOLEOP_COMPOSITE(isin, 1, .aten = {"isin.Tensor_Tensor"}, .keeps_sizes = true) {
  constexpr std::int64_t kFewCandidates = 16;
  op.ignore({"assume_unique"});
  const Value x = op.promoted("elements");
  const Value candidates = as_vector(op.promoted("test_elements"));
  Value found;
  if (candidates.elements() <= kFewCandidates) {
    found = reduce("or", equal(unsqueezed(x, x.rank()), candidates), {x.rank()});
  } else {
    const Value sorted = sorted_lines({candidates, 0}).values;
    const Value places = bisect(sorted, x, [](Value a, Value b) { return a < b; });
    found = equal(gather(sorted, {0}, {places}), x);
  }
  return op.flag("invert") ? ~found : found;
}

// Eager finds each bin in the input's own precision.
WHOLEOP_COMPOSITE(histc, 1, .requirements = has_finite_span) {
  const Value x = counted(op);
  const auto [low, high] = histogram_span(op);
  const std::int64_t bins = op.integer("bins");
  const Value place = convert((x - low) * scalar_like(x, bins) / (high - low), DType::I64);
  const Value bin =
      select((x >= low) & (x <= high), minimum(place, scalar_like(place, bins - 1)), -1);
  return scatter(op.constant(0.0, {bins}), {0}, {bin}, op.constant(1.0, x.shape()), "add");
}

WHOLEOP_COMPOSITE(nonzero_static, 1, .complex = true) {
  const Value x = op.raw("self");
  const Value fill = op.tensor("fill_value");
  const std::int64_t count = op.integer("size");
  if (x.elements() == 0) return fill;
  const Value ranks = ranks_among_true(as_vector(convert(x, DType::Bool)), -1);
  const Value none = op.constant(std::int64_t{-1}, {count});
  const Value places = unsqueezed(scatter(none, {0}, {ranks}, places_along(ranks, 0)), 1);
  Values columns(x.rank());
  Value rest = places;
  for (std::int64_t dim = x.rank() - 1; dim >= 0; --dim) {
    const Value size = scalar_like(rest, x.size(dim));
    columns[dim] = binary("remainder", rest, size);
    rest = rest / size;
  }
  return select(places < 0, fill, ir::concatenate(columns, 1));
}

}  // namespace wholeop::ops

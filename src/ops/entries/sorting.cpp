// Sorting, and the ops that pick elements by their rank. Ties go to the lowest index.
#include <algorithm>

#include "ops/catalogue.h"
#include "ops/formulas/common.h"
#include "ops/formulas/floats.h"
#include "ops/formulas/ordering.h"
#include "ops/specification.h"
#include "ops/tidy.h"

namespace wholeop::ops {
namespace {

Lines self_lines(Context& op) {
  op.ignore({"keepdim"});
  return lines_of(op, op.raw("self"));
}

Results with_values(const Lines& lines, Value places) {
  return {take_along(lines.x, places, lines.dim), places};
}

Results extreme(Context& op, const std::string& combiner) {
  const Lines lines = self_lines(op);
  return with_values(lines, place_of_extreme(lines, combiner));
}

/// The lower of two middle elements. Unless NaN is skipped, the first NaN of a line is its median.
Results median_of(Context& op, bool skips_nan) {
  const Lines lines = self_lines(op);
  const auto [x, dim] = lines;
  if (x.elements() == 0) return op.constant(floats::kNaN);
  const Value numbers = sum(convert(~is_nan(x), DType::I64), {dim}, true);
  const Value length = scalar_like(numbers, lines.length());
  const Value count = select(equal(numbers, 0), length, numbers);
  const Value middle = take_along(sorted_lines(lines).places, (count - 1) >> 1, dim);
  return with_values(
      lines, skips_nan ? middle : select(numbers < length, first_place(is_nan(x), dim), middle));
}

/// Eager's median of no integers is whatever its processor makes of NaN.
bool has_a_median(const Call& call) { return has_elements(call) || gives_floats(call); }

[[maybe_unused]] const bool kAreTidy = tidy_from(2, {"argmax", "topk"});

}  // namespace

WHOLEOP_SPECIFY(argmax, R"(
The place of each line's first largest element. NaN is the largest.

x = reshape(self, [-1]) if dim is None else self
output = first(stable_order(x, default(dim, 0), descending=True), 1, default(dim, 0))

self: Numbers.
dim: The dimension that the lines run along. Without it, all elements are one line.
keepdim: Whether it stays, with size 1.
-> output: The places, as i64.

0 <= dim < rank(self) or dim == rank(self) == 0
)");
WHOLEOP_COMPOSITE(argmax, 2, .keeps_sizes = true, .range = place_range) {
  return place_of_extreme(self_lines(op), "maximum");
}

WHOLEOP_COMPOSITE(argmin, 1, .keeps_sizes = true, .range = place_range) {
  return place_of_extreme(self_lines(op), "minimum");
}

WHOLEOP_COMPOSITE(max_dim, 1, .aten = {"max.dim"}, .keeps_sizes = true, .range = place_range) {
  return extreme(op, "maximum");
}

WHOLEOP_COMPOSITE(min_dim, 1, .aten = {"min.dim"}, .keeps_sizes = true, .range = place_range) {
  return extreme(op, "minimum");
}

WHOLEOP_COMPOSITE(sort, 1, .aten = {"sort.stable"}, .keeps_sizes = true, .range = place_range) {
  op.ignore({"stable"});
  const auto [values, places] = sorted_lines(self_lines(op), op.flag("descending"));
  return {values, places};
}

WHOLEOP_SPECIFY(topk, R"(
Each line's largest or smallest elements. NaN is the largest, and of equal ones the first wins.

indices = first(stable_order(self, dim, descending=largest), k, dim)
values = take_along(self, indices, dim)

self: Numbers.
k: How many to take.
dim: The dimension that the lines run along.
largest: Whether to take the largest.
sorted: If false, any order is right.
-> values: The elements.
-> indices: Their places in their lines, as i64.

0 <= dim < rank(self) or dim == rank(self) == 0
shape(values) == shape(indices)
)");
WHOLEOP_COMPOSITE(topk, 2, .keeps_sizes = true, .range = place_range) {
  op.ignore({"sorted"});
  const Lines lines = self_lines(op);
  // A tensor without dimensions gives its element even for a `k` of 0.
  const std::int64_t count =
      std::max<std::int64_t>(op.integer("k"), op.result().rank() == 0 ? 1 : 0);
  return with_values(lines, leading_places(lines, count, op.flag("largest")));
}

WHOLEOP_COMPOSITE(kthvalue, 1, .range = place_range) {
  const Lines lines = self_lines(op);
  const std::int64_t k = op.integer("k");
  return with_values(lines, narrow(leading_places(lines, k, false), lines.dim, k - 1, 1));
}

WHOLEOP_COMPOSITE(median, 1, .accepts = has_a_median) { return median_of(op, false); }
WHOLEOP_COMPOSITE(nanmedian, 1, .accepts = has_a_median) { return median_of(op, true); }

WHOLEOP_COMPOSITE(median_dim, 1, .aten = {"median.dim"}, .range = place_range) {
  return median_of(op, false);
}

WHOLEOP_COMPOSITE(nanmedian_dim, 1, .aten = {"nanmedian.dim"}, .range = place_range) {
  return median_of(op, true);
}

// The least of the most frequent values, at its last place.
WHOLEOP_COMPOSITE(mode, 1, .range = place_range) {
  const Lines lines = self_lines(op);
  const std::int64_t dim = lines.dim;
  const auto [values, places] = sorted_lines(lines);
  const Value rank = places_along(values, dim);
  const Value starts_run = not_equal(values, take_along(values, rank - 1, dim));
  const Value run = rank - cumulative("maximum", select(starts_run, rank, 0), dim);
  return with_values(lines, take_along(places, place_of_extreme({run, dim}, "maximum"), dim));
}

}  // namespace wholeop::ops

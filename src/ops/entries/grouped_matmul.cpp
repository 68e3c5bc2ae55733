// The matrix products of a mixture of experts. `offs` holds where each expert's share of one
// dimension ends.
#include <algorithm>

#include "ops/catalogue.h"
#include "ops/formulas/grouped_products.h"

namespace wholeop::ops {
namespace {

/// Eager wants rows of a multiple of 16 bytes.
void with_aligned_rows(Sizes& sizes) {
  for (auto& [name, shape] : sizes) std::ranges::fill(shape, 8);
}

/// The meta kernel takes only bfloat16.
Shape grouped_shape(Sizes sizes) {
  const Shape& a = sizes["self"];
  const Shape& b = sizes["mat2"];
  Shape shape{a.at(a.size() - 2), b.back()};
  if (a.size() == b.size()) shape.insert(shape.begin(), a.size() == 3 ? a[0] : sizes["offs"].at(0));
  return shape;
}

}  // namespace

WHOLEOP_COMPOSITE(grouped_mm, 1, .aten = {"_grouped_mm"}, .multiplies = true,
                  .miniature = with_aligned_rows, .shape = grouped_shape) {
  op.ignore({"out_dtype"});
  const Value a = op.raw("self");
  const Value b = op.raw("mat2");
  if (!op.has("offs")) return dot(a, 2, b, 1);
  const Value offsets = op.raw("offs");
  if (a.elements() == 0 || b.elements() == 0 || offsets.elements() == 0) return op.constant(0.0);
  const auto [by_rows, by_terms] = kTiledProducts;
  if (b.rank() == 3) return by_rows(offsets, a, b, false);
  if (a.rank() == 2) return by_terms(offsets, transpose(a, {1, 0}), b);
  return transpose(by_rows(offsets, transpose(b, {1, 0}), a, true), {1, 0});
}

}  // namespace wholeop::ops

// Reductions. The result type carries `keepdim` and `dtype`.
#include <cmath>

#include "ops/catalogue.h"
#include "ops/formulas.h"

namespace wholeop::ops {
namespace {

Value reduced(Context& op, const std::string& combiner) {
  op.ignore({"keepdim", "dtype"});
  const Value x = op.tensor("self");
  return reduce(combiner, x, op.dims("dim", x));
}

/// As `reduced`, on truth values; for uint8 the result type is not bool.
Value reduced_truth(Context& op, const std::string& combiner) {
  op.ignore({"keepdim"});
  const Value x = convert(op.raw("self"), DType::Bool);
  return reduce(combiner, x, op.dims("dim", x));
}

/// The first place of the extreme, where NaN is more extreme than any number.
Value place_of_extreme(Context& op, const std::string& combiner) {
  op.ignore({"keepdim"});
  Value x = op.raw("self");
  if (!op.has("dim") || x.rank() == 0) x = reshape(x, {x.elements()});
  const Dims dims = op.dims("dim", x);
  const Value hit = equal(x, reduce(combiner, x, dims, true)) | not_equal(x, x);
  const Value places = iota(op.builder(), {DType::I64, x.shape()}, dims[0]);
  return reduce("minimum", select(hit, places, scalar_like(places, x.size(dims[0]))), dims);
}

}  // namespace

WHOLEOP_PRIMITIVE(sum, .aten = {"sum.dim_IntList"}) { return reduced(op, "add"); }

WHOLEOP_PRIMITIVE(amax, .aten = {"amax", "max"}, .accepts = has_elements) {
  return reduced(op, "maximum");
}

WHOLEOP_PRIMITIVE(amin, .aten = {"amin", "min"}, .accepts = has_elements) {
  return reduced(op, "minimum");
}

WHOLEOP_PRIMITIVE(any, .aten = {"any", "any.dim"}) { return reduced_truth(op, "or"); }
WHOLEOP_PRIMITIVE(all, .aten = {"all", "all.dim"}) { return reduced_truth(op, "and"); }
WHOLEOP_COMPOSITE(argmax, 1, .accepts = has_elements) { return place_of_extreme(op, "maximum"); }
WHOLEOP_COMPOSITE(argmin, 1, .accepts = has_elements) { return place_of_extreme(op, "minimum"); }

WHOLEOP_COMPOSITE(mean, 1, .aten = {"mean.dim"}) {
  op.ignore({"keepdim", "dtype"});
  const Value x = op.tensor("self");
  return mean(x, op.dims("dim", x));
}

WHOLEOP_COMPOSITE(cumsum, 1) {
  op.ignore({"dtype"});
  const Value x = op.tensor("self");
  const Dims dims = op.dims("dim", x);
  return dims.empty() || x.elements() == 0 ? x : cumulative("add", x, dims[0]);
}

WHOLEOP_COMPOSITE(vector_norm, 1, .aten = {"linalg_vector_norm"}, .accepts = has_elements) {
  op.ignore({"keepdim", "dtype"});
  const Value x = abs(op.tensor("self"));
  const Dims dims = op.dims("dim", x);
  const double order = op.number("ord");
  if (order == 0) return sum(convert(not_equal(x, 0), x.dtype()), dims);
  if (order == 1) return sum(x, dims);
  if (order == 2) return sqrt(sum(x * x, dims));
  if (std::isinf(order)) return reduce(order > 0 ? "maximum" : "minimum", x, dims);
  return power(sum(power(x, order), dims), 1 / order);
}

}  // namespace wholeop::ops

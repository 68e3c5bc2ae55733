// Products of matrices and vectors.
#include "ops/catalogue.h"

namespace wholeop::ops {
namespace {

Value product(Value a, Value b) { return dot(a, a.rank() - 1, b, b.rank() - 2); }
Value as_row(Value vector) { return reshape(vector, {1, vector.size(0)}); }
Value as_column(Value vector) { return reshape(vector, {vector.size(0), 1}); }

Value times_vector(Value matrix, Value vector) {
  return reshape(product(matrix, as_column(vector)), {matrix.size(0)});
}

bool has_value(Context& op, std::string_view name, double value) {
  const auto* parts = op.attribute(name).as_if<ir::List>();
  if (parts == nullptr) return op.number(name) == value;
  return parts->at(0).number() == value && parts->at(1).number() == 0;
}

/// `beta * self + alpha * products`. A beta of 0 ignores `self`, even where it is NaN.
Value accumulated(Context& op, Value products) {
  const Value bias = broadcast_to(op.tensor("self"), products.shape());
  if (!has_value(op, "alpha", 1)) products = op.tensor("alpha") * products;
  if (has_value(op, "beta", 0)) return products;
  return products + (has_value(op, "beta", 1) ? bias : op.tensor("beta") * bias);
}

Splits product_splits(const Call& call) {
  if (call.result().rank() == 2)
    return split_by_letters(call, {{"self", "mk"}, {"mat2", "kn"}}, {"mn"});
  return split_by_letters(call, {{"self", "bmk"}, {"mat2", "bkn"}}, {"bmn"});
}

/// With the terms split, each shard would add `self`.
Splits accumulated_splits(const Call& call) {
  return split_by_letters(
      call,
      {{"self", "~bmn"}, {"mat1", "m."}, {"mat2", ".n"}, {"batch1", "bm."}, {"batch2", "b.n"}},
      {"~bmn"});
}

}  // namespace

WHOLEOP_PRIMITIVE(mm, .aten = {"mm", "bmm"}, .complex = true, .has_kernel = true,
                  .splits = product_splits) {
  return product(op.raw("self"), op.raw("mat2"));
}

WHOLEOP_PRIMITIVE(int_mm, .aten = {"_int_mm"}) {
  return product(op.tensor("self"), op.tensor("mat2"));
}

WHOLEOP_PRIMITIVE(mv, .complex = true) { return times_vector(op.raw("self"), op.raw("vec")); }

WHOLEOP_PRIMITIVE(dot, .complex = true) {
  return times_vector(as_row(op.raw("self")), op.raw("tensor"));
}

WHOLEOP_COMPOSITE(vdot, 1, .complex = true) {
  return times_vector(as_row(conj(op.raw("self"))), op.raw("other"));
}

WHOLEOP_COMPOSITE(addmm, 1, .complex = true, .splits = accumulated_splits) {
  return accumulated(op, product(op.raw("mat1"), op.raw("mat2")));
}

WHOLEOP_COMPOSITE(baddbmm, 1, .complex = true, .splits = accumulated_splits) {
  return accumulated(op, product(op.raw("batch1"), op.raw("batch2")));
}

WHOLEOP_COMPOSITE(addbmm, 1, .complex = true) {
  const Value a = op.raw("batch1");
  const Value b = op.raw("batch2");
  const std::int64_t terms = a.size(0) * a.size(2);
  return accumulated(op, product(reshape(transpose(a, {1, 0, 2}), {a.size(1), terms}),
                                 reshape(b, {terms, b.size(2)})));
}

WHOLEOP_COMPOSITE(addmv, 1, .complex = true) {
  return accumulated(op, times_vector(op.raw("mat"), op.raw("vec")));
}

WHOLEOP_COMPOSITE(addr, 1, .complex = true) {
  return accumulated(op, as_column(op.tensor("vec1")) * as_row(op.tensor("vec2")));
}

WHOLEOP_COMPOSITE(cross, 1, .aten = {"linalg_cross"}, .complex = true) {
  const Value a = op.tensor("self");
  const Value b = op.tensor("other");
  const std::int64_t dim = wrap_dim(op.integer("dim"), a.rank());
  const auto rolled = [&](Value x, std::int64_t by) {
    return ir::concatenate({narrow(x, dim, by, 3 - by), narrow(x, dim, 0, by)}, dim);
  };
  return rolled(a, 1) * rolled(b, 2) - rolled(a, 2) * rolled(b, 1);
}

}  // namespace wholeop::ops

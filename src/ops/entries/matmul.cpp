// Products of matrices and vectors.
#include "ops/catalogue.h"
#include "ops/specification.h"

namespace wholeop::ops {
namespace {

Value product(Value a, Value b) { return dot(a, a.rank() - 1, b, b.rank() - 2); }
Value as_row(Value vector) { return reshape(vector, {1, vector.size(0)}); }
Value as_column(Value vector) { return reshape(vector, {vector.size(0), 1}); }

Value times_vector(Value matrix, Value vector) {
  return reshape(product(matrix, as_column(vector)), {matrix.size(0)});
}

/// Eager looks at a factor after rounding it to the type that it computes in.
bool has_value(Context& op, std::string_view name, double value) {
  const bool is_double = real_type(op.result().dtype) == DType::F64;
  const auto is = [&](double part, double wanted) {
    return (is_double ? part : static_cast<float>(part)) == wanted;
  };
  const auto* parts = op.attribute(name).as_if<ir::List>();
  if (parts == nullptr) return is(op.number(name), value);
  return is(parts->at(0).number(), value) && is(parts->at(1).number(), 0);
}

/// Whether eager leaves a product to BLAS or oneDNN, which do not read the matrices if alpha is 0.
/// Its own loops multiply by 0, and so pass NaN on.
bool is_for_library(const Call& call, std::int64_t depth) {
  constexpr std::int64_t kMostHalvesInLoops = 4096;
  constexpr std::int64_t kFewestInEachOfBatch = 400;
  const std::string& name = call.entry->name;
  const ir::Type& result = call.result();
  if (name == "addr") return false;
  if (name == "addmm" || name == "addbmm") return !is_half(result.dtype);
  if (name == "addmv" && is_complex(result.dtype)) return false;
  if (name == "baddbmm" && result.shape[1] * result.shape[2] * depth < kFewestInEachOfBatch)
    return false;
  return !is_half(result.dtype) || result.elements() * depth > kMostHalvesInLoops;
}

/// `beta * self + alpha * products`, where each product has `depth` terms. A beta of 0 ignores
/// `self`, even where it is NaN.
Value accumulated(Context& op, Value products, std::int64_t depth) {
  const Value bias = broadcast_to(op.tensor("self"), products.shape());
  if ((has_value(op, "alpha", 0) && is_for_library(op.call(), depth)) || depth == 0) {
    products = op.constant(false);
  } else if (!has_value(op, "alpha", 1)) {
    products = op.tensor("alpha") * products;
  }
  if (has_value(op, "beta", 0)) return products;
  return products + (has_value(op, "beta", 1) ? bias : op.tensor("beta") * bias);
}

Value accumulated(Context& op, Value a, Value b) {
  return accumulated(op, b.rank() == 1 ? times_vector(a, b) : product(a, b), a.size(-1));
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

WHOLEOP_PRIMITIVE(mm, .aten = {"mm", "bmm"}, .complex = true, .keeps_sizes = true,
                  .multiplies = true, .has_kernel = true, .splits = product_splits) {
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

WHOLEOP_SPECIFY(addmm, R"(
A matrix product with a bias, as in a linear layer.

output = alpha * (mat1 @ mat2) + (beta * self if beta != 0 else 0)

self: The bias, which broadcasts to the result.
mat1, mat2: The matrices.
beta, alpha: The factors of the bias and of the product.
-> output: The sum.

rank(mat1) == rank(mat2) == 2 and shape(mat1)[1] == shape(mat2)[0]
shape(output) == [shape(mat1)[0], shape(mat2)[1]]
)");
WHOLEOP_COMPOSITE(addmm, 1, .complex = true, .keeps_sizes = true, .multiplies = true,
                  .splits = accumulated_splits) {
  return accumulated(op, op.raw("mat1"), op.raw("mat2"));
}

WHOLEOP_SPECIFY(baddbmm, R"(
A batch of matrix products with a bias.

output = alpha * (batch1 @ batch2) + (beta * self if beta != 0 else 0)

self: The bias, which broadcasts to the result.
batch1, batch2: The matrices.
beta, alpha: The factors of the bias and of the products.
-> output: The sums.

rank(batch1) == rank(batch2) == 3 and shape(batch1)[2] == shape(batch2)[1]
shape(output) == [*shape(batch1)[:2], shape(batch2)[2]]
)");
WHOLEOP_COMPOSITE(baddbmm, 1, .complex = true, .keeps_sizes = true, .multiplies = true,
                  .splits = accumulated_splits) {
  return accumulated(op, op.raw("batch1"), op.raw("batch2"));
}

WHOLEOP_COMPOSITE(addbmm, 1, .complex = true, .multiplies = true) {
  const Value a = op.raw("batch1");
  const Value b = op.raw("batch2");
  const std::int64_t terms = a.size(0) * a.size(2);
  return accumulated(op, reshape(transpose(a, {1, 0, 2}), {a.size(1), terms}),
                     reshape(b, {terms, b.size(2)}));
}

WHOLEOP_COMPOSITE(addmv, 1, .complex = true) {
  return accumulated(op, op.raw("mat"), op.raw("vec"));
}

WHOLEOP_COMPOSITE(addr, 1, .complex = true) {
  return accumulated(op, as_column(op.tensor("vec1")) * as_row(op.tensor("vec2")), 1);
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

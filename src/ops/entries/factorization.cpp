// Factorizations of matrices, and the functions that follow from them.
#include <algorithm>

#include "ops/catalogue.h"
#include "ops/formulas/elementary.h"
#include "ops/linalg/algorithms.h"
#include "ops/linalg/arguments.h"

namespace wholeop::ops {
namespace {

using linalg::adjoint;
using linalg::stacked;

/// P, L and U.
Values unpacked(const linalg::Lu& lu) {
  const std::int64_t m = lu.packed.size(1);
  const std::int64_t n = lu.packed.size(2);
  const std::int64_t k = std::min(m, n);
  const Value order = linalg::row_order(lu.pivots, m);
  const Value left = linalg::resized(lu.packed, m, k);
  return {equal(linalg::row_numbers(order), linalg::transposed(order)),
          select(linalg::row_numbers(left) > linalg::column_numbers(left), left,
                 linalg::identity(left, m, k)),
          linalg::upper_triangle(linalg::resized(lu.packed, k, n))};
}

/// Numbers whose product is the determinant: the diagonal, negated for each exchange of rows.
Value signed_diagonal(const linalg::Lu& lu) {
  const Value diagonal = linalg::diagonal(lu.packed);
  return select(equal(lu.pivots, linalg::column_numbers(lu.pivots)), diagonal, -diagonal);
}

linalg::Qr given_reflections(Context& op, std::string_view vectors, std::string_view tau) {
  return {stacked(op.raw(vectors)), stacked(linalg::as_rows(op.raw(tau)))};
}

/// Leaves out the values of results that eager gives as empty placeholders.
Values wanted(const Context& op, Values values) {
  for (const Result& result : op.call().results) {
    if (result.type.elements() == 0) values.at(result.index) = op.constant(false);
  }
  return values;
}

std::vector<Requirement> pivots_are_rows(Context& op) {
  if (!op.flag("unpack_pivots")) return {};
  return linalg::pivots_are_rows(op.raw("LU_pivots"), op.raw("LU_data"));
}

bool has_small_spectrum(const Call& call) {
  return call.type("A").shape.back() <= linalg::kLargestSpectrum;
}

}  // namespace

WHOLEOP_COMPOSITE(linalg_cholesky, 1, .aten = {"linalg_cholesky_ex"}, .complex = true,
                  .accepts = linalg::only_reports_errors) {
  op.ignore({"check_errors"});
  const Value a = stacked(op.raw("self"));
  const auto [lower, info] = linalg::cholesky(op.flag("upper") ? adjoint(a) : a);
  return {op.flag("upper") ? adjoint(lower) : lower, info};
}

// The CPU refuses to factor without pivoting.
WHOLEOP_COMPOSITE(linalg_lu_factor, 1, .aten = {"linalg_lu_factor_ex"}, .complex = true,
                  .accepts = linalg::only_reports_errors) {
  op.ignore({"pivot", "check_errors"});
  const auto [packed, pivots] = linalg::lu(stacked(op.raw("A")));
  return {packed, pivots + 1, linalg::first_zero_on_diagonal(packed)};
}

WHOLEOP_COMPOSITE(linalg_lu, 1, .complex = true) {
  op.ignore({"pivot"});
  return wanted(op, unpacked(linalg::lu(stacked(op.raw("A")))));
}

WHOLEOP_COMPOSITE(lu_unpack, 1, .complex = true, .requirements = pivots_are_rows) {
  op.ignore({"unpack_data", "LU_pivots"});
  const Value packed = op.raw("LU_data");
  const Value pivots = op.flag("unpack_pivots")
                           ? linalg::given_pivots(op.raw("LU_pivots"), linalg::batch_of(packed))
                           : convert(linalg::zeros(stacked(packed), 1, 0), DType::I64);
  return wanted(op, unpacked({stacked(packed), pivots}));
}

WHOLEOP_COMPOSITE(linalg_ldl_factor, 1, .aten = {"linalg_ldl_factor_ex"}, .complex = true,
                  .accepts = linalg::only_reports_errors) {
  op.ignore({"check_errors"});
  const linalg::Ldl ldl = linalg::ldl(stacked(op.raw("self")), op.flag("hermitian"));
  // A block of two rows is never singular.
  const Value blocks = select(ldl.pivots < 0, 1, select(is_nan(ldl.packed), 0, ldl.packed));
  return {ldl.packed, ldl.pivots, linalg::first_zero_on_diagonal(blocks)};
}

// Both also give the LU factorization and its pivots, for the backward pass.
WHOLEOP_COMPOSITE(linalg_det, 1, .signature = "(A){} -> 3", .complex = true) {
  const linalg::Lu lu = linalg::lu(stacked(op.raw("A")));
  return {reduce("multiply", signed_diagonal(lu), {2}), lu.packed, lu.pivots + 1};
}

WHOLEOP_COMPOSITE(linalg_slogdet, 1, .signature = "(A){} -> 4", .complex = true) {
  const linalg::Lu lu = linalg::lu(stacked(op.raw("A")));
  const Value x = signed_diagonal(lu);
  const Value signs = is_complex(x.dtype()) ? elementary::direction(x)
                                            : select(x > 0, 1, select(x < 0, op.constant(-1.0), 0));
  return {reduce("multiply", signs, {2}), sum(log(abs(x)), {2}), lu.packed, lu.pivots + 1};
}

WHOLEOP_COMPOSITE(geqrf, 1, .complex = true) {
  const auto [packed, tau] = linalg::qr(stacked(op.raw("self")));
  return {packed, tau};
}

WHOLEOP_COMPOSITE(linalg_householder_product, 1, .complex = true) {
  return linalg::first_columns_of_q(given_reflections(op, "input", "tau"),
                                    op.raw("input").size(-1));
}

WHOLEOP_COMPOSITE(ormqr, 1, .complex = true) {
  const linalg::Qr q = given_reflections(op, "self", "input2");
  const Value other = stacked(op.raw("input3"));
  if (op.flag("left")) return linalg::times_q(q, other, op.flag("transpose"));
  return adjoint(linalg::times_q(q, adjoint(other), !op.flag("transpose")));
}

WHOLEOP_COMPOSITE(linalg_qr, 1, .complex = true) {
  const Value a = stacked(op.raw("A"));
  const std::int64_t k = op.text("mode") == "complete" ? a.size(1) : std::min(a.size(1), a.size(2));
  const linalg::Qr qr = linalg::qr(a);
  return {op.text("mode") == "r" ? op.constant(false) : linalg::first_columns_of_q(qr, k),
          linalg::upper_triangle(linalg::resized(qr.packed, k, a.size(2)))};
}

WHOLEOP_COMPOSITE(linalg_eigh, 1, .aten = {"_linalg_eigh"}, .complex = true,
                  .accepts = has_small_spectrum) {
  op.ignore({"compute_v"});
  const Value a = stacked(op.raw("A"));
  const bool is_upper = op.text("UPLO") == "U" || op.text("UPLO") == "u";
  const auto [values, vectors] =
      linalg::hermitian_eigen(linalg::hermitian(is_upper ? adjoint(a) : a));
  return wanted(op, {values, vectors});
}

WHOLEOP_COMPOSITE(linalg_svd, 1, .signature = "(A){full_matrices: bool} -> (U, S, Vh)",
                  .result_names = {"U", "S", "Vh"}, .complex = true) {
  const auto [u, values, v] = linalg::svd(stacked(op.raw("A")), op.flag("full_matrices"));
  return {u, values, adjoint(v)};
}

WHOLEOP_COMPOSITE(linalg_matrix_exp, 1, .complex = true) {
  return linalg::exponential(stacked(op.tensor("self")));
}

}  // namespace wholeop::ops

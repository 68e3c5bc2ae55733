// Linear systems and inverses.
#include "ops/catalogue.h"
#include "ops/linalg/algorithms.h"
#include "ops/linalg/arguments.h"

namespace wholeop::ops {
namespace {

using linalg::adjoint;
using linalg::batch_of;
using linalg::rebatched;
using linalg::stacked;
using linalg::Triangle;

struct System {
  System(Value matrix, Value sides)
      : batch(ir::broadcast_shapes(batch_of(matrix), batch_of(sides))),
        a(stacked(matrix, batch)),
        b(stacked(sides, batch)) {}

  Shape batch;
  Value a;
  Value b;
};

/// Solves `a x = b`, or else `x a = b`, with the adjoint of `a` if asked.
Value solve_on_side(const linalg::Lu& a, Value b, bool is_left, bool is_adjoint) {
  return is_left ? solve(a, b, is_adjoint) : adjoint(solve(a, adjoint(b), !is_adjoint));
}

Value solve_with_cholesky(Value factor, bool is_upper, Value b) {
  const Triangle lower{is_upper ? adjoint(factor) : factor};
  return solve(lower.adjoint(), solve(lower, b));
}

std::vector<Requirement> pivots_are_rows(Context& op) {
  return linalg::pivots_are_rows(op.raw("pivots"), op.raw("LU"));
}

std::vector<Requirement> pivot_magnitudes_are_rows(Context& op) {
  return linalg::pivots_are_rows(abs(op.raw("pivots")), op.raw("LD"));
}

std::vector<Requirement> is_invertible(Context& op) {
  return {{not_equal(linalg::diagonal(stacked(op.raw("self"))), 0),
           "a diagonal element is zero, so the input matrix is singular"}};
}

}  // namespace

WHOLEOP_COMPOSITE(linalg_solve_triangular, 1, .complex = true) {
  const System system(op.tensor("self"), op.tensor("B"));
  const Triangle a{system.a, op.flag("upper"), op.flag("unitriangular")};
  return op.flag("left") ? solve(a, system.b) : adjoint(solve(a.adjoint(), adjoint(system.b)));
}

WHOLEOP_COMPOSITE(triangular_solve, 1, .complex = true) {
  const System system(op.raw("A"), op.raw("self"));
  const bool is_transposed = op.flag("transpose");
  const Triangle a{is_transposed ? linalg::transposed(system.a) : system.a,
                   op.flag("upper") != is_transposed, op.flag("unitriangular")};
  return {solve(a, system.b), system.a};
}

WHOLEOP_COMPOSITE(cholesky_solve, 1, .complex = true) {
  const System system(op.raw("input2"), op.raw("self"));
  return solve_with_cholesky(system.a, op.flag("upper"), system.b);
}

WHOLEOP_COMPOSITE(cholesky_inverse, 1, .complex = true, .requirements = is_invertible) {
  const Value factor = stacked(op.raw("self"));
  const Value one = linalg::identity(factor, factor.size(1), factor.size(2));
  return linalg::hermitian(solve_with_cholesky(factor, op.flag("upper"), one));
}

WHOLEOP_COMPOSITE(linalg_lu_solve, 1, .complex = true, .requirements = pivots_are_rows) {
  const System system(op.raw("LU"), op.raw("B"));
  return solve_on_side({system.a, linalg::given_pivots(op.raw("pivots"), system.batch)}, system.b,
                       op.flag("left"), op.flag("adjoint"));
}

WHOLEOP_COMPOSITE(linalg_solve, 1, .aten = {"_linalg_solve_ex"}, .complex = true,
                  .accepts = linalg::only_reports_errors) {
  op.ignore({"check_errors"});
  const Value a = op.raw("A");
  const Value b = op.raw("B");
  const bool holds_vectors = b.rank() == 1 || b.shape() == batch_of(a, 1);

  // Each matrix is factored once, however many systems share it.
  const linalg::Lu lu = linalg::lu(stacked(a));
  const Value sides = holds_vectors ? linalg::as_columns(b) : b;
  const Shape batch = ir::broadcast_shapes(batch_of(a), batch_of(sides));
  const linalg::Lu shared{rebatched(lu.packed, batch_of(a), batch),
                          rebatched(lu.pivots, batch_of(a), batch)};
  return {solve_on_side(shared, stacked(sides, batch), op.flag("left"), false), lu.packed,
          lu.pivots + 1, linalg::first_zero_on_diagonal(lu.packed)};
}

WHOLEOP_COMPOSITE(linalg_ldl_solve, 1, .complex = true, .requirements = pivot_magnitudes_are_rows) {
  const System system(op.raw("LD"), op.raw("B"));
  const Value pivots = linalg::given_pivots(op.raw("pivots"), system.batch) + 1;
  return solve(linalg::Ldl{system.a, pivots, op.flag("hermitian")}, system.b);
}

WHOLEOP_COMPOSITE(linalg_inv, 1, .aten = {"linalg_inv_ex"}, .complex = true,
                  .accepts = linalg::only_reports_errors) {
  op.ignore({"check_errors"});
  const Value a = stacked(op.raw("A"));
  const linalg::Lu lu = linalg::lu(a);
  return {solve(lu, linalg::identity(a, a.size(1), a.size(2))),
          linalg::first_zero_on_diagonal(lu.packed)};
}

}  // namespace wholeop::ops

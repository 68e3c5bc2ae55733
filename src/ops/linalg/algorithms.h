// Factorizations and solvers on stacks of matrices, with LAPACK's conventions.
//
// stablehlo.cholesky and stablehlo.triangular_solve are not used. They leave undefined what eager
// defines: where a factorization fails, and what a zero on the diagonal gives.
#pragma once

#include "ops/linalg/matrices.h"

namespace wholeop::ops::linalg {

// triangular.cpp
struct Triangle {
  /// Only the triangle is read.
  Value matrix;
  bool is_upper = false;
  /// The diagonal is taken to hold ones.
  bool is_unit = false;

  [[nodiscard]] Triangle adjoint() const { return {linalg::adjoint(matrix), !is_upper, is_unit}; }
};

/// `a^-1 b`
Value solve(const Triangle& a, Value b);

struct Cholesky {
  Value lower;
  /// The order of the first leading minor that is not positive definite, or 0.
  Value info;
};

/// Reads the lower triangle.
Cholesky cholesky(Value a);

// lu.cpp
struct Lu {
  /// U, and below it L without its unit diagonal.
  Value packed;
  /// A row of int64: step `i` exchanged rows `i` and `pivots[i]`, counted from 0.
  Value pivots;
};

Lu lu(Value a);
/// The place of the first zero on the diagonal, counted from 1, or else 0.
Value first_zero_on_diagonal(Value a);
/// The column that `reordered_rows` needs to make the exchanges, or to undo them.
Value row_order(Value pivots, std::int64_t rows, bool undo = false);
/// `a^-1 b`, or `a^-H b`.
Value solve(const Lu& a, Value b, bool is_adjoint = false);

// ldl.cpp
struct Ldl {
  /// The blocks of D, which have one or two rows, and below them L.
  Value packed;
  /// A row of int64 that counts from 1. Both pivots of a block of two are negated.
  Value pivots;
  /// Otherwise a complex matrix is symmetric.
  bool is_hermitian = false;
};

/// Reads the lower triangle.
Ldl ldl(Value a, bool is_hermitian);
Value solve(const Ldl& a, Value b);

// householder.cpp
/// Q is the product of the reflections `1 - tau v v^H`, where each `v` starts with a 1.
struct Qr {
  /// R, and below it the rest of each `v`.
  Value packed;
  /// A row.
  Value tau;
};

Qr qr(Value a);
/// `Q c`, or `Q^H c`.
Value times_q(const Qr& q, Value c, bool is_adjoint = false);
Value first_columns_of_q(const Qr& q, std::int64_t count);

// jacobi.cpp. A matrix that is not finite gives NaN throughout.
/// Each round of rotations passes over the whole matrix. With more eigenvalues or singular values
/// than this they take many seconds, and the op is left to the CPU.
inline constexpr std::int64_t kLargestSpectrum = 512;

struct Eigen {
  /// A column, in ascending order.
  Value values;
  Value vectors;
};

Eigen hermitian_eigen(Value a);

struct Svd {
  Value u;
  /// A column, in descending order.
  Value values;
  Value v;
};

Svd svd(Value a, bool is_full);

// exponential.cpp
Value exponential(Value a);

}  // namespace wholeop::ops::linalg

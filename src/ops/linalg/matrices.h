// Stacks of matrices: values of rank 3, whose first dimension is the whole batch.
#pragma once

#include <cstdint>
#include <functional>

#include "ir/control.h"
#include "ops/context.h"

namespace wholeop::ops::linalg {

/// All but the last `own` dimensions.
Shape batch_of(Value x, std::int64_t own = 2);
/// A tensor of matrices as a stack, after broadcasting it to `batch`.
Value stacked(Value x, const Shape& batch);
inline Value stacked(Value x) { return stacked(x, batch_of(x)); }
/// Broadcasts a stack whose batch stands for the shape `from`.
Value rebatched(Value x, const Shape& from, const Shape& to);
/// A tensor of vectors as one of matrices with a single row, or a single column.
Value as_rows(Value x);
Value as_columns(Value x);

inline Value transposed(Value x) { return transpose(x, {0, 2, 1}); }
inline Value adjoint(Value x) { return transposed(conj(x)); }
inline Value product(Value a, Value b) { return dot(a, 2, b, 1); }

/// int64 coordinates that broadcast against `x`.
Value row_numbers(Value x);
Value column_numbers(Value x);

/// With the batch and element type of `like`.
Value zeros(Value like, std::int64_t rows, std::int64_t columns);
Value identity(Value like, std::int64_t rows, std::int64_t columns);
Value lower_triangle(Value x);
Value upper_triangle(Value x);
/// As a single row.
Value diagonal(Value x);
/// The Hermitian matrices that have the lower triangles of `x`.
Value hermitian(Value x);
/// Cut or padded with zeros, at the bottom and on the right.
Value resized(Value x, std::int64_t rows, std::int64_t columns);

// `start` is a rank-0 int64.
Value rows_at(Value x, Value start, std::int64_t count = 1);
Value columns_at(Value x, Value start, std::int64_t count = 1);
Value with_rows(Value x, Value start, Value rows);
Value with_columns(Value x, Value start, Value columns);

// Here a row number is a rank-0 int64, or else one for each matrix.
Value chosen_row(Value x, Value number);
Value exchanged_rows(Value x, Value first, Value second);
/// The first row that holds the largest element of a column without NaN.
Value row_of_largest(Value column);
/// What LAPACK compares pivots by.
inline Value pivot_size(Value x) { return abs(real(x)) + abs(imag(x)); }

/// The `order` that moves nothing, for the batch of `like`.
Value unmoved_rows(Value like, std::int64_t rows);
/// Row `i` of the result is row `order[i]` of `x`. `order` is a single column.
Value reordered_rows(Value x, Value order);
/// Euclidean, kept as a dimension of size 1. It overflows only if its result does.
Value norm(Value x, std::int64_t dim);

/// Splits columns into panels of equal width, of which the last may reach into padding.
///
/// A factorization goes through a panel one column at a time, and leaves the work on the rest of
/// the matrix to one product for each panel.
struct Panels {
  explicit Panels(std::int64_t columns);

  [[nodiscard]] std::int64_t padded() const { return count * width; }
  /// `state = step(start, state)` for the first column of each panel.
  [[nodiscard]] Values each(const Values& state,
                            const std::function<Values(Value start, const Values&)>& step) const;

  std::int64_t count;
  std::int64_t width;
};

}  // namespace wholeop::ops::linalg

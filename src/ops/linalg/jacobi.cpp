// Hermitian eigenproblems and singular values, by Jacobi's rotations.
//
// Both rotate pairs of columns of V and W = A V alike, until a Hermitian form is diagonal: V^H W
// for eigenvalues, and W^H W for singular values. Round r of a sweep rotates, all at once, the
// pairs whose numbers add up to r modulo n.
#include <cstdint>

#include "ops/formulas/elementary.h"
#include "ops/formulas/floats.h"
#include "ops/linalg/algorithms.h"

namespace wholeop::ops::linalg {
namespace {

using elementary::divided;
using elementary::scaled;

enum class Problem : std::uint8_t { Eigen, Singular };

/// Convergence is quadratic, and takes about ten.
constexpr double kMostSweeps = 60;
/// In epsilons. Couplings this small may be rounding errors, and call for no further sweep.
constexpr double kNoise = 4;

Value inner(Value x, Value y) { return sum(conj(x) * y, {2}, true); }

/// The columns lie along the first dimension here. Gives W, V and whether they are still unsettled.
Values rotate_pairs(Problem problem, Value round, Value w, Value v) {
  const Value i = iota(*w.builder, {DType::I64, {w.size(0)}}, 0);
  const Value mirrored = round - i;
  const Value partner = select(mirrored < 0, mirrored + scalar_like(i, w.size(0)), mirrored);
  const Value lead = reshape(partner - i, {w.size(0), 1, 1});
  const auto of_partner = [&](Value x) { return gather(x, {0}, {partner}); };

  const Value left = problem == Problem::Eigen ? v : w;
  const Value own = real(inner(left, w));
  const Value other = of_partner(own);
  // Averaged, so that both columns of a pair get the very same angle.
  const Value one_way = inner(left, of_partner(w));
  const Value coupling = scaled(one_way + conj(of_partner(one_way)), 0.5);
  const Value size = select(equal(lead, 0), 0, abs(coupling));

  const double epsilon = floats::epsilon(w.dtype());
  const Value scale =
      problem == Problem::Eigen ? maximum(abs(own), abs(other)) : sqrt(own) * sqrt(other);
  const Value tolerance = epsilon * maximum(scale, epsilon * epsilon);

  const Value gap = other - own;
  const Value steepness = 2 * size / (abs(gap) + floats::hypot(gap, 2 * size));
  const Value tangent = select(select(equal(gap, 0), lead > 0, gap > 0), steepness, -steepness);
  const Value turns = size > tolerance / 2;
  const Value cosine = 1 / sqrt(1 + tangent * tangent);
  const Value sine = tangent * cosine;
  // As corrections, which keep their accuracy where the cosine rounds to 1.
  const Value shrink = select(turns, sine * sine / (1 + cosine), 0);
  const Value mix = select(turns, scaled(divided(conj(coupling), size), sine), 0);
  const auto rotated = [&](Value x) { return x - (mix * of_partner(x) + scaled(x, shrink)); };
  return {rotated(w), rotated(v), floats::any(size > kNoise * tolerance)};
}

/// Gives W and V, with their columns as rows.
Values diagonalize(Problem problem, Value a) {
  const std::int64_t n = a.size(2);
  const Values first{transpose(a, {2, 0, 1}), transpose(identity(a, n, n), {2, 0, 1}),
                     constant(*a.builder, {DType::Bool, {}}, true),
                     constant(*a.builder, {DType::I64, {}}, false)};
  const auto round = [&](Value r, const Values& now) -> Values {
    const Values next = rotate_pairs(problem, r, now[0], now[1]);
    return {next[0], next[1], now[2] | next[2]};
  };
  const Values last = ir::loop(
      first, [](const Values& now) { return now[2] & (now[3] < kMostSweeps); },
      [&](const Values& now) -> Values {
        const Values next = ir::repeat(n, {now[0], now[1], scalar_like(now[2], false)}, round);
        return {next[0], next[1], next[2], now[3] + 1};
      });
  return {transpose(last[0], {1, 0, 2}), transpose(last[1], {1, 0, 2})};
}

/// Scales each matrix by a power of two, so that its largest element is near 1.
class Scaling {
 public:
  explicit Scaling(Value a)
      : largest_(reduce("maximum", abs(a), {1, 2}, true)),
        factor_(floats::ldexp(scalar_like(largest_, 1.0), floats::frexp(largest_).exponent - 1)) {}

  [[nodiscard]] Value applied(Value a) const {
    return select(is_finite() & (largest_ > 0), divided(a, factor_), 0);
  }
  [[nodiscard]] Value undone(Value values) const { return checked(values * factor_); }
  [[nodiscard]] Value checked(Value x) const { return select(is_finite(), x, floats::kNaN); }

 private:
  [[nodiscard]] Value is_finite() const { return largest_ < floats::kInfinity; }

  Value largest_;
  Value factor_;
};

/// `rows` has a vector for each value.
Eigen sorted(Value values, Value rows, bool is_descending) {
  const Value places = broadcast_to(row_numbers(values), values.shape());
  const Values order = ir::sort({values, places}, 1, [&](const Values& a, const Values& b) {
    return is_descending ? a[0] > b[0] : a[0] < b[0];
  });
  return {order[0], transposed(reordered_rows(rows, order[1]))};
}

}  // namespace

Eigen hermitian_eigen(Value a) {
  if (a.elements() == 0) return {real(zeros(a, a.size(1), 1)), a};
  const Scaling scaling(a);
  const Values rows = diagonalize(Problem::Eigen, scaling.applied(a));
  const Value squares = real(inner(rows[1], rows[1]));
  const auto [values, vectors] =
      sorted(real(inner(rows[1], rows[0])) / squares, divided(rows[1], sqrt(squares)), false);
  return {scaling.undone(values), scaling.checked(vectors)};
}

Svd svd(Value a, bool is_full) {
  const std::int64_t m = a.size(1);
  const std::int64_t n = a.size(2);
  if (m < n) {
    const Svd mirrored = svd(adjoint(a), is_full);
    return {mirrored.v, mirrored.values, mirrored.u};
  }
  const std::int64_t width = is_full ? m : n;
  if (a.elements() == 0) return {identity(a, m, width), real(zeros(a, n, 1)), identity(a, n, n)};

  const Scaling scaling(a);
  const Value unit = scaling.applied(a);
  // R has the same V, and shorter columns to rotate.
  const Value compact = m > 2 * n ? upper_triangle(resized(qr(unit).packed, n, n)) : unit;
  const Values rows = diagonalize(Problem::Singular, compact);
  const Value lengths = norm(rows[1], 2);
  const auto [values, v] = sorted(norm(rows[0], 2) / lengths, divided(rows[1], lengths), true);

  // Normalizing A V would give no U for singular values that are zero or mere rounding errors.
  const Qr images = qr(product(unit, v));
  const Value u = first_columns_of_q(images, width);
  const Value is_flipped = real(resized(diagonal(images.packed), 1, width)) < 0;
  return {scaling.checked(select(is_flipped, -u, u)), scaling.undone(values), scaling.checked(v)};
}

}  // namespace wholeop::ops::linalg

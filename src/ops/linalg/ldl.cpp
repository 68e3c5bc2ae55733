// The factorization of indefinite matrices, with Bunch and Kaufman's pivoting.
#include <cmath>

#include "ops/linalg/algorithms.h"

namespace wholeop::ops::linalg {
namespace {

/// Minimizes the bound on the growth of elements.
const double kThreshold = (1 + std::sqrt(17.0)) / 8;

/// The element across the diagonal.
Value mirrored(Value x, bool is_hermitian) { return is_hermitian ? conj(x) : x; }

/// `[[first, upper], [lower, second]]`
struct Block {
  Value first;
  Value upper;
  Value lower;
  Value second;

  /// The first of the two unknowns. Dividing by the large elements first avoids overflow.
  [[nodiscard]] Value solve(Value top, Value bottom) const {
    const Value ratio = second / lower;
    return (ratio * (top / upper) - bottom / lower) / (first / upper * ratio - 1);
  }
  [[nodiscard]] Block reversed() const { return {second, lower, upper, first}; }
};

struct Choice {
  Value pivot;
  Value is_pair;
};

Choice choose(Value a, Value k) {
  const Value i = row_numbers(a);
  const auto sizes = [](Value x) { return select(is_nan(x), 0, pivot_size(x)); };
  const Value column = sizes(columns_at(a, k));
  const Value below = select(i > k, column, 0);
  const Value rival = row_of_largest(below);
  const Value row = transposed(sizes(chosen_row(a, rival)));
  const Value column_peak = reduce("maximum", below, {1}, true);
  const Value row_peak = reduce("maximum", select((i < k) | equal(i, rival), 0, row), {1}, true);
  const Value head = pivot_size(rows_at(columns_at(a, k), k));
  const Value moves = (head < kThreshold * column_peak) &
                      (head < kThreshold * column_peak * (column_peak / row_peak));
  return {select(moves, rival, k), moves & (chosen_row(row, rival) < kThreshold * row_peak)};
}

/// Columns before `k` hold finished parts of L, which later exchanges leave alone.
Value eliminate(Value a, Value k, const Choice& choice, bool is_hermitian) {
  const Value i = row_numbers(a);
  const Value j = column_numbers(a);
  const auto [pivot, is_pair] = choice;
  const Value last = select(is_pair, k + 1, k);
  const Value moved = exchanged_rows(a, last, pivot);
  a = select(j < k, a, transposed(exchanged_rows(transposed(moved), last, pivot)));

  const Value left = columns_at(a, k);
  const Value right = columns_at(a, k + 1);
  const Value head = rows_at(left, k);
  const Value coupling = rows_at(left, k + 1);
  const Block block{head, coupling, mirrored(coupling, is_hermitian), rows_at(right, k + 1)};
  const Value first =
      select(is_pair, block.solve(left, right), select(equal(head, 0), left, left / head));
  const Value second = select(is_pair, block.reversed().solve(right, left), 0);
  const Value rest = a - first * transposed(mirrored(left, is_hermitian)) -
                     second * transposed(mirrored(right, is_hermitian));
  const Value updated = select(j > last, rest, select(equal(j, k), first, second));
  const Value result = select((i > last) & (j >= k), updated, a);
  return is_hermitian ? select(equal(i, j), convert(real(result), a.dtype()), result) : result;
}

/// Row `i` of the result is row `i + by` of `x`, or zero.
Value shifted(Value x, std::int64_t by) { return pad(x, 0, {0, -by, 0}, {0, by, 0}, {0, 0, 0}); }

}  // namespace

Ldl ldl(Value a, bool is_hermitian) {
  const Value full =
      is_hermitian ? hermitian(a) : select(row_numbers(a) < column_numbers(a), transposed(a), a);
  const Values first{full, zeros(unmoved_rows(a, 1), 1, a.size(1))};
  const Values last = ir::repeat(a.size(1), first, [&](Value k, const Values& now) -> Values {
    // The step before has done this column too if it took a pair.
    const Value is_open = equal(columns_at(now[1], k), 0);
    const Choice choice = choose(now[0], k);
    const Value j = column_numbers(now[1]);
    const Value is_set = is_open & (equal(j, k) | (choice.is_pair & equal(j, k + 1)));
    return {select(is_open, eliminate(now[0], k, choice, is_hermitian), now[0]),
            select(is_set, select(choice.is_pair, -1 - choice.pivot, choice.pivot + 1), now[1])};
  });
  return {lower_triangle(last[0]), last[1], is_hermitian};
}

Value solve(const Ldl& a, Value b) {
  if (b.elements() == 0) return b;
  const Value i = row_numbers(a.packed);
  const Value j = column_numbers(a.packed);
  const Value is_paired = a.pivots < 0;
  const Value opens_pair =
      is_paired & equal(cumulative("add", convert(is_paired, DType::I64), 2) & 1, 1);
  const Value exchanges = select(opens_pair, j, abs(a.pivots) - 1);

  // With each exchange made in the columns before it too, L is a plain triangle.
  const Values first{select((i > j) & ~(opens_pair & equal(i, j + 1)), a.packed, 0), exchanges,
                     is_paired};
  const Value lower = ir::repeat(b.size(1), first, [](Value k, const Values& now) -> Values {
    const Value own = select(columns_at(now[2], k), k - 1, k);
    const Value moved = exchanged_rows(now[0], k, columns_at(now[1], k));
    return {select(column_numbers(moved) < own, moved, now[0]), now[1], now[2]};
  })[0];

  const Value y =
      solve(Triangle{lower, false, true}, reordered_rows(b, row_order(exchanges, b.size(1))));
  const Value d = transposed(diagonal(a.packed));
  const Value coupling = transposed(diagonal(shifted(a.packed, 1)));
  const Block block{d, mirrored(coupling, a.is_hermitian), coupling, shifted(d, 1)};
  const Value z = select(
      transposed(opens_pair), block.solve(y, shifted(y, 1)),
      select(transposed(is_paired), shifted(block.reversed().solve(shifted(y, 1), y), -1), y / d));
  const Value x = solve(Triangle{transposed(mirrored(lower, a.is_hermitian)), true, true}, z);
  return reordered_rows(x, row_order(exchanges, b.size(1), true));
}

}  // namespace wholeop::ops::linalg

// The matrix exponential, by scaling and squaring.

#include "ops/formulas/elementary.h"
#include "ops/formulas/floats.h"
#include "ops/linalg/algorithms.h"

namespace wholeop::ops::linalg {
namespace {

/// Taylor's series, as a polynomial in `a^4` with cubics for coefficients. The powers of `a` may
/// grow as fast as those of 2.
Value small_exponential(Value a) {
  const Value square = product(a, a);
  const Values powers{identity(a, a.size(1), a.size(2)), a, square, product(square, a)};
  const Value fourth = product(square, square);
  const auto plus_cubic = [&](Value total, int block) {
    for (int i = 3; i >= 0; --i) {
      total = total + elementary::scaled(powers[i], 1 / std::tgamma(4 * block + i + 1));
    }
    return total;
  };
  int block = real_type(a.dtype()) == DType::F64 ? 5 : 3;
  Value total = plus_cubic(scalar_like(a, 0.0), block);
  while (--block >= 0) total = plus_cubic(product(fourth, total), block);
  return total;
}

Value column_norm(Value a) { return reduce("maximum", sum(abs(a), {1}, true), {2}, true); }

Value halved(Value a, Value times) {
  return elementary::scaled(a, floats::ldexp(scalar_like(real(a), 1.0), -times));
}

/// Each squaring doubles the error. The powers of a matrix grow more slowly than those of its norm,
/// and tell better how few are needed (Al-Mohy and Higham, 2009).
Value halvings_for(Value a) {
  const Value exponent = floats::frexp(column_norm(a)).exponent;
  const Value unit = halved(a, maximum(exponent, 0));
  const Value square = product(unit, unit);
  const Value growth = maximum(power(column_norm(product(square, unit)), 1.0 / 3),
                               power(column_norm(product(square, square)), 0.25));
  // Powers that are far smaller may have underflowed.
  return maximum(exponent + floats::frexp(maximum(growth, 1.0 / 16)).exponent - 1, 0);
}

}  // namespace

Value exponential(Value a) {
  if (a.size(1) <= 1) return exp(a);
  const Value halvings = halvings_for(a);
  const Values last = ir::loop(
      {small_exponential(halved(a, halvings)), halvings},
      [](const Values& now) { return floats::any(now[1] > 0); },
      [](const Values& now) -> Values {
        return {select(now[1] > 0, product(now[0], now[0]), now[0]), now[1] - 1};
      });
  return select(column_norm(a) < floats::kInfinity, last[0], floats::kNaN);
}

}  // namespace wholeop::ops::linalg

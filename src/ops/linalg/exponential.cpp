// The matrix exponential, by scaling and squaring.
#include <cmath>

#include "ops/elementary.h"
#include "ops/floats.h"
#include "ops/linalg/algorithms.h"

namespace wholeop::ops::linalg {
namespace {

/// Taylor's series for norms up to 1, as a polynomial in `a^4` with cubics for coefficients.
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
  int block = real_type(a.dtype()) == DType::F64 ? 4 : 2;
  Value total = plus_cubic(scalar_like(a, 0.0), block);
  while (--block >= 0) total = plus_cubic(product(fourth, total), block);
  return total;
}

}  // namespace

Value exponential(Value a) {
  if (a.size(1) <= 1) return exp(a);
  const Value size = reduce("maximum", sum(abs(a), {1}, true), {2}, true);
  const Value halvings = maximum(floats::frexp(size).exponent, 0);
  const Value small = elementary::scaled(a, floats::ldexp(scalar_like(size, 1.0), -halvings));
  const Values last = ir::loop(
      {small_exponential(small), halvings},
      [](const Values& now) { return floats::any(now[1] > 0); },
      [](const Values& now) -> Values {
        return {select(now[1] > 0, product(now[0], now[0]), now[0]), now[1] - 1};
      });
  return select(size < floats::kInfinity, last[0], floats::kNaN);
}

}  // namespace wholeop::ops::linalg

#include "ops/formulas/common.h"

#include <array>
#include <limits>
#include <span>

namespace wholeop::ops {
namespace {

// Chebyshev fits (mpmath.chebyfit), highest power first. "Near" is erf(x) / x in x^2 for |x| < 1.
// "Far" is erfc(x) exp(x^2) in (x - 2) / (x + 2), from 1 to where erf rounds to 1. Their errors
// are under 1e-8 for float32 and 1e-16 for float64.
constexpr std::array kNear32{7.87587506e-5, -0.000801686429, 0.00518908742, -0.026854212,
                             0.112835947,   -0.376126267,    1.12837917};
constexpr std::array kFar32{-0.000837975439, 0.00681114013, 0.00373237176, -0.0789683061,
                            0.241658202,     -0.42718599,   0.255395676};
constexpr std::array kNear64{
    5.9571761477489114e-11, -1.1372848856791674e-9, 1.4659775274047436e-8,  -1.6350312701054695e-7,
    1.6461000484121368e-6,  -1.4925595266831182e-5, 0.00012055331111642711, -0.00085483269808337899,
    0.0052239776248180145,  -0.026866170645076793,  0.11283791670954879,    -0.37612638903183748,
    1.1283791670955126};
constexpr std::array kFar64{
    -2.2281295763723502e-7,  4.1463021832684877e-6,  1.859427387429402e-6,
    -1.4166339069117108e-5,  -2.7640727821912854e-5, 2.7560352756678313e-5,
    0.00017436477257256737,  4.3552653598178828e-5,  -0.00098197711147407153,
    -0.00084714312294153334, 0.0069974617392005747,  0.0037328924016564481,
    -0.078978581015712694,   0.24165819424248763,    -0.42718584741395849,
    0.25539567631050572};

Value erf_from_small_ops(Value x) {
  using Fit = std::span<const double>;
  const bool single = x.dtype() == DType::F32;
  const Value a = minimum(abs(x), single ? 4 : 6);
  const Value near = x * polynomial(a * a, single ? Fit(kNear32) : Fit(kNear64));
  const Value far =
      1 - exp(-(a * a)) * polynomial((a - 2) / (a + 2), single ? Fit(kFar32) : Fit(kFar64));
  return select(a < 1, near, select(x < 0, -far, far));
}

}  // namespace

Value polynomial(Value x, std::span<const double> coefficients) {
  Value total = scalar_like(x, coefficients.front());
  for (const double coefficient : coefficients.subspan(1)) total = total * x + coefficient;
  return total;
}

Value erf(Value x) {
  const auto body = [](ir::Builder&, const Values& in) {
    return Values{erf_from_small_ops(in[0])};
  };
  return x.builder->composite({.name = "chlo.erf"}, {x}, {x.type()}, body).front();
}

Value lerp(Value start, Value end, Value weight) {
  const Value near_start = abs(weight) < 0.5;
  return select(near_start, start, end) + select(near_start, weight, weight - 1) * (end - start);
}

Value softmax_shift(Value x, const Dims& dims) {
  const Value largest = reduce("maximum", x, dims, true);
  return select(equal(largest, -std::numeric_limits<double>::infinity()), 0, largest);
}

Value sum_to_shape(Value x, const Shape& shape) {
  const std::int64_t extra = x.rank() - std::ssize(shape);
  Dims dims;
  for (std::int64_t dim = 0; dim < x.rank(); ++dim) {
    if (dim < extra || shape[dim - extra] != x.size(dim)) dims.push_back(dim);
  }
  return reshape(sum(x, dims), shape);
}

}  // namespace wholeop::ops

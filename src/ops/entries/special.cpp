// The error, gamma and Bessel functions, and their kin.

#include "ops/catalogue.h"
#include "ops/formulas/common.h"
#include "ops/formulas/floats.h"
#include "ops/special/functions.h"

namespace wholeop::ops {

WHOLEOP_COMPOSITE(erf, 1) { return erf(op.tensor("self")); }
WHOLEOP_COMPOSITE(erfc, 1) { return special::erfc(op.tensor("self")); }
WHOLEOP_COMPOSITE(erfinv, 1) { return special::erfinv(op.tensor("self")); }
WHOLEOP_COMPOSITE(erfcx, 1, .aten = {"special_erfcx"}) { return special::erfcx(op.tensor("self")); }
WHOLEOP_COMPOSITE(ndtri, 1, .aten = {"special_ndtri"}) { return special::ndtri(op.tensor("self")); }

WHOLEOP_COMPOSITE(log_ndtr, 1, .aten = {"special_log_ndtr"}) {
  return special::log_ndtr(op.tensor("self"));
}

WHOLEOP_COMPOSITE(lgamma, 1) { return special::lgamma(op.tensor("self")); }
WHOLEOP_COMPOSITE(digamma, 1) { return special::digamma(op.tensor("self")); }

WHOLEOP_COMPOSITE(polygamma, 1) {
  const Value x = op.tensor("self");
  const std::int64_t n = op.integer("n");
  if (n == 0) return special::digamma(x);
  if (n == 1) return special::trigamma(x);
  const double s = static_cast<double>(n) + 1;
  return (n % 2 == 0 ? -1 : 1) * std::tgamma(s) * special::zeta(op.constant(s), x);
}

WHOLEOP_COMPOSITE(zeta, 1, .aten = {"special_zeta"}) {
  return special::zeta(op.tensor("self"), op.tensor("other"));
}

WHOLEOP_COMPOSITE(igamma, 1) {
  return special::incomplete_gamma(op.tensor("self"), op.tensor("other")).lower;
}

WHOLEOP_COMPOSITE(igammac, 1) {
  return special::incomplete_gamma(op.tensor("self"), op.tensor("other")).upper;
}

WHOLEOP_COMPOSITE(bessel_j0, 1, .aten = {"special_bessel_j0"}) {
  return special::bessel_j(0, op.tensor("self"));
}

WHOLEOP_COMPOSITE(bessel_j1, 1, .aten = {"special_bessel_j1"}) {
  return special::bessel_j(1, op.tensor("self"));
}

WHOLEOP_COMPOSITE(bessel_y0, 1, .aten = {"special_bessel_y0"}) {
  return special::bessel_y(0, op.tensor("self"));
}

WHOLEOP_COMPOSITE(bessel_y1, 1, .aten = {"special_bessel_y1"}) {
  return special::bessel_y(1, op.tensor("self"));
}

WHOLEOP_COMPOSITE(i0, 1, .aten = {"i0", "special_modified_bessel_i0"}) {
  return special::bessel_i(0, op.tensor("self"));
}

WHOLEOP_COMPOSITE(i1, 1, .aten = {"special_i1", "special_modified_bessel_i1"}) {
  return special::bessel_i(1, op.tensor("self"));
}

WHOLEOP_COMPOSITE(i0e, 1, .aten = {"special_i0e"}) {
  return special::scaled_bessel_i(0, op.tensor("self"));
}

WHOLEOP_COMPOSITE(i1e, 1, .aten = {"special_i1e"}) {
  return special::scaled_bessel_i(1, op.tensor("self"));
}

WHOLEOP_COMPOSITE(modified_bessel_k0, 1, .aten = {"special_modified_bessel_k0"}) {
  return special::bessel_k(0, op.tensor("self"));
}

WHOLEOP_COMPOSITE(modified_bessel_k1, 1, .aten = {"special_modified_bessel_k1"}) {
  return special::bessel_k(1, op.tensor("self"));
}

WHOLEOP_COMPOSITE(scaled_modified_bessel_k0, 1, .aten = {"special_scaled_modified_bessel_k0"}) {
  return special::scaled_bessel_k(0, op.tensor("x"));
}

WHOLEOP_COMPOSITE(scaled_modified_bessel_k1, 1, .aten = {"special_scaled_modified_bessel_k1"}) {
  return special::scaled_bessel_k(1, op.tensor("x"));
}

WHOLEOP_COMPOSITE(spherical_bessel_j0, 1, .aten = {"special_spherical_bessel_j0"}) {
  const Value x = op.tensor("x");
  return select(floats::is_infinite(x), 0, select(equal(x, 0), 1, sin(x) / x));
}

WHOLEOP_COMPOSITE(airy_ai, 1, .aten = {"special_airy_ai"}) {
  return special::airy_ai(op.tensor("x"));
}

}  // namespace wholeop::ops

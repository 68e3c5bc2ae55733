// Formulas that several families of ops share.
#pragma once

#include <span>

#include "ops/context.h"

namespace wholeop::ops {

/// Coefficients come highest power first.
Value polynomial(Value x, std::span<const double> coefficients);

/// A `chlo.erf` composite, for float32 or float64.
Value erf(Value x);

/// Interpolates from the nearer end, as ATen does, so that weights 0 and 1 are exact.
Value lerp(Value start, Value end, Value weight);

/// The largest of `x` along `dims`, kept as dimensions of size 1, with 0 in place of -inf.
/// Subtracting it keeps a fully masked row at -inf instead of making it NaN.
Value softmax_shift(Value x, const Dims& dims);

/// The gradient of a broadcast from `shape`.
Value sum_to_shape(Value x, const Shape& shape);

/// A softmax's divisor, with 1 in place of 0, so that a fully masked row gives zeros.
inline Value nonzero(Value total) { return select(equal(total, 0), 1, total); }

inline bool has_elements(const Call& call) { return call.operands[0].type.elements() > 0; }
inline bool gives_floats(const Call& call) { return is_float(call.result().dtype); }

}  // namespace wholeop::ops

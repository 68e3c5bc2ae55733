// Reductions. The result type carries `keepdim` and `dtype`.
#include <algorithm>

#include "ops/catalogue.h"
#include "ops/formulas/floats.h"
#include "ops/formulas/p_norm.h"
#include "ops/specification.h"
#include "ops/tidy.h"

namespace wholeop::ops {
namespace {

Value reduced(Context& op, const std::string& combiner) {
  op.ignore({"keepdim", "dtype"});
  // Eager rounds to a narrower `dtype` first.
  const Value x = wide(convert(op.raw("self"), op.result().dtype));
  return reduce(combiner, x, op.dims("dim", x));
}

/// As `reduced`, on truth values; for uint8 the result type is not bool. Here alone an empty list
/// of dimensions means none.
Value reduced_truth(Context& op, const std::string& combiner) {
  op.ignore({"keepdim"});
  const Value x = convert(op.raw("self"), DType::Bool);
  const auto* listed = op.has("dim") ? op.attribute("dim").as_if<ir::List>() : nullptr;
  return listed != nullptr && listed->empty() ? x : reduce(combiner, x, op.dims("dim", x));
}

/// As `op.tensor("self")`, but a complex number stays one where the result is real.
Value real_or_complex(Context& op) {
  const Value x = op.raw("self");
  if (!is_complex(x.dtype())) return op.tensor("self");
  return real_type(op.result().dtype) == DType::F64 ? convert(x, DType::C128) : x;
}

Value squared_magnitude(Value x) {
  return is_complex(x.dtype()) ? real(x) * real(x) + imag(x) * imag(x) : x * x;
}

/// The variance, or its root, and the mean.
Results moments(Context& op, bool takes_root) {
  op.ignore({"keepdim"});
  const Value x = real_or_complex(op);
  const Dims dims = op.dims("dim", x);
  const Value centre = mean(x, dims, true);
  // Centring twice removes the mean's rounding error, which can exceed the spread.
  const Value nearly_centred = x - centre;
  const Value centred = nearly_centred - mean(nearly_centred, dims, true);
  const auto count = static_cast<double>(ir::element_count(ir::pick(x.shape(), dims)));
  const double correction = op.has("correction") ? op.number("correction") : 1;
  const auto variance = [&](Value deviations) {
    return sum(squared_magnitude(deviations), dims, true) / std::max(count - correction, 0.0);
  };
  if (real_type(x.dtype()) != DType::F32) {
    return {takes_root ? sqrt(variance(centred)) : variance(centred), centre};
  }
  // Eager squares in float64. A power of two keeps our squares in range, and changes no bit.
  const Value peak = reduce("maximum", abs(centred), dims, true);
  const Value scale =
      select(peak > 0x1p40, 0x1p-80, select(peak < 0x1p-40, 0x1p80, scalar_like(peak, 1.0)));
  const Value scaled = variance(centred * convert(scale, x.dtype()));
  return {takes_root ? sqrt(scaled) / scale : scaled / scale / scale, centre};
}

[[maybe_unused]] const bool kAreTidy = tidy_from(2, {"mean", "logsumexp", "vector_norm"});

}  // namespace

WHOLEOP_PRIMITIVE(sum, .aten = {"sum.dim_IntList"}, .complex = true, .keeps_sizes = true) {
  return reduced(op, "add");
}

WHOLEOP_PRIMITIVE(prod, .aten = {"prod.dim_int", "prod"}, .complex = true) {
  return reduced(op, "multiply");
}

WHOLEOP_PRIMITIVE(amax, .aten = {"amax", "max"}, .keeps_sizes = true, .range = moved_range) {
  return reduced(op, "maximum");
}

WHOLEOP_PRIMITIVE(amin, .aten = {"amin", "min"}, .keeps_sizes = true, .range = moved_range) {
  return reduced(op, "minimum");
}

WHOLEOP_PRIMITIVE(any, .aten = {"any", "any.dim", "any.dims"}, .complex = true,
                  .keeps_sizes = true) {
  return reduced_truth(op, "or");
}

WHOLEOP_PRIMITIVE(all, .aten = {"all", "all.dim", "all.dims"}, .complex = true,
                  .keeps_sizes = true) {
  return reduced_truth(op, "and");
}

WHOLEOP_COMPOSITE(aminmax, 1) { return {reduced(op, "minimum"), reduced(op, "maximum")}; }

WHOLEOP_SPECIFY(mean, R"(
The mean over some dimensions, computed in the result's type.

output = average(self, dim)

self: Numbers.
dim: The dimensions, in rising order.
keepdim: Whether they stay, with size 1.
-> output: The means.

dim == sorted(dim) and all(0 <= each < rank(self) for each in dim)
)");
WHOLEOP_COMPOSITE(mean, 2, .aten = {"mean.dim"}, .complex = true, .keeps_sizes = true) {
  op.ignore({"keepdim"});
  const Value x = op.tensor("self");
  return mean(x, op.dims("dim", x));
}

WHOLEOP_COMPOSITE(nansum, 1, .complex = true) {
  op.ignore({"keepdim", "dtype"});
  const Value x = op.raw("self");
  return sum(convert(select(is_nan(x), 0, x), widened(op.result().dtype)), op.dims("dim", x));
}

WHOLEOP_COMPOSITE(count_nonzero, 1, .aten = {"count_nonzero.dim_IntList"}, .complex = true) {
  const Value x = convert(op.raw("self"), DType::Bool);
  return sum(convert(x, DType::I64), op.dims("dim", x));
}

WHOLEOP_SPECIFY(logsumexp, R"(
The logarithm of a sum of exponentials, without their overflow.

top = where(abs(max(self, dim)) == inf, 0, max(self, dim))
output = top + log(sum(exp(self - top), dim))

self: Numbers.
dim: The dimensions, in rising order.
keepdim: Whether they stay, with size 1.
-> output: The logarithms.

dim == sorted(dim) and all(0 <= each < rank(self) for each in dim)
)");
WHOLEOP_COMPOSITE(logsumexp, 2, .complex = true, .keeps_sizes = true) {
  op.ignore({"keepdim"});
  const Value x = op.tensor("self");
  const Dims dims = op.dims("dim", x);
  const Value largest = reduce("maximum", real(x), dims, true);
  const Value shift = convert(select(floats::is_infinite(largest), 0, largest), x.dtype());
  return log(sum(exp(x - shift), dims, true)) + shift;
}

WHOLEOP_COMPOSITE(var, 1, .aten = {"var.correction"}, .complex = true, .keeps_sizes = true) {
  return moments(op, false);
}

WHOLEOP_COMPOSITE(std, 1, .aten = {"std.correction"}, .complex = true) { return moments(op, true); }

WHOLEOP_COMPOSITE(var_mean, 1, .aten = {"var_mean.correction"}, .complex = true) {
  return moments(op, false);
}

WHOLEOP_COMPOSITE(std_mean, 1, .aten = {"std_mean.correction"}, .complex = true) {
  return moments(op, true);
}

WHOLEOP_SPECIFY(vector_norm, R"(
A norm over some dimensions.

output = norm(self, ord, dim)

self: Floats.
ord: The order.
dim: The dimensions, in rising order.
keepdim: Whether they stay, with size 1.
-> output: The norms.

dim == sorted(dim) and all(0 <= each < rank(self) for each in dim)
)");
WHOLEOP_COMPOSITE(vector_norm, 2, .aten = {"linalg_vector_norm"}, .complex = true,
                  .keeps_sizes = true) {
  op.ignore({"keepdim"});
  const Value x = real_or_complex(op);
  return p_norm(x, op.dims("dim", x), op.number("ord"));
}

}  // namespace wholeop::ops

// Discrete Fourier transforms.
#include <algorithm>
#include <cmath>
#include <string>

#include "ops/catalogue.h"
#include "ops/formulas/elementary.h"

namespace wholeop::ops {
namespace {

/// stablehlo.fft takes no more dimensions at once.
constexpr std::int64_t kMostDims = 3;

/// In the caller's order: a transform of real numbers halves the last.
Dims transformed_dims(Context& op) {
  Dims dims = op.integers("dim");
  for (std::int64_t& dim : dims) dim = wrap_dim(dim, op.result().rank());
  return dims;
}

/// One stablehlo.fft along `dims`, where the signal has the given lengths.
Value transform(const std::string& kind, Value x, const Dims& dims, const Shape& lengths) {
  Dims order = ir::other_dims(x.rank(), dims);
  order.insert(order.end(), dims.begin(), dims.end());
  const Value moved = transpose(x, order);
  ir::Type type = moved.type();
  if (kind == "RFFT") {
    type.dtype = x.dtype() == DType::F32 ? DType::C64 : DType::C128;
    type.shape.back() = lengths.back() / 2 + 1;
  } else if (kind == "IRFFT") {
    type.dtype = real_type(x.dtype());
    type.shape.back() = lengths.back();
  }
  const Value result =
      x.builder->emit("fft", {moved}, type,
                      {{"fft_type", ir::Verbatim{"#stablehlo<fft_type " + kind + '>'}},
                       {"fft_length", ir::dense_array(lengths)}});
  return transpose(result, ir::inverse(order));
}

/// Takes as many dimensions from the end as one transform can.
Dims take_last(Dims& dims) {
  const auto first = dims.end() - std::min(kMostDims, std::ssize(dims));
  Dims taken(first, dims.end());
  dims.erase(first, dims.end());
  return taken;
}

Value complex_transform(const std::string& kind, Value x, Dims dims) {
  std::ranges::sort(dims);
  while (!dims.empty()) {
    const Dims some = take_last(dims);
    x = transform(kind, x, some, ir::pick(x.shape(), some));
  }
  return x;
}

/// The `normalization` 0, 1 or 2 divides by 1, by the root of the signal's size, or by the size.
/// StableHLO's inverse transforms have divided by the size already.
Value normalized(Context& op, Value x, const Shape& signal_shape, bool is_inverse) {
  const std::int64_t roots = op.integer("normalization") - (is_inverse ? 2 : 0);
  if (roots == 0) return x;
  const auto size =
      static_cast<double>(ir::element_count(ir::pick(signal_shape, transformed_dims(op))));
  const double factor = std::abs(roots) == 1 ? std::sqrt(size) : size;
  return roots > 0 ? elementary::divided(x, factor) : elementary::scaled(x, factor);
}

}  // namespace

WHOLEOP_COMPOSITE(fft, 1, .aten = {"_fft_c2c"}, .complex = true) {
  const Value x = op.raw("self");
  const bool is_inverse = !op.flag("forward");
  const Value y = complex_transform(is_inverse ? "IFFT" : "FFT", x, transformed_dims(op));
  return normalized(op, y, x.shape(), is_inverse);
}

WHOLEOP_COMPOSITE(rfft, 1, .aten = {"_fft_r2c"}, .complex = true) {
  Value x = op.raw("self");
  const Shape shape = x.shape();
  Dims dims = transformed_dims(op);
  if (op.flag("onesided")) {
    const Dims last = take_last(dims);
    x = transform("RFFT", x, last, ir::pick(shape, last));
  }
  return normalized(op, complex_transform("FFT", convert(x, op.result().dtype), dims), shape,
                    false);
}

WHOLEOP_COMPOSITE(irfft, 1, .aten = {"_fft_c2r"}, .complex = true) {
  const Shape& shape = op.result().shape;
  Dims dims = transformed_dims(op);
  const Value half = narrow(op.raw("self"), dims.back(), 0, op.integer("last_dim_size") / 2 + 1);
  const Dims last = take_last(dims);
  const Value y =
      transform("IRFFT", complex_transform("IFFT", half, dims), last, ir::pick(shape, last));
  return normalized(op, y, shape, true);
}

}  // namespace wholeop::ops

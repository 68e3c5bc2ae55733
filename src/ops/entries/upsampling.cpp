// The modes of `interpolate`, and their gradients. Each resizes one dimension after the other.
#include <array>
#include <stdexcept>

#include "ops/catalogue.h"
#include "ops/formulas/interpolation.h"

namespace wholeop::ops {
namespace {

using enum Interpolation;

bool is_nearest(Interpolation mode) { return mode == Nearest || mode == NearestExact; }
bool is_antialiased(Interpolation mode) { return mode >= AntialiasedLinear; }

Resize resize_of(Context& op, const Shape& from, const Shape& to, std::int64_t dim) {
  op.ignore({"output_size", "input_size"});
  constexpr std::array kFactors{"scales_w", "scales_h", "scales_d"};
  const char* factor = from.size() == 3 ? "scales" : kFactors.at(from.size() - 1 - dim);
  return {.from = from[dim],
          .to = to[dim],
          .factor = op.has(factor) ? op.number(factor) : 0,
          .align_corners = op.has("align_corners") && op.flag("align_corners"),
          .is_double = op.result().dtype == DType::F64};
}

/// Eager has two kernels, which now and then pick different elements. It chooses by the sizes and,
/// from four channels on, by the strides, which a lowering does not see.
Resampling nearest(Interpolation mode, const Resize& resize, const Shape& to) {
  if (to.size() == 4 && to[2] + to[3] <= 128) return nearest_by_pixel(mode, resize);
  Resampling map = interpolation(mode, resize);
  if (to.size() > 3 && to[1] > 3 && map != nearest_by_pixel(mode, resize)) {
    throw std::logic_error("at this scale, which element is nearest depends on the memory format");
  }
  return map;
}

Value upsample(Context& op, Interpolation mode) {
  Value x = is_nearest(mode) ? op.raw("self") : op.tensor("self");
  if (!is_nearest(mode) && !is_float(x.dtype())) {
    throw std::logic_error("eager interpolates bytes in fixed point");
  }
  const Shape from = x.shape();
  const Shape& to = op.result().shape;
  for (std::int64_t dim = x.rank() - 1; dim >= 2; --dim) {
    const Resize resize = resize_of(op, from, to, dim);
    if (is_antialiased(mode) && resize.from == resize.to) continue;
    x = resample(x, dim,
                 is_nearest(mode) ? nearest(mode, resize, to) : interpolation(mode, resize));
  }
  return x;
}

Value upsample_backward(Context& op, Interpolation mode) {
  Value grad = op.tensor("grad_output");
  const Shape& from = op.result().shape;
  const Shape to = grad.shape();
  for (std::int64_t dim = 2; dim < grad.rank(); ++dim) {
    const Resize resize = resize_of(op, from, to, dim);
    const Resampling map =
        is_nearest(mode) ? nearest_by_pixel(mode, resize) : interpolation(mode, resize);
    grad = resample(grad, dim, transposed(map, resize.from));
  }
  return grad;
}

/// The meta kernels are whole decompositions in Python, and take up to 50 ms.
Shape resized_shape(Sizes sizes) {
  Shape shape{sizes["self"].at(0), sizes["self"].at(1)};
  shape.insert(shape.end(), sizes["output_size"].begin(), sizes["output_size"].end());
  return shape;
}

}  // namespace

#define WHOLEOP_UPSAMPLE(name, aten_name, mode)                             \
  WHOLEOP_COMPOSITE(name, 1, .aten = {aten_name}, .shape = resized_shape) { \
    return upsample(op, mode);                                              \
  }                                                                         \
  WHOLEOP_COMPOSITE(name##_backward, 1, .aten = {aten_name "_backward"}) {  \
    return upsample_backward(op, mode);                                     \
  }

WHOLEOP_UPSAMPLE(upsample_nearest1d, "upsample_nearest1d", Nearest)
WHOLEOP_UPSAMPLE(upsample_nearest2d, "upsample_nearest2d", Nearest)
WHOLEOP_UPSAMPLE(upsample_nearest3d, "upsample_nearest3d", Nearest)
WHOLEOP_UPSAMPLE(upsample_nearest_exact1d, "_upsample_nearest_exact1d", NearestExact)
WHOLEOP_UPSAMPLE(upsample_nearest_exact2d, "_upsample_nearest_exact2d", NearestExact)
WHOLEOP_UPSAMPLE(upsample_nearest_exact3d, "_upsample_nearest_exact3d", NearestExact)
WHOLEOP_UPSAMPLE(upsample_linear1d, "upsample_linear1d", Linear)
WHOLEOP_UPSAMPLE(upsample_bilinear2d, "upsample_bilinear2d", Linear)
WHOLEOP_UPSAMPLE(upsample_trilinear3d, "upsample_trilinear3d", Linear)
WHOLEOP_UPSAMPLE(upsample_bicubic2d, "upsample_bicubic2d", Cubic)
WHOLEOP_UPSAMPLE(upsample_bilinear2d_aa, "_upsample_bilinear2d_aa", AntialiasedLinear)
WHOLEOP_UPSAMPLE(upsample_bicubic2d_aa, "_upsample_bicubic2d_aa", AntialiasedCubic)
WHOLEOP_UPSAMPLE(upsample_lanczos2d_aa, "_upsample_lanczos2d_aa", AntialiasedLanczos)

}  // namespace wholeop::ops

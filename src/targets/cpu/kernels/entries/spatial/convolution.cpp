// Convolutions and their gradients, each by the fastest method that takes it.
//
// The tensor that the windows slide over is the "wide" one, and the other the "narrow" one. A
// transposed convolution goes from narrow to wide.

#include <optional>

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/entries/spatial/depthwise.h"
#include "targets/cpu/kernels/entries/spatial/pointwise.h"
#include "targets/cpu/kernels/entries/spatial/unfolded.h"
#include "targets/cpu/kernels/entries/spatial/winograd.h"
#include "targets/cpu/kernels/entries/sums.h"

namespace wholeop::kernels::convolution {
namespace {

std::optional<winograd::Shape> as_tiled(const Windows& w, const Sizes& sizes) {
  constexpr Windows::Triple kOnes{1, 1, 1};
  const Windows::Triple full{1, w.input[1] + 2 * w.padding[1] - 2,
                             w.input[2] + 2 * w.padding[2] - 2};
  if (w.size != Windows::Triple{1, 3, 3} || w.stride != kOnes || w.dilation != kOnes)
    return std::nullopt;
  if (w.input[0] != 1 || w.padding[0] != 0 || w.output != full || sizes.groups != 1)
    return std::nullopt;
  const winograd::Shape shape{sizes.batch,
                              {sizes.wide_channels, w.input[1], w.input[2]},
                              {sizes.narrow_channels, w.output[1], w.output[2]},
                              w.padding[1],
                              w.padding[2]};
  return shape.is_worthwhile() ? std::optional(shape) : std::nullopt;
}

/// Winograd's method saves a factor of 2.25, in float32. AMX gains more than that, and `vdpbf16ps`
/// a factor of 2, which is enough where tiles reach far past the edges.
bool are_tiles_faster(const Windows& w, matrix::Unit unit) {
  if (unit != matrix::Unit::Avx512Bfloat16) return unit == matrix::Unit::Float32;
  return 8 * round_up(w.output[1], 2) * round_up(w.output[2], 2) <= 9 * w.output[1] * w.output[2];
}

/// Winograd's method mixes the taps of a filter, so what a mask hides would leak into the result as
/// rounding error. A sample of the filters tells a mask from a zero that is there by chance.
bool is_masked(Input weight, const winograd::Shape& shape) {
  constexpr std::int64_t kTaps = 9;
  constexpr std::int64_t kSamples = 64;
  const std::int64_t filters = shape.input.channels * shape.output.channels;
  const std::int64_t step = filters / kSamples + 1;
  std::int64_t zeros = 0;
  for (std::int64_t filter = 0; filter < filters; filter += step) {
    for (std::int64_t tap = 0; tap < kTaps; ++tap)
      zeros += weight[filter * kTaps + tap] == 0 ? 1 : 0;
  }
  return zeros > 1;
}

Sizes sizes_of(const Call& call, const Windows& windows) {
  const auto sizes = call.integers("sizes");
  return {sizes[0], sizes[1], sizes[2], sizes[3], windows.taps(), windows.output_plane()};
}

class Convolution {
 public:
  Convolution(const Call& call, Input any_operand)
      : Convolution(call, Windows::of(call),
                    matrix::unit_for(any_operand.is_half || call.may_round())) {}

  void to_narrow(Input wide, Input weight, Input bias, Output narrow) const {
    if (depthwise_) return depthwise_->to_narrow(wide, weight, bias, narrow);
    if (is_pointwise_) {
      return mix_channels(call_, sizes_, {weight, sizes_.wide_channels, 1}, sizes_.narrow_channels,
                          sizes_.wide_channels, wide, bias, narrow);
    }
    if (tiled_ && !is_masked(weight, *tiled_) &&
        convolve(call_, *tiled_, wide, weight, false, bias, narrow))
      return;
    unfolded_.to_narrow(wide, weight, bias, narrow);
  }

  void to_wide(Input narrow, Input weight, Input bias, Output wide) const {
    if (depthwise_) return depthwise_->to_wide(narrow, weight, bias, wide);
    if (is_pointwise_) {
      return mix_channels(call_, sizes_, {weight, 1, sizes_.wide_channels}, sizes_.wide_channels,
                          sizes_.narrow_channels, narrow, bias, wide);
    }
    if (tiled_ && !is_masked(weight, *tiled_) &&
        convolve(call_, tiled_->reversed(), narrow, weight, true, bias, wide))
      return;
    unfolded_.to_wide(narrow, weight, bias, wide);
  }

  void to_weight(Input wide, Input narrow, Output weight) const {
    if (depthwise_ && depthwise_->to_weight(wide, narrow, weight)) return;
    if (is_pointwise_ && correlate_channels(call_, sizes_, wide, narrow, weight)) return;
    if (tiled_ && weight_gradient(call_, *tiled_, wide, narrow, weight)) return;
    unfolded_.to_weight(wide, narrow, weight);
  }

 private:
  Convolution(const Call& call, const Windows& windows, matrix::Unit unit)
      : call_(call),
        sizes_(sizes_of(call, windows)),
        is_pointwise_(is_pointwise(windows, sizes_)),
        unfolded_(call, windows, sizes_, unit) {
    if (are_tiles_faster(windows, unit)) tiled_ = as_tiled(windows, sizes_);
    const std::int64_t phases = windows.stride[0] * windows.stride[1] * windows.stride[2];
    if (sizes_.wide_channels == 1 && sizes_.narrow_channels <= 4 && phases <= 16) {
      depthwise_.emplace(call, windows, sizes_.batch, sizes_.groups, sizes_.narrow_channels);
    }
  }

  const Call& call_;
  Sizes sizes_;
  bool is_pointwise_;
  Unfolded unfolded_;
  std::optional<winograd::Shape> tiled_;
  std::optional<Depthwise> depthwise_;
};

Sizes plan_sizes(Plan& plan, const ir::Shape& input, const ir::Shape& weight,
                 const ir::Shape& output) {
  const bool is_transposed = plan.attribute("transposed").as<bool>();
  const auto groups = plan.attribute("groups").as<std::int64_t>();
  const ir::Shape& wide = is_transposed ? output : input;
  const ir::Shape& narrow = is_transposed ? input : output;
  require(weight.size() >= 3 && wide.size() == weight.size() && narrow.size() == weight.size() &&
              groups > 0 && wide[0] == narrow[0] && wide[1] == weight[1] * groups &&
              narrow[1] == weight[0] && weight[0] % groups == 0,
          "the shapes do not fit together");
  const auto plane = [](const ir::Shape& shape) {
    return ir::Shape(shape.begin() + 2, shape.end());
  };
  Windows::plan(plan, plane(wide), plane(narrow), plane(weight));
  const Sizes sizes{wide[0],
                    groups,
                    weight[1],
                    weight[0] / groups,
                    ir::element_count(plane(weight)),
                    ir::element_count(plane(narrow))};
  plan.set("sizes",
           ir::dense_array({sizes.batch, groups, sizes.wide_channels, sizes.narrow_channels}));
  plan.pass("transposed");
  return sizes;
}

void plan_forward(Plan& plan) {
  const ir::Shape input = plan.floats("input");
  const ir::Shape weight = plan.floats("weight");
  const ir::Shape output = plan.next_result().shape;
  plan_sizes(plan, input, weight, output);
  plan.optional_floats("bias", {output[1]});
  plan.float_result("output", output);
}

void forward(const Call& call) {
  const Input input = call.input("input");
  const Convolution convolution(call, input);
  const auto direction = call.flag("transposed") ? &Convolution::to_wide : &Convolution::to_narrow;
  (convolution.*direction)(input, call.input("weight"), call.input("bias"), call.output("output"));
}

void plan_backward(Plan& plan) {
  const ir::Shape output = plan.floats("gradient");
  const ir::Shape input = plan.floats("input");
  const ir::Shape weight = plan.floats("weight");
  const Sizes sizes = plan_sizes(plan, input, weight, output);
  plan.optional_float_result("grad_input", input);
  if (plan.gives("grad_weight") &&
      (sizes.weight_parts() > 1 || plan.next_result().dtype != ir::DType::F32)) {
    plan.reserve_scratch(sizes.weight_parts() * ir::element_count(weight));
  }
  plan.optional_float_result("grad_weight", weight);
  plan.optional_float_result("grad_bias", {output[1]});
  plan.set("output_sizes", ir::dense_array({output[0], output[1],
                                            ir::element_count(output) / output[0] / output[1]}));
}

void backward(const Call& call) {
  const Input gradient = call.input("gradient");
  const Input input = call.input("input");
  const bool is_transposed = call.flag("transposed");
  const Convolution convolution(call, input);
  if (const Output result = call.output("grad_input")) {
    const auto direction = is_transposed ? &Convolution::to_narrow : &Convolution::to_wide;
    (convolution.*direction)(gradient, call.input("weight"), {}, result);
  }
  if (const Output result = call.output("grad_weight")) {
    convolution.to_weight(is_transposed ? gradient : input, is_transposed ? input : gradient,
                          result);
  }
  if (const Output result = call.output("grad_bias")) {
    const auto sizes = call.integers("output_sizes");
    call.parallel_for(sizes[1], grain_for(sizes[0] * sizes[2]), [=](auto begin, auto end) {
      for (auto channel = begin; channel < end; ++channel) {
        result.set(channel, sum_of(gradient + channel * sizes[2],
                                   {sizes[2], sizes[0], sizes[1] * sizes[2]}));
      }
    });
  }
}

const Registration kForward("convolution", {.version = 1, .plan = plan_forward, .run = forward});
const Registration kBackward("convolution_backward",
                             {.version = 2, .plan = plan_backward, .run = backward});

}  // namespace
}  // namespace wholeop::kernels::convolution

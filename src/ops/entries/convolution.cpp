// Convolutions in any number of dimensions, and their gradients.
//
// Tensors are (batch, channels, positions...), and weights (outputs, inputs of a group, taps...).
#include <string>
#include <utility>

#include "ir/partitioning.h"
#include "ops/catalogue.h"
#include "ops/formulas/windows.h"
#include "ops/specification.h"
#include "ops/tidy.h"

namespace wholeop::ops {
namespace {

/// XLA's CPU backend runs one small matrix product for each group. With one channel a group, a sum
/// of shifted copies is over ten times as fast, but its program grows with the kernel.
constexpr std::int64_t kMostShifts = 64;

bool is_done_by_shifts(const Shape& weight, std::int64_t groups) {
  return groups > 1 && weight[0] == groups && weight[1] == 1 &&
         ir::element_count(weight) <= groups * kMostShifts;
}

/// For each tap in row-major order, the element that it meets in each window.
Values shifts(Value x, const Windows& windows) {
  const std::int64_t rank = x.rank();
  const Value padded = pad(x, 0, filled_to(rank, windows.padding, 0),
                           filled_to(rank, windows.padding_after(x.shape()), 0), Dims(rank, 0));
  Values all;
  for (std::int64_t tap = 0; tap < ir::element_count(windows.size); ++tap) {
    Dims starts(rank, 0);
    Dims limits = x.shape();
    for (std::int64_t i = windows.rank() - 1, rest = tap; i >= 0; rest /= windows.size[i--]) {
      starts[i + 2] = rest % windows.size[i] * windows.dilation[i];
      limits[i + 2] = starts[i + 2] + (windows.count[i] - 1) * windows.stride[i] + 1;
    }
    all.push_back(slice(padded, starts, limits, filled_to(rank, windows.stride, 1)));
  }
  return all;
}

Value depthwise(Value x, Value weight, const Windows& windows) {
  const Value taps = planes(weight, windows.rank());
  Shape column(x.rank(), 1);
  column[1] = x.size(1);
  const Values shifted = shifts(x, windows);
  const auto term = [&](std::int64_t i) {
    return shifted[i] * reshape(narrow(taps, 1, i, 1), column);
  };
  Value total = term(0);
  for (std::int64_t i = 1; i < std::ssize(shifted); ++i) total = total + term(i);
  return total;
}

/// The StableHLO op, over `spaced(x, spacing)`.
Value emit_convolution(Value x, Value weight, const Windows& windows, std::int64_t groups,
                       const Dims& spacing) {
  Shape spread = last(x.shape(), windows.rank());
  for (std::int64_t i = 0; i < windows.rank(); ++i) spread[i] = (spread[i] - 1) * spacing[i] + 1;
  Shape shape = with_last(x.shape(), windows.count);
  shape[1] = weight.size(0);
  const std::string positions = ir::join(ir::dims_between(0, windows.rank())) + ']';
  const ir::Verbatim numbers{"#stablehlo.conv<[b, f, " + positions + "x[o, i, " + positions +
                             "->[b, f, " + positions + '>'};
  const ir::Precision precision =
      x.builder->relaxes_convolutions ? x.builder->precision : ir::Precision::Highest;
  // Where positions are split, XLA can count a part twice, or abort.
  const auto whole = [](Value value) {
    return whole_along(value, ir::dims_between(2, value.rank()));
  };
  return whole(x.builder->emit("convolution", {whole(x), whole(weight)},
                               {widened(x.dtype()), shape},
                               {{"dimension_numbers", numbers},
                                {"window_strides", ir::dense_array(windows.stride)},
                                {"padding", windows.padding_pairs(spread, windows.rank())},
                                {"lhs_dilation", ir::dense_array(spacing)},
                                {"rhs_dilation", ir::dense_array(windows.dilation)},
                                {"feature_group_count", groups},
                                {"batch_group_count", std::int64_t{1}},
                                precision_config(x.dtype(), precision)}));
}

/// As emit_convolution. XLA's CPU backend is many times slower in three dimensions than in two, so
/// the windows along the depth join the batch, and their taps the channels.
Value slide(Value x, Value weight, const Windows& windows, std::int64_t groups,
            const Dims& spacing) {
  if (windows.rank() != 3) return emit_convolution(x, weight, windows, groups, spacing);
  const std::int64_t count = windows.count[0];
  const std::int64_t taps = windows.size[0];
  const Value spread = spaced(x, {spacing[0], 1, 1});
  const Value padded = pad(spread, 0, {0, 0, windows.padding[0], 0, 0},
                           {0, 0, windows.padding_after(spread.shape())[0], 0, 0}, Dims(5, 0));
  const Value depths = counting(*x.builder, count, 0, 2, windows.stride[0]) +
                       counting(*x.builder, taps, 1, 2, windows.dilation[0]);
  const Value layers = reshape(transpose(gather(padded, {2}, {depths}), {2, 0, 3, 1, 4, 5}),
                               {x.size(0) * count, x.size(1) * taps, x.size(3), x.size(4)});
  const Shape kernel{weight.size(0), weight.size(1) * taps, weight.size(3), weight.size(4)};
  const Windows flat{last(windows.size, 2), last(windows.stride, 2), last(windows.padding, 2),
                     last(windows.dilation, 2), last(windows.count, 2)};
  const Value y = emit_convolution(layers, reshape(weight, kernel), flat, groups, last(spacing, 2));
  return transpose(reshape(y, {x.size(0), count, y.size(1), y.size(2), y.size(3)}),
                   {0, 2, 1, 3, 4});
}

Value convolve(Value x, Value weight, const Windows& windows, std::int64_t groups) {
  if (is_done_by_shifts(weight.shape(), groups)) return depthwise(wide(x), wide(weight), windows);
  return slide(x, weight, windows, groups, Dims(windows.rank(), 1));
}

/// From (groups * a, b, ...) to (groups * b, a, ...).
Value swap_within_groups(Value x, std::int64_t groups) {
  Shape shape = x.shape();
  const std::int64_t a = shape[0] / groups;
  const std::int64_t b = shape[1];
  shape[0] = groups * b;
  shape[1] = a;
  const Value split = reshape(x, {groups, a, b, x.elements() / (groups * a * b)});
  return reshape(transpose(split, {0, 2, 1, 3}), shape);
}

Value swap_first_two(Value x) {
  Dims order = ir::dims_between(0, x.rank());
  std::swap(order[0], order[1]);
  return transpose(x, order);
}

/// The transpose of `convolve`, which is also the gradient of its input.
Value convolve_transposed(Value y, Value weight, const Windows& windows, std::int64_t groups,
                          const Shape& shape) {
  const Value flipped = reverse(swap_within_groups(weight, groups), ir::dims_between(2, y.rank()));
  const Windows back = reversed(windows, shape);
  if (is_done_by_shifts(weight.shape(), groups)) {
    return depthwise(spaced(wide(y), windows.stride), wide(flipped), back);
  }
  return slide(y, flipped, back, groups, windows.stride);
}

Value weight_gradient(Value x, Value grad, const Windows& windows, std::int64_t groups,
                      const Shape& shape) {
  if (is_done_by_shifts(shape, groups)) {
    Values taps = shifts(wide(x), windows);
    grad = wide(grad);
    for (Value& tap : taps) {
      tap = reshape(sum(tap * grad, ir::other_dims(x.rank(), {1})), {groups, 1});
    }
    return concatenate(taps, 1);
  }
  // The gradient is the kernel, and the batch takes the place of a group's channels. StableHLO's
  // batch groups would say the same, but XLA's CPU backend takes up to 200 times as long over them.
  const Value split = reshape(x, {x.size(0), groups, shape[1], planes(x, windows.rank()).size(1)});
  Shape regrouped = x.shape();
  regrouped[0] = shape[1];
  regrouped[1] = groups * x.size(0);
  const Windows over_taps{.size = windows.count,
                          .stride = windows.dilation,
                          .padding = windows.padding,
                          .dilation = windows.stride,
                          .count = windows.size};
  return swap_first_two(slide(reshape(transpose(split, {2, 1, 0, 3}), regrouped),
                              swap_first_two(grad), over_taps, groups, Dims(windows.rank(), 1)));
}

/// `narrow_shape` is that of the output, or of the input if the convolution is transposed.
Windows windows_of(Context& op, Value weight, const Shape& narrow_shape) {
  const std::int64_t rank = weight.rank() - 2;
  return {.size = last(weight.shape(), rank),
          .stride = per_dimension(op, "stride", rank),
          .padding = per_dimension(op, "padding", rank),
          .dilation = per_dimension(op, "dilation", rank),
          .count = last(narrow_shape, rank)};
}

Splits by_sample(const Call& call) {
  return split_by_letters(call, {{"input", "b"}, {"grad_output", "b"}}, {"b"});
}

void with_one_tap(Sizes& sizes) {
  for (size_t i = 2; i < sizes["weight"].size(); ++i) sizes["weight"][i] = 1;
}

[[maybe_unused]] const bool kAreTidy = tidy_from(2, {"convolution_backward"}, {"bias_sizes"});

}  // namespace

WHOLEOP_SPECIFY(convolution, R"(
A convolution in any number of dimensions, or the transpose of one. The weight is not flipped.

def correlate(x):
    count = shape(input if transposed else output)[2:]
    patches = windows(x, shape(weight)[2:], stride, padding, dilation, 0, count=count)
    filters = reshape(weight, [groups, -1, shape(weight)[1], shape(patches)[3]])
    patches = reshape(patches, [len(x), groups, -1, *shape(patches)[2:]])
    return einsum("ngcpt,goct->ngop", patches, filters)
y = adjoint(correlate, input, shape(output)) if transposed else correlate(input)
output = reshape(y, shape(output)) + default(along(bias, 1, input), 0)

input: Floats, as [batch, channels, ...].
weight: [outputs, channels / groups, ...], or if transposed [channels, outputs / groups, ...].
bias: One number for each output channel.
stride, padding, dilation: One number for each dimension of the window, or one for all.
transposed: Whether it is the transpose.
output_padding: If transposed, by how much the result is longer.
groups: Into how many independent runs the channels are divided.
-> output: [batch, outputs, ...].

rank(input) == rank(weight)
shape(input)[1] == (shape(weight)[0] if transposed else shape(weight)[1] * groups)
shape(bias) == [shape(output)[1]]
)");
WHOLEOP_COMPOSITE(convolution, 1, .convolves = true, .miniature = with_one_tap,
                  .splits = by_sample) {
  op.ignore({"output_padding"});
  const Value x = op.raw("input");
  const Value weight = op.raw("weight");
  const Shape& shape = op.result().shape;
  const bool is_transposed = op.flag("transposed");
  const std::int64_t groups = op.integer("groups");
  const Windows windows = windows_of(op, weight, is_transposed ? x.shape() : shape);
  if (op.result().elements() == 0) {
    op.ignore({"bias"});
    return op.constant(0.0, shape);
  }
  const Value y = is_transposed ? convolve_transposed(x, weight, windows, groups, shape)
                                : convolve(x, weight, windows, groups);
  return op.has("bias") ? y + broadcast_in_dim(op.tensor("bias"), shape, {1}) : y;
}

WHOLEOP_SPECIFY(convolution_backward, R"(
grad_input, grad_weight = gradients("input", "weight")
grad_bias = sum(grad_output, [0, *range(2, rank(input))])
)");
WHOLEOP_COMPOSITE(convolution_backward, 2,
                  .result_names = {"grad_input", "grad_weight", "grad_bias"}, .convolves = true,
                  .miniature = with_one_tap, .splits = by_sample) {
  op.ignore({"output_padding"});
  const Value grad = op.raw("grad_output");
  const Value x = op.raw("input");
  const Value weight = op.raw("weight");
  const bool is_transposed = op.flag("transposed");
  const std::int64_t groups = op.integer("groups");
  const Windows windows = windows_of(op, weight, (is_transposed ? x : grad).shape());
  Value grad_input = op.constant(0.0);
  Value grad_weight = grad_input;
  if (grad.elements() == 0) return {grad_input, grad_weight, op.constant(0.0)};

  if (op.gives("grad_input")) {
    grad_input = is_transposed ? convolve(grad, weight, windows, groups)
                               : convolve_transposed(grad, weight, windows, groups, x.shape());
  }
  if (op.gives("grad_weight")) {
    grad_weight = is_transposed ? weight_gradient(grad, x, windows, groups, weight.shape())
                                : weight_gradient(x, grad, windows, groups, weight.shape());
  }
  return {grad_input, grad_weight, sum(wide(grad), ir::other_dims(grad.rank(), {1}))};
}

// The input is (time, batch, channels), and the weight (taps, inputs, outputs).
WHOLEOP_COMPOSITE(conv_tbc, 1, .convolves = true) {
  const Value x = transpose(op.raw("self"), {1, 2, 0});
  const Value weight = transpose(op.raw("weight"), {2, 1, 0});
  const Value bias = op.tensor("bias");
  const Windows windows{.size = {weight.size(2)},
                        .stride = {1},
                        .padding = {op.integer("pad")},
                        .dilation = {1},
                        .count = {op.result().shape[0]}};
  if (x.elements() == 0 || weight.elements() == 0 || op.result().elements() == 0) return bias;
  return transpose(convolve(x, weight, windows, 1), {2, 0, 1}) + bias;
}

}  // namespace wholeop::ops

// Layer, RMS, batch, group and weight norms, and their gradients.
#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "ops/catalogue.h"
#include "ops/formulas/common.h"
#include "ops/specification.h"
#include "ops/tidy.h"
#include "ops/versions.h"

namespace wholeop::ops {
namespace {

struct Moments {
  Value mean;
  Value variance;
};

/// In two passes, since one loses the variance when the mean is large.
Moments moments(Value x, const Dims& dims) {
  const Value average = mean(x, dims, true);
  const Value centred = x - average;
  return {average, mean(centred * centred, dims, true)};
}

/// Eager's batch norm adds `eps` in float64, so one that float32 would lose still counts.
Value inverse_deviation(Value variance, double eps) {
  const Value rstd = rsqrt(variance + eps);
  if (eps <= 0 || eps >= std::numeric_limits<float>::min()) return rstd;
  return select(equal(variance, 0), 1 / std::sqrt(eps), rstd);
}

/// The gradient of the input, from that of the normalized input.
Value normalize_backward(Value grad, Value normalized, Value rstd, const Dims& dims) {
  return rstd * (grad - mean(grad, dims, true) - normalized * mean(grad * normalized, dims, true));
}

Dims normalized_dims(Context& op, Value x) {
  const auto count = std::ssize(op.attribute("normalized_shape").as<ir::List>());
  return ir::dims_between(x.rank() - count, x.rank());
}

/// An argument with one element for each channel, shaped to broadcast against `x`.
Value per_channel(Context& op, std::string_view name, Value x) {
  Shape shape(x.rank(), 1);
  shape[1] = x.size(1);
  const Value flat = op.tensor(name);
  if (flat.elements() != x.size(1)) throw std::logic_error("expected one element a channel");
  return reshape(flat, shape);
}

bool has_rows(const Call& call) {
  return ir::element_count(ir::get(call.attributes, "normalized_shape").integers()) > 0;
}

/// As (batch, group, channel in group, position).
Value grouped(Context& op, std::string_view name) {
  const Value x = op.tensor(name);
  const std::int64_t groups = op.integer("num_groups");
  const Shape positions = ir::pick(x.shape(), ir::dims_between(2, x.rank()));
  return reshape(x, {x.size(0), groups, x.size(1) / groups, ir::element_count(positions)});
}

/// An argument with one element for each channel, shaped to broadcast against a grouped `x`.
Value per_grouped_channel(Context& op, std::string_view name, Value x) {
  return reshape(op.tensor(name), {x.size(1), x.size(2), 1});
}

/// An argument with one element for each slice of `v` along `dim`, shaped to broadcast against it.
Value per_slice(Context& op, std::string_view name, Value v) {
  Shape shape(v.rank(), 1);
  const std::int64_t dim = op.integer("dim");
  shape.at(dim) = v.size(dim);
  return reshape(op.tensor(name), shape);
}

Splits by_row(const Call& call) {
  return split_rows(call, std::ssize(get(call.attributes, "normalized_shape").as<ir::List>()));
}

/// In training the statistics are over the whole batch.
Splits by_channel(const Call& call) {
  const bool training = get(call.attributes, "training").as<bool>();
  const std::string_view data = training ? ".c" : "bc";
  return split_by_letters(call,
                          {{"input", data},
                           {"grad_output", data},
                           {"weight", "c"},
                           {"bias", "c"},
                           {"running_mean", "c"},
                           {"running_var", "c"},
                           {"save_mean", "c"},
                           {"save_invstd", "c"}},
                          {data, "c", "c", "c", "c"});
}

Splits by_sample(const Call& call) {
  const std::string_view others = call.find("grad_output") ? "" : "b";
  return split_by_letters(call,
                          {{"input", "b"}, {"grad_output", "b"}, {"mean", "b"}, {"rstd", "b"}},
                          {"b", others, others});
}

/// ATen takes the numbers of samples and channels as arguments, which may not be the input's.
bool has_whole_groups(const Call& call) {
  const auto groups = ir::get(call.attributes, "num_groups").as<std::int64_t>();
  const Shape& shape = call.type("input").shape;
  const ir::Type& mean = call.find("mean") ? call.type("mean") : call.results.at(1).type;
  const auto is_per_channel = [&](const auto& each) {
    return each.type.rank() != 1 || each.type.shape[0] == shape[1];
  };
  return groups > 0 && shape.size() >= 2 && shape[1] % groups == 0 &&
         mean.elements() == shape[0] * groups &&
         std::ranges::all_of(call.operands, is_per_channel) &&
         std::ranges::all_of(call.results, is_per_channel);
}

void with_one_group(Sizes& sizes) {
  sizes["HxW"] = {ir::Type{{}, sizes["input"]}.elements() / 4};
  sizes["mean"] = sizes["rstd"] = {2, 1};
}

[[maybe_unused]] const bool kAreTidy =
    tidy_from(2, {"layer_norm_backward", "batch_norm_backward"}) &&
    tidy_from(3, {"rms_norm_backward"}) &&
    tidy_from(2, {"group_norm", "group_norm_backward"}, {"N", "C", "HxW"});

}  // namespace

WHOLEOP_SPECIFY(layer_norm, R"(
Gives each row a mean of 0 and a variance of 1, and then scales and shifts it.

row = range(rank(input) - len(normalized_shape), rank(input))
mean = average(input, row)
rstd = 1 / sqrt(average((input - mean) ** 2, row) + eps)
output = (input - mean) * rstd * default(weight, 1) + default(bias, 0)

input: Floats.
weight, bias: The scale and the shift.
normalized_shape: The last sizes of `input`, which make a row.
eps: Added to the variance.
-> output: The normalized values.
-> mean, rstd: Each row's mean and inverse standard deviation, with size 1 in the row's dimensions.

shape(input)[-len(normalized_shape) :] == normalized_shape
shape(weight) == normalized_shape
shape(bias) == normalized_shape
shape(output) == shape(input)
)");
WHOLEOP_COMPOSITE(layer_norm, 1, .aten = {"native_layer_norm"}, .keeps_sizes = true,
                  .accepts = has_rows, .splits = by_row) {
  const Value x = op.tensor("input");
  const auto [average, variance] = moments(x, normalized_dims(op, x));
  const Value rstd = rsqrt(variance + op.number("eps"));
  Value y = (x - average) * rstd;
  if (op.has("weight")) y = y * op.tensor("weight");
  if (op.has("bias")) y = y + op.tensor("bias");
  return {y, average, rstd};
}

WHOLEOP_SPECIFY(layer_norm_backward, R"(
The gradients of `layer_norm`. The values of `bias` do not count.

rows = range(rank(input) - len(normalized_shape))
row = range(len(rows), rank(input))
y, g = (input - mean) * rstd, grad_output * default(weight, 1)
grad_input = rstd * (g - average(g, row) - y * average(g * y, row))
grad_weight, grad_bias = sum(grad_output * y, rows), sum(grad_output, rows)
)");
WHOLEOP_COMPOSITE(layer_norm_backward, 2, .aten = {"native_layer_norm_backward"},
                  .result_names = {"grad_input", "grad_weight", "grad_bias"}, .keeps_sizes = true,
                  .accepts = has_rows, .splits = by_row) {
  op.ignore({"bias"});
  const Value grad = op.tensor("grad_output");
  const Value x = op.tensor("input");
  const Dims inner = normalized_dims(op, x);
  const Dims outer = ir::other_dims(x.rank(), inner);
  const Value rstd = op.tensor("rstd");
  const Value normalized = (x - op.tensor("mean")) * rstd;
  const Value scaled = op.has("weight") ? grad * op.tensor("weight") : grad;
  return {normalize_backward(scaled, normalized, rstd, inner), sum(grad * normalized, outer),
          sum(grad, outer)};
}

[[maybe_unused]] static const bool kAreExtended =
    extend_by("rms_norm", 2, {"min_rms"}) && extend_by("rms_norm_backward", 4, {"min_rms"});

WHOLEOP_SPECIFY(rms_norm, R"(
Divides each row by its root mean square, and then scales it.

row = range(rank(input) - len(normalized_shape), rank(input))
rstd = 1 / maximum(sqrt(average(input**2, row) + default(eps, epsilon)), default(min_rms, 0))
output = input * rstd * default(weight, 1)

input: Floats.
weight: The scale.
normalized_shape: The last sizes of `input`, which make a row.
eps: Added to the mean square.
min_rms: A floor under the divisor, as `F.normalize` has one.
-> output: The normalized values.
-> rstd: What each row was multiplied by, with size 1 in the row's dimensions.

shape(input)[-len(normalized_shape) :] == normalized_shape
shape(weight) == normalized_shape
shape(output) == shape(input)
)");
WHOLEOP_COMPOSITE(rms_norm, 2, .aten = {"_fused_rms_norm"}, .more_attributes = "min_rms: f64?",
                  .keeps_sizes = true, .splits = by_row) {
  const Value x = op.tensor("input");
  const double rounding = x.dtype() == DType::F64 ? std::numeric_limits<double>::epsilon()
                                                  : std::numeric_limits<float>::epsilon();
  const double eps = op.has("eps") ? op.number("eps") : rounding;
  Value rstd = rsqrt(mean(x * x, normalized_dims(op, x), true) + eps);
  if (op.has("min_rms")) rstd = minimum(rstd, 1 / op.number("min_rms"));
  return {op.has("weight") ? x * rstd * op.tensor("weight") : x * rstd, rstd};
}

WHOLEOP_SPECIFY(rms_norm_backward, R"(
rows = range(rank(input) - len(normalized_shape))
y, g = input * rstd, grad_output * default(weight, 1)
along = average(g * y, range(len(rows), rank(input)))
if min_rms is not None:
    along = where(rstd >= round_like(1 / min_rms, rstd), 0, along)
grad_input, grad_weight = rstd * (g - y * along), sum(grad_output * y, rows)
)");
WHOLEOP_COMPOSITE(rms_norm_backward, 4, .aten = {"_fused_rms_norm_backward"},
                  .more_attributes = "min_rms: f64?", .result_names = {"grad_input", "grad_weight"},
                  .keeps_sizes = true, .splits = by_row) {
  const Value grad = op.tensor("grad_output");
  const Value x = op.tensor("input");
  const Dims inner = normalized_dims(op, x);
  const Value rstd = op.tensor("rstd");
  const Value normalized = x * rstd;
  const Value scaled = op.has("weight") ? grad * op.tensor("weight") : grad;
  Value along = mean(scaled * normalized, inner, true);
  if (op.has("min_rms")) along = select(rstd >= 1 / op.number("min_rms"), 0, along);
  return {rstd * (scaled - normalized * along),
          sum(grad * normalized, ir::other_dims(x.rank(), inner))};
}

WHOLEOP_SPECIFY(batch_norm, R"(
Normalizes each channel, over the batch in training and by its running statistics otherwise.

others = [0, *range(2, rank(input))]
mean, variance = along(running_mean, 1, input), along(running_var, 1, input)
if training:
    count = size(input) / shape(input)[1]
    save_mean = average(input, others)
    spread = average((input - save_mean) ** 2, others)
    if running_mean is not None:
        running_mean = mean + momentum * (save_mean - mean)
        running_var = variance + momentum * (spread * count / (count - 1) - variance)
    mean, variance, save_invstd = save_mean, spread, 1 / sqrt(spread + eps)
y = (input - mean) / sqrt(variance + eps)
output = y * default(along(weight, 1, input), 1) + default(along(bias, 1, input), 0)

input: Floats, as [batch, channels, ...].
weight, bias: The scale and the shift of each channel.
running_mean, running_var: The running statistics of each channel.
training: Whether the batch's own statistics are used.
momentum: The batch's share in the new running statistics.
eps: Added to the variance.
-> output: The normalized values.
-> save_mean, save_invstd: The batch's statistics in training, and otherwise empty.
-> running_mean, running_var: The new running statistics, in training.

rank(input) >= 2
shape(weight) == [shape(input)[1]]
shape(running_mean) == shape(running_var) == [shape(input)[1]]
shape(output) == shape(input)
)");
// The schema declares no mutation, yet training updates the running statistics.
WHOLEOP_COMPOSITE(batch_norm, 1,
                  .aten = {"native_batch_norm", "_native_batch_norm_legit",
                           "_native_batch_norm_legit.no_stats"},
                  .result_names = {"output", "save_mean", "save_invstd", "running_mean",
                                   "running_var"},
                  .updates = {"running_mean", "running_var"}, .updates_if = "training",
                  .keeps_sizes = true, .accepts = has_elements, .splits = by_channel) {
  const Value x = op.tensor("input");
  const Dims dims = ir::other_dims(x.rank(), {1});
  const double momentum = op.number("momentum");
  const bool training = op.flag("training");
  const auto [average, variance] =
      training ? moments(x, dims)
               : Moments{per_channel(op, "running_mean", x), per_channel(op, "running_var", x)};
  const double eps = op.number("eps");
  Value rstd = training ? inverse_deviation(variance, eps) : rsqrt(variance + eps);
  if (training && eps == 0) rstd = select(equal(variance, 0), 0, rstd);
  Value y = (x - average) * rstd;
  if (op.has("weight")) y = y * per_channel(op, "weight", x);
  if (op.has("bias")) y = y + per_channel(op, "bias", x);
  if (!training) return {y, op.constant(0.0), op.constant(0.0)};

  const auto running = [&](std::string_view name, Value batch) {
    return op.has(name) ? momentum * batch + (1 - momentum) * per_channel(op, name, x) : batch;
  };
  const auto count = static_cast<double>(ir::element_count(ir::pick(x.shape(), dims)));
  return {y, average, rstd, running("running_mean", average),
          running("running_var", variance * count / (count - 1))};
}

WHOLEOP_SPECIFY(batch_norm_backward, R"(
others = [0, *range(2, rank(input))]
rstd = along(save_invstd if training else 1 / sqrt(running_var + eps), 1, input)
y = (input - along(save_mean if training else running_mean, 1, input)) * rstd
g = grad_output * default(along(weight, 1, input), 1)
grad_input = rstd * (g - average(g, others) - y * average(g * y, others) if training else g)
grad_weight, grad_bias = sum(grad_output * y, others), sum(grad_output, others)
)");
WHOLEOP_COMPOSITE(batch_norm_backward, 2, .aten = {"native_batch_norm_backward"},
                  .result_names = {"grad_input", "grad_weight", "grad_bias"}, .keeps_sizes = true,
                  .accepts = has_elements, .splits = by_channel) {
  // Training reads the saved statistics, and evaluation the running ones.
  op.ignore({"running_mean", "running_var", "save_mean", "save_invstd"});
  const Value grad = op.tensor("grad_output");
  const Value x = op.tensor("input");
  const Dims dims = ir::other_dims(x.rank(), {1});
  const bool training = op.flag("training");
  const double eps = op.number("eps");
  const Value rstd = training ? per_channel(op, "save_invstd", x)
                              : inverse_deviation(per_channel(op, "running_var", x), eps);
  const Value normalized = (x - per_channel(op, training ? "save_mean" : "running_mean", x)) * rstd;
  const Value grad_weight = sum(grad * normalized, dims, true);
  const Value grad_bias = sum(grad, dims, true);
  const Value factor = op.has("weight") ? rstd * per_channel(op, "weight", x) : rstd;
  if (!training) return {grad * factor, grad_weight, grad_bias};
  // A channel has one weight, so these two sums are all that the input's gradient needs.
  const auto count = static_cast<double>(ir::element_count(ir::pick(x.shape(), dims)));
  return {(grad - grad_bias / count - normalized * (grad_weight / count)) * factor, grad_weight,
          grad_bias};
}

WHOLEOP_SPECIFY(group_norm, R"(
Normalizes each group of channels in each sample, and then scales and shifts each channel.

x = reshape(input, [shape(input)[0], num_groups, -1])
mean = average(x, 2)
rstd = 1 / sqrt(average((x - mean) ** 2, 2) + eps)
y = reshape((x - mean) * rstd, shape(input))
output = y * default(along(weight, 1, input), 1) + default(along(bias, 1, input), 0)

input: Floats, as [batch, channels, ...].
weight, bias: The scale and the shift of each channel.
num_groups: Into how many runs the channels are divided.
eps: Added to the variance.
-> output: The normalized values.
-> mean, rstd: Each group's mean and inverse standard deviation.

shape(input)[1] % num_groups == 0
shape(weight) == [shape(input)[1]]
shape(mean) == shape(rstd) == [shape(input)[0], num_groups]
shape(output) == shape(input)
)");
WHOLEOP_COMPOSITE(group_norm, 2, .aten = {"native_group_norm"}, .keeps_sizes = true,
                  .miniature = with_one_group, .accepts = has_whole_groups, .splits = by_sample) {
  const Value x = grouped(op, "input");
  const auto [average, variance] = moments(x, {2, 3});
  const Value rstd = rsqrt(variance + op.number("eps"));
  Value y = (x - average) * rstd;
  if (op.has("weight")) y = y * per_grouped_channel(op, "weight", x);
  if (op.has("bias")) y = y + per_grouped_channel(op, "bias", x);
  return {y, average, rstd};
}

WHOLEOP_SPECIFY(group_norm_backward, R"(
groups, others = [shape(input)[0], num_groups, -1], [0, *range(2, rank(input))]
y = (reshape(input, groups) - mean[..., None]) * rstd[..., None]
g = reshape(grad_output * default(along(weight, 1, input), 1), groups)
grad_input = rstd[..., None] * (g - average(g, 2) - y * average(g * y, 2))
grad_weight = sum(grad_output * reshape(y, shape(input)), others)
grad_bias = sum(grad_output, others)
)");
WHOLEOP_COMPOSITE(group_norm_backward, 2, .aten = {"native_group_norm_backward"},
                  .result_names = {"grad_input", "grad_weight", "grad_bias"}, .keeps_sizes = true,
                  .miniature = with_one_group, .accepts = has_whole_groups, .splits = by_sample) {
  const Value grad = grouped(op, "grad_output");
  const Value x = grouped(op, "input");
  const Shape per_group{x.size(0), x.size(1), 1, 1};
  const Value rstd = reshape(op.tensor("rstd"), per_group);
  const Value normalized = (x - reshape(op.tensor("mean"), per_group)) * rstd;
  const Value scaled = op.has("weight") ? grad * per_grouped_channel(op, "weight", x) : grad;
  return {normalize_backward(scaled, normalized, rstd, {2, 3}), sum(grad * normalized, {0, 3}),
          sum(grad, {0, 3})};
}

WHOLEOP_COMPOSITE(weight_norm, 1, .aten = {"_weight_norm_interface"}) {
  const Value v = op.tensor("v");
  const Value norm = sqrt(sum(v * v, ir::other_dims(v.rank(), {op.integer("dim")}), true));
  return {v * (per_slice(op, "g", v) / norm), norm};
}

WHOLEOP_COMPOSITE(weight_norm_backward, 1, .aten = {"_weight_norm_interface_backward"}) {
  const Value grad = op.tensor("grad_w");
  const Value v = op.tensor("saved_v");
  const Value norm = per_slice(op, "saved_norms", v);
  const Value grad_g = sum(grad * v, ir::other_dims(v.rank(), {op.integer("dim")}), true) / norm;
  return {per_slice(op, "saved_g", v) / norm * (grad - v * (grad_g / norm)), grad_g};
}

}  // namespace wholeop::ops

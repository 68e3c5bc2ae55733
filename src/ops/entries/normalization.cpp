// Layer, RMS, batch, group and weight norms, and their gradients.
#include <cmath>
#include <limits>
#include <stdexcept>

#include "ops/catalogue.h"
#include "ops/formulas/common.h"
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
  const std::int64_t groups = op.integer("group");
  return reshape(op.tensor(name),
                 {op.integer("N"), groups, op.integer("C") / groups, op.integer("HxW")});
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
  const bool training =
      get(call.attributes, call.find("grad_out") ? "train" : "training").as<bool>();
  const std::string_view data = training ? ".c" : "bc";
  return split_by_letters(call,
                          {{"input", data},
                           {"grad_out", data},
                           {"weight", "c"},
                           {"bias", "c"},
                           {"running_mean", "c"},
                           {"running_var", "c"},
                           {"save_mean", "c"},
                           {"save_invstd", "c"}},
                          {data, "c", "c", "c", "c"});
}

Splits by_sample(const Call& call) {
  const std::string_view others = call.find("grad_out") ? "" : "b";
  Splits splits =
      split_by_letters(call, {{"input", "b"}, {"grad_out", "b"}, {"mean", "b"}, {"rstd", "b"}},
                       {"b", others, others});
  splits.sizes["N"] = 'b';
  return splits;
}

bool has_whole_groups(const Call& call) {
  const auto size = [&](const char* name) {
    return ir::get(call.attributes, name).as<std::int64_t>();
  };
  return size("group") > 0 && size("C") % size("group") == 0 &&
         call.type("input").elements() == ir::element_count({size("N"), size("C"), size("HxW")});
}

void with_one_group(Sizes& sizes) {
  sizes["HxW"] = {ir::Type{{}, sizes["input"]}.elements() / 4};
  sizes["mean"] = sizes["rstd"] = {2, 1};
}

}  // namespace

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

WHOLEOP_COMPOSITE(layer_norm_backward, 1, .aten = {"native_layer_norm_backward"},
                  .result_names = {"grad_input", "grad_weight", "grad_bias"}, .keeps_sizes = true,
                  .accepts = has_rows, .splits = by_row) {
  op.ignore({"bias", "output_mask"});
  const Value grad = op.tensor("grad_out");
  const Value x = op.tensor("input");
  const Dims inner = normalized_dims(op, x);
  const Dims outer = ir::other_dims(x.rank(), inner);
  const Value rstd = op.tensor("rstd");
  const Value normalized = (x - op.tensor("mean")) * rstd;
  const Value scaled = op.has("weight") ? grad * op.tensor("weight") : grad;
  return {normalize_backward(scaled, normalized, rstd, inner), sum(grad * normalized, outer),
          sum(grad, outer)};
}

// `min_rms` is a floor under the divisor, as F.normalize has one. ATen's schemas lack it.
[[maybe_unused]] static const bool kAreExtended =
    extend_by("rms_norm", 2, {"min_rms"}) && extend_by("rms_norm_backward", 2, {"min_rms"});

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

WHOLEOP_COMPOSITE(rms_norm_backward, 2, .aten = {"_fused_rms_norm_backward"},
                  .more_attributes = "min_rms: f64?", .result_names = {"grad_input", "grad_weight"},
                  .keeps_sizes = true, .splits = by_row) {
  op.ignore({"output_mask"});
  const Value grad = op.tensor("grad_out");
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

WHOLEOP_COMPOSITE(batch_norm_backward, 1, .aten = {"native_batch_norm_backward"},
                  .result_names = {"grad_input", "grad_weight", "grad_bias"}, .keeps_sizes = true,
                  .accepts = has_elements, .splits = by_channel) {
  // Training reads the saved statistics, and evaluation the running ones.
  op.ignore({"output_mask", "running_mean", "running_var", "save_mean", "save_invstd"});
  const Value grad = op.tensor("grad_out");
  const Value x = op.tensor("input");
  const Dims dims = ir::other_dims(x.rank(), {1});
  const bool training = op.flag("train");
  const double eps = op.number("eps");
  const Value rstd = training ? per_channel(op, "save_invstd", x)
                              : inverse_deviation(per_channel(op, "running_var", x), eps);
  const Value normalized = (x - per_channel(op, training ? "save_mean" : "running_mean", x)) * rstd;
  const Value scaled = op.has("weight") ? grad * per_channel(op, "weight", x) : grad;
  return {training ? normalize_backward(scaled, normalized, rstd, dims) : scaled * rstd,
          sum(grad * normalized, dims), sum(grad, dims)};
}

WHOLEOP_COMPOSITE(group_norm, 1, .aten = {"native_group_norm"}, .keeps_sizes = true,
                  .miniature = with_one_group, .accepts = has_whole_groups, .splits = by_sample) {
  const Value x = grouped(op, "input");
  const auto [average, variance] = moments(x, {2, 3});
  const Value rstd = rsqrt(variance + op.number("eps"));
  Value y = (x - average) * rstd;
  if (op.has("weight")) y = y * per_grouped_channel(op, "weight", x);
  if (op.has("bias")) y = y + per_grouped_channel(op, "bias", x);
  return {y, average, rstd};
}

WHOLEOP_COMPOSITE(group_norm_backward, 1, .aten = {"native_group_norm_backward"},
                  .result_names = {"grad_input", "grad_weight", "grad_bias"}, .keeps_sizes = true,
                  .miniature = with_one_group, .accepts = has_whole_groups, .splits = by_sample) {
  op.ignore({"output_mask"});
  const Value grad = grouped(op, "grad_out");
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

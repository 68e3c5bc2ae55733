#include "device/record/miniature.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <stdexcept>

#include "device/record/arguments.h"

namespace wholeop::device {
namespace {

/// The arguments that relate sizes, each with the value under which those are equal.
std::optional<std::int64_t> trivial_value(const std::string& name) {
  static const std::map<std::string, std::int64_t> values{{"kernel_size", 1},
                                                          {"stride", 1},
                                                          {"dilation", 1},
                                                          {"step", 1},
                                                          {"groups", 1},
                                                          {"group", 1},
                                                          {"upscale_factor", 1},
                                                          {"downscale_factor", 1},
                                                          {"padding", 0},
                                                          {"output_padding", 0},
                                                          {"pad", 0},
                                                          {"offset", 0},
                                                          {"start", 0},
                                                          {"last_dim_size", 2}};
  const auto found = values.find(name);
  return found == values.end() ? std::nullopt : std::optional(found->second);
}

/// In the same order as the tensor, and with gaps or broadcast where it has them.
at::Tensor shaped_like(const at::Tensor& tensor, at::IntArrayRef sizes) {
  if (is_host_scalar(tensor)) return tensor;
  ir::Dims strides = at::infer_dense_strides(sizes, tensor.strides());
  const std::int64_t spacing = tensor.is_non_overlapping_and_dense() ? 1 : 2;
  for (std::int64_t i = 0; i < tensor.dim(); ++i) strides[i] *= tensor.stride(i) == 0 ? 0 : spacing;
  return at::detail::empty_strided_meta(sizes, strides, tensor.scalar_type());
}

}  // namespace

ops::Sizes sizes_of(const c10::FunctionSchema& schema, Arguments arguments) {
  ops::Sizes sizes;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    const c10::IValue& value = arguments[i];
    if (holds_tensor(value)) sizes[argument.name()] = value.toTensor().sizes().vec();
    if (value.isIntList()) sizes[argument.name()] = value.toIntVector();
    if (value.isInt() && (has_kind(argument, c10::TypeKind::IntType) ||
                          has_kind(argument, c10::TypeKind::SymIntType)))
      sizes[argument.name()] = {value.toInt()};
  }
  return sizes;
}

Miniature::Miniature(const Binding& binding, Arguments arguments) {
  const c10::FunctionSchema& schema = binding.op.schema();
  ops::Sizes sizes = sizes_of(schema, arguments);
  const auto rule = binding.entry.traits.miniature;
  const auto relates = [](const auto& named) { return trivial_value(named.first).has_value(); };
  if (rule == nullptr && std::ranges::none_of(sizes, relates)) ranks_.emplace(schema, arguments);
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    if (!holds_tensor(arguments[i]) && !holds_sizes(argument, arguments[i])) continue;
    ir::Dims& values = sizes.at(argument.name());
    // A constant pad that adds nothing is a copy, with other strides.
    const bool adds =
        argument.name() == "pad" && std::ranges::any_of(values, [](auto n) { return n > 0; });
    values = shrunk(std::move(values));
    if (const auto value = trivial_value(argument.name()))
      std::ranges::fill(values, adds ? 1 : *value);
  }
  if (rule != nullptr) rule(sizes);

  for (const c10::IValue& value : arguments) {
    const auto own = sizes.find(schema.arguments()[arguments_.size()].name());
    if (own != sizes.end() && (value.isInt() || value.isIntList())) {
      arguments_.push_back(value.isInt() ? c10::IValue(own->second[0]) : own->second);
      continue;
    }
    arguments_.push_back(map_tensors(value, [&](const at::Tensor& tensor) {
      return shaped_like(tensor, value.isTensor() ? own->second : shrunk(tensor.sizes().vec()));
    }));
  }
}

ir::Dims Miniature::shrunk(ir::Dims sizes) const {
  for (std::int64_t& size : sizes) size = ranks_ ? ranks_->of(size) : 2;
  return sizes;
}

ir::Shape Miniature::enlarged(at::IntArrayRef shape) const {
  ir::Shape real = shape.vec();
  for (std::int64_t& size : real) {
    if (!ranks_) throw std::out_of_range("its shapes cannot be told");
    size = ranks_->size_at(size);
  }
  return real;
}

}  // namespace wholeop::device

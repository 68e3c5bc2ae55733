// Helpers for the boxed arguments of an op.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

namespace wholeop::device {

/// Whether the tensor may stand beside the device's tensors without being on the device.
inline bool is_host_scalar(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.dim() == 0;
}

/// Whether its memory holds just what it shows.
inline bool is_stored(const at::Tensor& host) {
  return host.key_set().has_all(c10::DispatchKeySet(c10::DispatchKey::CPU)) &&
         !host.key_set().has_any(c10::python_ks | c10::functorch_transforms_ks) && !host.is_neg() &&
         !host._is_zerotensor() && host.has_storage();
}

/// As `item()`, which for the usual dtypes takes many times as long.
inline at::Scalar number_in(const at::Tensor& host) {
  if (!is_stored(host)) return host.item();
  if (host.scalar_type() == at::kDouble) return *static_cast<const double*>(host.const_data_ptr());
  if (host.scalar_type() == at::kFloat) return *static_cast<const float*>(host.const_data_ptr());
  if (host.scalar_type() == at::kLong)
    return *static_cast<const std::int64_t*>(host.const_data_ptr());
  return host.item();
}

/// False for None and for an undefined tensor, which both stand for an absent argument or result.
inline bool holds_tensor(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined();
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

inline c10::TypePtr without_optional(const c10::TypePtr& type) {
  const auto optional = type->cast<c10::OptionalType>();
  return optional ? optional->getElementType() : type;
}

inline bool has_kind(const c10::Argument& argument, c10::TypeKind kind) {
  return without_optional(argument.real_type())->kind() == kind;
}

/// Whether it is one of a factory's arguments that say where the result lies.
inline bool is_placement(const c10::Argument& argument) {
  const std::string& name = argument.name();
  return name == "layout" || name == "device" || name == "pin_memory";
}

/// `value` with `change` applied to each tensor in it.
template <typename Change>
c10::IValue map_tensors(const c10::IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  const c10::impl::GenericList mapped(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef())
    mapped.push_back(map_tensors(element, change));
  return mapped;
}

}  // namespace wholeop::device

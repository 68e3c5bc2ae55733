#include "device/record/signature.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "device/backend/memory.h"
#include "device/backend/tensor.h"
#include "device/record/arguments.h"
#include "device/record/eager_metadata.h"

namespace wholeop::device {
namespace {

/// Eager rejects a scalar that overflows a dtype or is no probability, so a plan holds between two
/// of these limits.
std::int64_t magnitude_class(double value) {
  constexpr double kFloat = std::numeric_limits<float>::max();
  constexpr double kLargest = std::numeric_limits<double>::max();
  constexpr std::array kPositive{1.0,        127.0,  255.0,      32767.0, 65504.0,
                                 0x1p31 - 1, 0x1p63, 0x1.fep127, kFloat,  kLargest};
  constexpr std::array kNegative{128.0,  255.0,      32768.0, 65504.0, 0x1p31,
                                 0x1p63, 0x1.fep127, kFloat,  kLargest};
  if (std::isnan(value)) return std::numeric_limits<std::int64_t>::max();
  return value >= 0 ? std::ranges::lower_bound(kPositive, value) - kPositive.begin()
                    : kNegative.begin() - std::ranges::lower_bound(kNegative, -value) - 1;
}

void add_scalar_operand(ir::ByteKey& key, const at::Scalar& scalar) {
  // The usual `alpha`.
  if (scalar.isIntegral(/*includeBool=*/false) && scalar.equal(1)) return key.add('1');
  const c10::complex<double> value = scalar.toComplexDouble();
  key.add('s', scalar.type(), magnitude_class(value.real()), magnitude_class(value.imag()));
  // A divisor of integers is refused if it is zero in their width.
  if (scalar.isIntegral(/*includeBool=*/true)) {
    const auto bits = scalar.type() == at::kUInt64 ? scalar.toUInt64()
                                                   : static_cast<std::uint64_t>(scalar.toLong());
    key.add(std::bit_floor(static_cast<unsigned>(std::countr_zero(bits))) / 8);
  }
}

void add_ranks(ir::ByteKey& key, const at::Tensor& tensor, const Ranks& ranks) {
  key.add(tensor.dim(), tensor.is_contiguous(), tensor.is_non_overlapping_and_dense());
  for (const std::int64_t size : tensor.sizes()) key.add(ranks.of(size));
  for (const std::int64_t stride : tensor.strides()) {
    const auto is_less = [&](std::int64_t other) { return other < stride; };
    key.add(static_cast<char>(std::min<std::int64_t>(stride, 2)),
            static_cast<char>(std::ranges::count_if(tensor.strides(), is_less)));
  }
}

void add_value(ir::ByteKey& key, const c10::IValue& value, bool may_be_on_host,
               const Ranks* ranks) {
  if (holds_tensor(value)) {
    const at::Tensor& tensor = value.toTensor();
    key.add('t', tensor.scalar_type(), tensor.is_cpu());
    if (is_host_scalar(tensor)) {
      key.add(tensor.unsafeGetTensorImpl()->is_wrapped_number());
      add_scalar_operand(key, number_in(tensor));
      return;
    }
    if (!may_be_on_host || !tensor.is_cpu()) require_ours(tensor);
    if (ranks != nullptr) return add_ranks(key, tensor, *ranks);
    const at::IntArrayRef sizes = tensor.sizes();
    const at::IntArrayRef strides = tensor.strides();
    key.add(static_cast<std::uint32_t>(sizes.size()));
    for (size_t dim = 0; dim < sizes.size(); ++dim) key.add(sizes[dim], strides[dim]);
  } else if (value.isList()) {
    key.add('l', value.toListRef().size());
    const bool holds_indices = value.isOptionalTensorList();
    for (const c10::IValue& element : value.toListRef())
      add_value(key, element, holds_indices, ranks);
  } else if (value.isInt()) {
    key.add('i', ranks != nullptr ? ranks->of(value.toInt()) : value.toInt());
  } else if (value.isDouble()) {
    key.add('d', value.toDouble());
  } else if (value.isComplexDouble()) {
    key.add('c', value.toComplexDouble().real(), value.toComplexDouble().imag());
  } else if (value.isBool()) {
    key.add('b', value.toBool());
  } else if (value.isString()) {
    key.add('x');
    key.add_range(value.toStringRef());
  } else if (value.isGenerator()) {
    key.add('g', value.toGenerator().device().type());
  } else if (value.isDevice()) {
    check_device(value.toDevice());
    key.add('v', value.toDevice().type());
  } else {
    // Anything else that is present is refused whatever its value.
    key.add(value.isNone() || value.isTensor() ? 'n' : '?');
  }
}

}  // namespace

void add_signature(ir::ByteKey& key, const Binding& binding, Arguments arguments,
                   const Ranks* ranks) {
  key.add(c10::get_default_dtype_as_scalartype(), trial_limit(), precision_for(binding.entry));
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (binding.takes_scalar_operand[i] && !arguments[i].isNone()) {
      add_scalar_operand(key, arguments[i].toScalar());
    } else {
      const c10::IValue& value = arguments[i];
      const bool is_literal = ranks != nullptr && (value.isInt() || value.isIntList()) &&
                              !holds_sizes(binding.op.schema().arguments()[i], value);
      add_value(key, value, false, is_literal ? nullptr : ranks);
    }
  }
}

}  // namespace wholeop::device

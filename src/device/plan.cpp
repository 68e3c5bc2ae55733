#include "device/plan.h"

#include <ATen/native/TypeProperties.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "device/arguments.h"
#include "device/eager_metadata.h"
#include "device/tensor.h"
#include "ir/byte_key.h"
#include "ops/emit.h"

namespace wholeop::device {
namespace {

/// Why a call is left to the CPU.
struct Unlowerable : std::runtime_error {
  using runtime_error::runtime_error;
};

/// Eager rejects a scalar that overflows a dtype, so a plan holds between two of these limits.
std::int64_t magnitude_class(double value) {
  constexpr double kFloat = std::numeric_limits<float>::max();
  constexpr double kLargest = std::numeric_limits<double>::max();
  constexpr std::array kPositive{127.0,  255.0,      32767.0, 65504.0, 0x1p31 - 1,
                                 0x1p63, 0x1.fep127, kFloat,  kLargest};
  constexpr std::array kNegative{128.0,  255.0,      32768.0, 65504.0, 0x1p31,
                                 0x1p63, 0x1.fep127, kFloat,  kLargest};
  if (std::isnan(value)) return std::numeric_limits<std::int64_t>::max();
  return value >= 0 ? std::ranges::lower_bound(kPositive, value) - kPositive.begin()
                    : kNegative.begin() - std::ranges::lower_bound(kNegative, -value) - 1;
}

void add_scalar_operand(ir::ByteKey& key, const at::Scalar& scalar) {
  key.add('s', scalar.type(), scalar.isComplex() ? 0 : magnitude_class(scalar.toDouble()));
}

void add_value(ir::ByteKey& key, const c10::IValue& value, bool may_be_on_host) {
  if (holds_tensor(value)) {
    const at::Tensor& tensor = value.toTensor();
    key.add('t', tensor.scalar_type(), tensor.is_cpu());
    if (is_host_scalar(tensor)) {
      key.add(tensor.unsafeGetTensorImpl()->is_wrapped_number());
      add_scalar_operand(key, tensor.item());
      return;
    }
    if (!may_be_on_host || !tensor.is_cpu()) require_ours(tensor);
    key.add_range(tensor.sizes());
    key.add_range(tensor.strides());
  } else if (value.isList()) {
    key.add('l', value.toListRef().size());
    const bool holds_indices = value.isOptionalTensorList();
    for (const c10::IValue& element : value.toListRef()) add_value(key, element, holds_indices);
  } else if (value.isInt()) {
    key.add('i', value.toInt());
  } else if (value.isDouble()) {
    key.add('d', value.toDouble());
  } else if (value.isBool()) {
    key.add('b', value.toBool());
  } else if (value.isString()) {
    key.add('x');
    key.add_range(value.toStringRef());
  } else {
    // Anything else that is present is refused whatever its value.
    key.add(value.isNone() || value.isTensor() ? 'n' : '?');
  }
}

c10::TypePtr without_optional(const c10::TypePtr& type) {
  const auto optional = type->cast<c10::OptionalType>();
  return optional ? optional->getElementType() : type;
}

ir::DType lowerable(at::ScalarType type) {
  const std::optional<ir::DType> dtype = supported_dtype(type);
  if (!dtype || is_complex(*dtype)) throw Unlowerable(c10::str("dtype ", type, " is not lowered"));
  return *dtype;
}

ir::Attribute attribute_of(const c10::Argument& argument, const c10::IValue& value) {
  if (without_optional(argument.real_type())->kind() == c10::TypeKind::ScalarTypeType) {
    return lowerable(value.toScalarType());
  }
  if (value.isBool()) return value.toBool();
  if (value.isInt()) return value.toInt();
  if (value.isDouble()) return value.toDouble();
  if (value.isString()) return value.toStringRef();
  if (!value.isList()) throw Unlowerable("its argument " + argument.name() + " is not lowered");
  ir::List list;
  for (const c10::IValue& element : value.toListRef())
    list.push_back(attribute_of(argument, element));
  return list;
}

class Planner {
 public:
  Planner(const Binding& binding, Arguments arguments)
      : binding_(binding), traits_(binding.entry.traits), arguments_(arguments) {}

  Plan run() && {
    const auto& schema = binding_.op.schema().arguments();
    for (size_t i = 0; i < schema.size(); ++i) add_argument(schema[i], i);
    plan_.results = eager_results(binding_, arguments_);
    add_results();
    type_scalars();
    if (traits_.random) {
      for (const char* name : {"seed", "offset"})
        call_.operands.push_back({name, {ir::DType::I64, {}}});
    }
    if (traits_.accepts != nullptr && !traits_.accepts(call_)) {
      throw Unlowerable("its lowering does not take these arguments");
    }
    plan_.is_empty = std::ranges::all_of(
        call_.results, [](const ops::Result& result) { return result.type.elements() == 0; });
    // Finds now what meta kernels let through, so that no pending program is beyond compiling.
    ops::emit_alone(call_);
    plan_.call = intern(std::move(call_));
    return std::move(plan_);
  }

 private:
  void add_argument(const c10::Argument& argument, size_t index) {
    const c10::IValue& value = arguments_[index];
    const bool is_tensor = without_optional(argument.type())->kind() == c10::TypeKind::TensorType;
    const bool is_operand = is_tensor || binding_.takes_scalar_operand[index];
    if ((is_operand && argument.type()->kind() == c10::TypeKind::OptionalType) ||
        value.isOptionalTensorList()) {
      call_.has_optional_operands = true;
    }
    if (is_operand) {
      add_operand(argument.name(), value, {index});
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
      const auto elements = value.toListRef();
      for (size_t i = 0; i < elements.size(); ++i)
        add_operand(argument.name(), elements[i], {index, i});
    } else if (!value.isNone()) {
      call_.attributes.push_back({argument.name(), attribute_of(argument, value)});
    }
  }

  void add_operand(const std::string& name, const c10::IValue& value, Plan::Source source) {
    if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) return;
    ops::Operand operand{.name = name, .position = source.element};
    if (value.isTensor()) {
      const at::Tensor& tensor = value.toTensor();
      promotion_ = at::native::update_result_type_state(tensor, promotion_);
      operand.type = {lowerable(tensor.scalar_type()), tensor.sizes().vec()};
      operand.is_scalar = is_host_scalar(tensor);
    } else {
      promotion_ = at::native::update_result_type_state(value.toScalar(), promotion_);
      operand.type = {lowerable(value.toScalar().type()), {}};
      operand.is_scalar = true;
    }
    call_.operands.push_back(std::move(operand));
    plan_.sources.push_back(source);
  }

  void add_results() {
    size_t index = 0;
    for (const auto& result : plan_.results) {
      if (result) call_.results.push_back({index, {lowerable(result->dtype), result->sizes}});
      ++index;
    }
    if (call_.results.empty()) throw Unlowerable("it has no results");
    if (traits_.updates.empty() || !ir::get(call_.attributes, traits_.updates_if).as<bool>())
      return;
    for (const std::string& name : traits_.updates) {
      if (const auto operand = call_.find(name)) {
        call_.results.push_back({index, call_.operands[*operand].type});
        plan_.updated.push_back(plan_.sources[*operand].argument);
      }
      ++index;
    }
  }

  void type_scalars() {
    const auto promoted = supported_dtype(at::native::result_type(promotion_));
    call_.promoted = promoted.value_or(call_.result().dtype);
    const ir::DType result = call_.result().dtype;
    const ir::DType target = result == ir::DType::Bool ? call_.promoted : result;
    for (ops::Operand& operand : call_.operands) {
      if (operand.is_scalar) operand.type.dtype = scalar_dtype(operand.type.dtype, target);
    }
  }

  const Binding& binding_;
  const ops::Traits& traits_;
  Arguments arguments_;
  ops::Call call_{.entry = &binding_.entry};
  at::native::ResultTypeState promotion_;
  Plan plan_;
};

}  // namespace

Binding::Binding(const ops::Entry& entry, const c10::OperatorHandle& op) : entry(entry), op(op) {
  for (const c10::Argument& argument : op.schema().arguments()) {
    const auto& named = entry.traits.scalar_operands;
    takes_scalar_operand.push_back(
        without_optional(argument.type())->kind() == c10::TypeKind::NumberType &&
        (!entry.is_composite() || std::ranges::find(named, argument.name()) != named.end()));
  }
}

std::string signature_of(const Binding& binding, Arguments arguments) {
  ir::ByteKey key;
  key.bytes.reserve(256);
  key.add(c10::get_default_dtype_as_scalartype());
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (binding.takes_scalar_operand[i] && !arguments[i].isNone()) {
      add_scalar_operand(key, arguments[i].toScalar());
    } else {
      add_value(key, arguments[i], false);
    }
  }
  return std::move(key.bytes);
}

Plan make_plan(const Binding& binding, Arguments arguments) {
  try {
    return Planner(binding, arguments).run();
  } catch (const Unlowerable& refusal) {
    return {.fallback_reason = refusal.what()};
  } catch (const std::exception& error) {
    // Meta kernels written in Python can be interrupted.
    const std::string_view what = error.what();
    if (what.starts_with("KeyboardInterrupt") || what.starts_with("SystemExit")) throw;
    return {.fallback_reason =
                c10::str("it could not be planned (", what.substr(0, what.find('\n')), ')'),
            .is_cacheable = false};
  }
}

}  // namespace wholeop::device

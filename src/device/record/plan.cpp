#include "device/record/plan.h"

#include <ATen/Context.h>
#include <ATen/native/TypeProperties.h>

#include <algorithm>
#include <utility>

#include "device/backend/tensor.h"
#include "device/record/argument_names.h"
#include "device/record/arguments.h"
#include "device/record/bodies.h"
#include "device/record/eager_metadata.h"
#include "device/record/original.h"
#include "device/record/size_class.h"
#include "ops/body.h"
#include "ops/checks.h"
#include "ops/emit.h"
#include "ops/tidy.h"

namespace wholeop::device {
namespace {

ir::DType lowerable(at::ScalarType type) {
  const std::optional<ir::DType> dtype = supported_dtype(type);
  if (!dtype) throw Unlowerable(c10::str("dtype ", type, " is not lowered"));
  return *dtype;
}

ir::Attribute attribute_of(const c10::Argument& argument, const c10::IValue& value) {
  if (has_kind(argument, c10::TypeKind::ScalarTypeType)) {
    return lowerable(value.toScalarType());
  }
  if (value.isBool()) return value.toBool();
  if (value.isInt()) return value.toInt();
  if (value.isDouble()) return value.toDouble();
  if (value.isComplexDouble()) {
    return ir::List{value.toComplexDouble().real(), value.toComplexDouble().imag()};
  }
  if (value.isString()) return value.toStringRef();
  if (!value.isList()) throw Unlowerable("its argument " + argument.name() + " is not lowered");
  ir::List list;
  for (const c10::IValue& element : value.toListRef())
    list.push_back(attribute_of(argument, element));
  return list;
}

bool holds_complex(const ops::Call& call) {
  const auto test = [](const auto& typed) { return is_complex(typed.type.dtype); };
  return std::ranges::any_of(call.operands, test) || std::ranges::any_of(call.results, test);
}

/// Eager checks these ops' indices even where each selects no element.
bool has_indices_to_check(const ops::Call& call) {
  const std::string& name = call.entry->name;
  return (name == "index_select" || name == "embedding") && call.operands[1].type.elements() > 0;
}

class Planner {
 public:
  Planner(const Binding& binding, Arguments arguments)
      : binding_(binding), traits_(binding.entry.traits), arguments_(arguments) {}

  Plan run() && {
    const auto& schema = binding_.op.schema().arguments();
    for (size_t i = 0; i < schema.size(); ++i) add_argument(schema[i], i);
    const SizeClass size_class(binding_, arguments_);
    const auto foreseen = size_class.results();
    plan_.results =
        foreseen ? *foreseen : eager_results(binding_, arguments_, size_class.is_known());
    add_results();
    type_scalars();
    tidy(call_);
    if (!traits_.complex && holds_complex(call_)) {
      throw Unlowerable("it is not lowered for complex numbers");
    }
    if (traits_.random) {
      for (const char* name : {"seed", "offset"})
        call_.operands.push_back({name, {ir::DType::I64, {}}});
    }
    if (traits_.accepts != nullptr && !traits_.accepts(call_)) {
      throw Unlowerable("its lowering does not take these arguments");
    }
    plan_.is_empty = !has_indices_to_check(call_) &&
                     std::ranges::all_of(call_.results, [](const ops::Result& result) {
                       return result.type.elements() == 0;
                     });
    if (!plan_.is_empty) {
      if (is_recorded(binding_.entry)) call_.body = record_body(binding_, arguments_, plan_, call_);
      // Finds now what meta kernels let through, so that no pending program is beyond compiling.
      if (!foreseen) ops::emit_alone(call_);
      call_.has_value_checks = has_value_checks(call_);
      call_.original = make_original(binding_, arguments_, plan_);
    }
    if (!size_class.is_known()) size_class.remember(plan_.results);
    plan_.call = intern(std::move(call_));
    return std::move(plan_);
  }

 private:
  void add_argument(const c10::Argument& argument, size_t index) {
    const c10::IValue& value = arguments_[index];
    if (is_placement(argument)) return;
    if (index == binding_.generator) {
      if (value.isNone() || value.toGenerator().device().type() == kDeviceType) return;
      throw Unlowerable("its generator is not on the device");
    }
    const bool is_tensor = without_optional(argument.type())->kind() == c10::TypeKind::TensorType;
    const bool is_operand = is_tensor || binding_.takes_scalar_operand[index];
    if ((is_operand && argument.type()->kind() == c10::TypeKind::OptionalType) ||
        value.isOptionalTensorList()) {
      call_.has_optional_operands = true;
    }
    const std::string name = signature_name(binding_.entry.name, argument.name());
    if (is_operand) {
      add_operand(name, value, {index});
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
      const auto elements = value.toListRef();
      for (size_t i = 0; i < elements.size(); ++i) add_operand(name, elements[i], {index, i});
    } else if (!value.isNone()) {
      call_.attributes.push_back({name, attribute_of(argument, value)});
    }
  }

  void add_operand(const std::string& name, const c10::IValue& value, Plan::Source source) {
    if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) return;
    ops::Operand operand{.name = name, .position = source.element};
    if (value.isTensor()) {
      const at::Tensor& tensor = value.toTensor();
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number() &&
          tensor.scalar_type() == at::kUInt64) {
        promote_with(tensor.item());
      } else {
        promotion_ = at::native::update_result_type_state(tensor, promotion_);
      }
      operand.type = {lowerable(tensor.scalar_type()), tensor.sizes().vec()};
      operand.is_scalar = is_host_scalar(tensor);
    } else {
      promote_with(value.toScalar());
      operand.type = {lowerable(value.toScalar().type()), {}};
      operand.is_scalar = true;
    }
    call_.operands.push_back(std::move(operand));
    plan_.sources.push_back(source);
  }

  /// PyTorch cannot promote an integer from 2^63 on with another, such as `alpha`.
  void promote_with(const at::Scalar& number) {
    promotion_ = at::native::update_result_type_state(
        number.type() == at::kUInt64 ? at::Scalar(1) : number, promotion_);
  }

  void add_results() {
    size_t index = 0;
    for (const auto& result : plan_.results) {
      if (result) call_.results.push_back({index, {lowerable(result->dtype), result->sizes}});
      ++index;
    }
    if (call_.results.empty()) throw Unlowerable("it has no results");
    const std::string& condition = traits_.updates_if;
    if (!condition.empty() && !ir::get(call_.attributes, condition).as<bool>()) return;
    for (const std::string& name : traits_.updates) {
      if (const auto operand = call_.find(name)) {
        call_.results.push_back({index, call_.operands[*operand].type});
        plan_.updated.push_back(plan_.sources[*operand].argument);
      }
      ++index;
    }
  }

  void type_scalars() {
    if (call_.operands.empty()) return;
    const auto promoted = supported_dtype(at::native::result_type(promotion_));
    call_.promoted = promoted.value_or(call_.result().dtype);
    const ir::DType result = call_.result().dtype;
    // An integer result of such an operand is a place, as searchsorted gives.
    const bool is_searched = std::ranges::any_of(call_.operands, [](const ops::Operand& operand) {
      return is_float(operand.type.dtype) && (!operand.is_scalar || operand.name == "self");
    });
    const bool compares = result == ir::DType::Bool || (is_integer(result) && is_searched);
    // Such as padding, which takes its value as a float even for integers.
    const bool fills = !compares && is_integer(result) && result != ir::DType::U64 &&
                       !binding_.entry.is_composite();
    for (ops::Operand& operand : call_.operands) {
      ir::DType& dtype = operand.type.dtype;
      if (!operand.is_scalar) continue;
      dtype = fills && is_float(dtype) ? ir::DType::I64
                                       : scalar_dtype(dtype, compares ? call_.promoted : result);
    }
  }

  const Binding& binding_;
  const ops::Traits& traits_;
  Arguments arguments_;
  ops::Call call_{.entry = &binding_.entry, .precision = precision_for(binding_.entry)};
  at::native::ResultTypeState promotion_;
  Plan plan_;
};

}  // namespace

Binding::Binding(const ops::Entry& entry, const c10::OperatorHandle& op) : entry(entry), op(op) {
  for (const c10::Argument& argument : op.schema().arguments()) {
    if (has_kind(argument, c10::TypeKind::GeneratorType)) generator = takes_scalar_operand.size();
    const auto& named = entry.traits.scalar_operands;
    takes_scalar_operand.push_back(
        without_optional(argument.type())->kind() == c10::TypeKind::NumberType &&
        (!entry.is_composite() || std::ranges::find(named, argument.name()) != named.end()));
  }
}

ir::Precision precision_for(const ops::Entry& entry) {
  if (!entry.traits.multiplies && !entry.traits.convolves) return ir::Precision::Highest;
  const at::Float32Op op = entry.traits.convolves ? at::Float32Op::CONV : at::Float32Op::MATMUL;
  const auto flag = [&](at::Float32Backend backend) {
    return at::globalContext().float32Precision(backend, op);
  };
  if (flag(at::Float32Backend::CUDA) != at::Float32Precision::TF32) return ir::Precision::Highest;
  // "high" and "medium" are the same on CUDA, so only the CPU's flag tells them apart.
  return flag(at::Float32Backend::MKLDNN) == at::Float32Precision::BF16 ? ir::Precision::Medium
                                                                        : ir::Precision::High;
}

bool is_interruption(const std::exception& error) {
  const std::string_view what = error.what();
  return what.starts_with("KeyboardInterrupt") || what.starts_with("SystemExit");
}

Plan make_plan(const Binding& binding, Arguments arguments) {
  try {
    return Planner(binding, arguments).run();
  } catch (const Unlowerable& refusal) {
    return {.fallback_reason = refusal.what()};
  } catch (const std::exception& error) {
    if (is_interruption(error)) throw;
    const std::string_view what = error.what();
    return {.fallback_reason =
                c10::str("it could not be planned (", what.substr(0, what.find('\n')), ')'),
            .is_cacheable = false};
  }
}

}  // namespace wholeop::device

// Calls the ATen op that a call was planned from, as eager would have.
#include <ATen/ScalarOps.h>

#include <thread>
#include <utility>

#include "eager/dtypes.h"
#include "eager/original.h"
#include "ops/catalogue.h"
#include "targets/cpu/interpreter/step.h"

namespace wholeop::interpreter {
namespace {

using Form = eager::Original::Form;

c10::IValue argument_for(const Array& operand, const ir::Type& type,
                         const eager::Original::Place& place) {
  if (place.form == Form::Tensor) return tensor_of(operand, type);
  const at::Scalar scalar =
      operand.number != nullptr
          ? std::visit([](auto number) { return at::Scalar(number); }, *operand.number)
          : tensor_of(operand, type).item();
  if (place.form == Form::Number) return scalar;
  // An unsigned number has been rounded for an op on floats, perhaps up to 2^64.
  const bool is_rounded = place.dtype == at::kUInt64 && scalar.isFloatingPoint();
  at::Tensor tensor =
      at::detail::scalar_tensor_static(scalar, is_rounded ? at::kDouble : place.dtype, at::kCPU);
  tensor.unsafeGetTensorImpl()->set_wrapped_number(place.form == Form::WrappedNumber);
  return tensor;
}

/// ATen starts no threads inside a parallel region.
void on_one_thread(const std::function<void()>& work) {
  const std::thread::id caller = std::this_thread::get_id();
  on_threads(2, [&] {
    if (std::this_thread::get_id() == caller) work();
  });
}

class OriginalRun {
 public:
  explicit OriginalRun(const ops::Call& call)
      : call_(call),
        original_(*eager::original_of(call)),
        may_overwrite_(original_.in_place && original_.updated.empty() && !call.operands.empty() &&
                       original_.places[0].argument == 0 && !original_.places[0].element &&
                       original_.places[0].form == Form::Tensor &&
                       call.operands[0].type == call.result()),
        may_trap_(is_integer(call.result().dtype) && call.entry->traits.requirements != nullptr &&
                  call.find("other")),
        is_pointwise_(original_.op.hasTag(at::Tag::pointwise)) {}

  void operator()(Arrays& operands, Arrays& results, const Wishes& wishes) {
    if (may_trap_ && divides_by_minus_one(operands)) return decompose(operands, results, wishes);
    if (is_pointwise_ && call_once_for_all(operands, results)) return;
    if (!are_all_row_major(operands)) arrange_as_recorded(operands);
    if (may_overwrite_ && claim(operands[0], call_.result())) {
      // NOLINTNEXTLINE(bugprone-unchecked-optional-access): `may_overwrite_` says so.
      call(*original_.in_place, operands, results);
      return;
    }
    try {
      call(original_.op, operands, results);
    } catch (const c10::Error& error) {
      // Some ops refuse values, such as NaN, for which a compiled program gives a result.
      if (error.msg().find("can't allocate memory") != std::string::npos) throw;
      results.clear();
      decompose(operands, results, wishes, std::current_exception());
    }
  }

 private:
  /// In place of channels last, ATen's ops also take all their operands in row-major order. That
  /// is how the kernels leave them.
  [[nodiscard]] bool are_all_row_major(const Arrays& operands) const {
    for (size_t i = 0; i < operands.size(); ++i) {
      const auto& recorded = original_.places[i].strides;
      if (!recorded) continue;
      const ir::Shape& shape = call_.operands[i].type.shape;
      if (!operands[i].strides.empty()) return false;
      if (!c10::is_channels_last_strides_2d(shape, *recorded) &&
          !c10::is_channels_last_strides_3d(shape, *recorded) &&
          !simplified(shape, *recorded).empty())
        return false;
    }
    return true;
  }

  void arrange_as_recorded(Arrays& operands) const {
    for (size_t i = 0; i < operands.size(); ++i) {
      const ir::Type& type = call_.operands[i].type;
      if (const auto& strides = original_.places[i].strides)
        arrange(operands[i], type, simplified(type.shape, *strides));
    }
  }

  void decompose(Arrays& operands, Arrays& results, const Wishes& wishes,
                 const std::exception_ptr& refusal = nullptr) {
    if (!decomposed_.run) decomposed_ = decomposed_step(call_);
    if (!decomposed_.run && refusal) std::rethrow_exception(refusal);
    decomposed_.run(operands, results, wishes);
  }

  /// The processor then ends the process, if the dividend is the lowest integer.
  [[nodiscard]] bool divides_by_minus_one(const Arrays& operands) const {
    const size_t divisor = call_.index_of("other");
    if (const ir::Number* const number = operands[divisor].number)
      return static_cast<std::int32_t>(ir::number_as<std::int64_t>(*number)) == -1;
    return tensor_of(operands[divisor], call_.operands[divisor].type)
        .to(at::kInt)
        .eq(-1)
        .any()
        .item<bool>();
  }

  /// If each operand repeats one element, as in the gradient of a mean, so does the result.
  bool call_once_for_all(const Arrays& operands, Arrays& results) const {
    const ir::Type& type = call_.result();
    if (type.elements() <= 1 || call_.results.size() > 1) return false;
    for (size_t i = 0; i < operands.size(); ++i) {
      const ir::Type& own = call_.operands[i].type;
      if (own.elements() > 1 && !is_uniform(operands[i], own.shape)) return false;
    }
    torch::jit::Stack stack = stack_for(operands, {});
    for (c10::IValue& argument : stack) {
      if (!argument.isTensor() || !argument.toTensor().defined() || argument.toTensor().dim() == 0)
        continue;
      argument = argument.toTensor().as_strided({1}, {1});
    }
    original_.op.callBoxed(stack);
    Array& result = results.emplace_back(result_of(stack[0], {type.dtype, {1}}));
    result.strides = simplified(type.shape, Strides(type.rank(), 0));
    return true;
  }

  void call(const c10::OperatorHandle& op, const Arrays& operands, Arrays& results) const {
    Arrays updated;
    for (const size_t index : original_.updated)
      make_writable(updated.emplace_back(operands[index]), call_.operands[index].type);
    torch::jit::Stack stack = stack_for(operands, updated);
    if (call_.entry->traits.races) {
      on_one_thread([&] { op.callBoxed(stack); });
    } else {
      op.callBoxed(stack);
    }
    for (size_t i = 0; i < call_.results.size() - updated.size(); ++i)
      results.push_back(result_of(stack[call_.results[i].index], call_.results[i].type));
    results.append(updated.begin(), updated.end());
  }

  [[nodiscard]] torch::jit::Stack stack_for(const Arrays& operands, const Arrays& updated) const {
    torch::jit::Stack stack = original_.arguments;
    for (size_t i = 0; i < operands.size(); ++i) {
      const eager::Original::Place& place = original_.places[i];
      const size_t copy = std::ranges::find(original_.updated, i) - original_.updated.begin();
      c10::IValue value = argument_for(copy < updated.size() ? updated[copy] : operands[i],
                                       call_.operands[i].type, place);
      c10::IValue& argument = stack[place.argument];
      if (!place.element) {
        argument = std::move(value);
        continue;
      }
      if (argument.isSameIdentity(original_.arguments[place.argument]))
        argument = argument.toList().copy();
      argument.toList().set(*place.element, std::move(value));
    }
    return stack;
  }

  static Array result_of(const c10::IValue& given, const ir::Type& type) {
    if (type.elements() == 0) return allocate(type);
    const at::Tensor& tensor = given.toTensor();
    const at::ScalarType dtype = eager::scalar_type_of(type.dtype);
    if (tensor.scalar_type() == dtype && tensor.sizes() == at::IntArrayRef(type.shape) &&
        !tensor.is_conj() && !tensor.is_neg())
      return array_of(tensor);
    return array_of(tensor.resolve_conj().resolve_neg().to(dtype).reshape(type.shape));
  }

  const ops::Call& call_;
  const eager::Original& original_;
  bool may_overwrite_;
  /// Whether it divides integers.
  bool may_trap_;
  bool is_pointwise_;
  Step decomposed_;
};

}  // namespace

Step original_step(const ops::Call& call) {
  const eager::Original* const original = eager::original_of(call);
  if (original == nullptr) return {};
  return {
      .run = OriginalRun(call),
      .kind = original->op.hasTag(at::Tag::pointwise) ? Step::Kind::Pointwise : Step::Kind::Aten};
}

}  // namespace wholeop::interpreter

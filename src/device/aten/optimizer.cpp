// torch.optim's fused steps, and GradScaler's ops. The optimizers' other paths arrive as small ops.
#include <torch/library.h>

#include <algorithm>
#include <utility>

#include "device/backend/tensor.h"
#include "device/record/arguments.h"
#include "device/record/fallback.h"
#include "ir/byte_key.h"
#include "ops/catalogue.h"
#include "trace/execute.h"
#include "trace/record.h"

namespace wholeop::device {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;

constexpr at::IntArrayRef kNoDims;

/// A boxed call's arguments, by their schema names.
class Named {
 public:
  Named(const c10::OperatorHandle& op, const torch::jit::Stack& stack)
      : schema_(op.schema().arguments()), values_(torch::jit::last(stack, schema_.size())) {}

  const c10::IValue& operator[](std::string_view name) const {
    return values_[std::ranges::find(schema_, name, &c10::Argument::name) - schema_.begin()];
  }
  [[nodiscard]] Tensors list(std::string_view name) const { return (*this)[name].toTensorVector(); }
  [[nodiscard]] bool flag(std::string_view name) const { return (*this)[name].toBool(); }
  [[nodiscard]] bool has(std::string_view name) const { return holds_tensor((*this)[name]); }
  /// Those of these arguments that are not None.
  [[nodiscard]] auto named(std::initializer_list<const char*> names) const {
    std::vector<std::pair<const char*, c10::IValue>> found;
    for (const char* name : names) {
      const c10::IValue& value = (*this)[name];
      if (value.isTensor() ? holds_tensor(value) : !value.isNone()) found.emplace_back(name, value);
    }
    return found;
  }

 private:
  const std::vector<c10::Argument>& schema_;
  c10::ArrayRef<c10::IValue> values_;
};

/// Records composites of one entry, each of which overwrites some of its operands. They share their
/// hyperparameters. The caller holds the Lock.
class Update {
 public:
  explicit Update(std::string_view entry, ir::Attributes attributes = {})
      : entry_(ops::entry(entry)), attributes_(std::move(attributes)) {
    ir::ByteKey key;
    key.add(&entry_);
    ops::add_attributes(key, attributes_);
    form_ = key.str();
    trace::sync_if_large();
  }

  void reads(const char* name, const Tensor& tensor) { add(name, read(tensor)); }

  /// `result` is the place of its new value among all that the entry can give.
  void overwrites(const char* name, const Tensor& tensor, size_t result) {
    reads(name, tensor);
    targets_.emplace(std::ranges::upper_bound(targets_, result, {}, &Target::first), result,
                     tensor);
  }

  /// A hyperparameter, from a number or from a tensor of one element on either device.
  void takes(const char* name, const c10::IValue& value) {
    const ir::DType dtype = widened(operands_.front()->type.dtype);
    if (value.isTensor() && is_ours(value.toTensor())) {
      add(name, trace::convert(read(value.toTensor().view(kNoDims)), {dtype, {}}));
      return;
    }
    const ir::Number number =
        value.isTensor() ? number_in(value.toTensor()).toDouble() : value.toDouble();
    scalars_.resize(std::max(scalars_.size(), operands_.size() + 1));
    trace::ValueRef& last = scalars_[operands_.size()];
    if (!last || last->number != number || last->type.dtype != dtype)
      last = trace::scalar(number, dtype, /*varies=*/true);
    add(name, last);
  }

  /// The next one can then be described.
  void record() {
    const ops::CallRef call = current_call();
    std::vector<trace::ValueRef> results = trace::record(call, std::exchange(operands_, {}));
    auto result = results.begin();
    for (const auto& [index, tensor] : targets_) write(tensor, std::move(*result++));
    operands_.reserve(names_.size());
    names_.clear();
    targets_.clear();
  }

 private:
  using Target = std::pair<size_t, Tensor>;

  void add(const char* name, trace::ValueRef value) {
    names_.push_back(name);
    operands_.push_back(std::move(value));
  }

  /// The first operand's type decides the others'.
  ops::CallRef current_call() {
    const ir::Type& type = operands_.front()->type;
    constexpr size_t kMostCalls = 4096;
    static auto& known = *new ir::KeyMap<ops::CallRef>;
    ir::ByteKey key;
    key.add_range(form_);
    key.add_range(names_);
    key.add(type.dtype, targets_.size());
    key.add_range(type.shape);
    if (const auto found = known.find(key.view()); found != known.end()) return found->second;
    if (known.size() >= kMostCalls) known.clear();
    ops::Call call{.entry = &entry_,
                   .attributes = attributes_,
                   .has_optional_operands = !entry_.traits.result_names.empty()};
    for (size_t i = 0; i < names_.size(); ++i)
      call.operands.push_back({names_[i], operands_[i]->type});
    for (const auto& [index, tensor] : targets_) call.results.push_back({index, type_of(tensor)});
    return known[key.str()] = intern(std::move(call));
  }

  const ops::Entry& entry_;
  ir::Attributes attributes_;
  /// A key for those two.
  std::string form_;
  std::vector<const char*> names_;
  std::vector<trace::ValueRef> operands_;
  std::vector<Target> targets_;
  /// The last at each place among the operands.
  std::vector<trace::ValueRef> scalars_;
};

bool is_single(const c10::IValue& value, at::ScalarType dtype) {
  const Tensor& tensor = value.toTensor();
  return is_ours(tensor) && tensor.numel() == 1 && tensor.scalar_type() == dtype;
}

/// Whether each of these lists has a tensor of the same type for each parameter, and GradScaler's
/// arguments are in order.
bool fits_params(const Named& arguments, std::initializer_list<std::string_view> lists) {
  const Tensors params = arguments.list("self");
  const auto matches = [&](std::string_view name) {
    return std::ranges::equal(arguments.list(name), params, [](const Tensor& a, const Tensor& b) {
      return a.is_floating_point() && is_ours(a) && is_ours(b) && a.dtype() == b.dtype() &&
             a.sizes() == b.sizes();
    });
  };
  const auto is_absent_or_float = [&](std::string_view name) {
    return !arguments.has(name) || is_single(arguments[name], at::kFloat);
  };
  return std::ranges::all_of(lists, matches) && is_absent_or_float("grad_scale") &&
         is_absent_or_float("found_inf");
}

bool has_steps(const Named& arguments) {
  return arguments["state_steps"].toListRef().size() == arguments["self"].toListRef().size();
}

/// Records `entry` for each parameter. `add_state` adds the operands that lie between the gradient
/// and GradScaler's.
template <typename AddState>
void step_each(const Named& arguments, std::string_view entry, const ir::Attributes& attributes,
               const AddState& add_state) {
  const Tensors params = arguments.list("self");
  const Tensors grads = arguments.list("grads");
  const bool unscales = arguments.has("grad_scale");
  const auto scaler = arguments.named({"grad_scale", "found_inf"});
  locked([&] {
    Update update(entry, attributes);
    for (size_t i = 0; i < params.size(); ++i) {
      if (params[i].numel() == 0) continue;
      update.overwrites("param", params[i], 0);
      if (unscales) {
        update.overwrites("grad", grads[i], ops::entry(entry).traits.result_names.size() - 1);
      } else {
        update.reads("grad", grads[i]);
      }
      add_state(update, [&](std::string_view list) -> const c10::IValue& {
        return arguments[list].toListRef()[i];
      });
      for (const auto& [name, value] : scaler) update.takes(name, value);
      update.record();
    }
  });
}

// Each of these gives false, having done nothing, for arguments that do not fit together.

template <bool kIsDecoupled>
bool adam(const Named& arguments) {
  const bool amsgrad = arguments.flag("amsgrad");
  if (!fits_params(arguments, {"grads", "exp_avgs", "exp_avg_sqs"}) || !has_steps(arguments) ||
      !(amsgrad ? fits_params(arguments, {"max_exp_avg_sqs"})
                : arguments.list("max_exp_avg_sqs").empty())) {
    return false;
  }
  const bool is_plain = kIsDecoupled && !amsgrad && !arguments.flag("maximize") &&
                        !arguments.has("grad_scale") && !arguments.has("found_inf");
  const ir::Attributes form{{"decoupled_weight_decay", kIsDecoupled},
                            {"maximize", arguments.flag("maximize")}};
  const auto settings = arguments.named({"lr", "beta1", "beta2", "eps", "weight_decay"});
  const c10::IValue first_rest = 1 - arguments["beta1"].toDouble();
  const c10::IValue second_rest = 1 - arguments["beta2"].toDouble();
  step_each(arguments, is_plain ? "adamw" : "adam", is_plain ? ir::Attributes() : form,
            [&](Update& update, const auto& own) {
              update.overwrites("exp_avg", own("exp_avgs").toTensor(), 1);
              update.overwrites("exp_avg_sq", own("exp_avg_sqs").toTensor(), 2);
              if (amsgrad)
                update.overwrites("max_exp_avg_sq", own("max_exp_avg_sqs").toTensor(), 3);
              for (const auto& [name, value] : settings) update.takes(name, value);
              update.takes("step", own("state_steps"));
              update.takes("one_minus_beta1", first_rest);
              update.takes("one_minus_beta2", second_rest);
            });
  return true;
}

bool sgd(const Named& arguments) {
  const bool has_momentum = arguments["momentum"].toDouble() != 0;
  if (!fits_params(arguments, {"grads"}) ||
      !(has_momentum ? fits_params(arguments, {"momentum_buffer_list"})
                     : arguments.list("momentum_buffer_list").empty())) {
    return false;
  }
  ir::Attributes form;
  for (const char* name : {"nesterov", "maximize", "is_first_step"}) {
    form.push_back({name, arguments.flag(name)});
  }
  const auto settings = arguments.named({"lr", "momentum", "dampening", "weight_decay"});
  step_each(arguments, "sgd", form, [&](Update& update, const auto& own) {
    if (has_momentum) {
      update.overwrites("momentum_buffer", own("momentum_buffer_list").toTensor(), 1);
    }
    for (const auto& [name, value] : settings) update.takes(name, value);
    update.takes("one_minus_dampening", 1 - arguments["dampening"].toDouble());
  });
  return true;
}

bool adagrad(const Named& arguments) {
  if (!fits_params(arguments, {"grads", "state_sums"}) || !has_steps(arguments)) return false;
  const auto settings = arguments.named({"lr", "lr_decay", "eps", "weight_decay"});
  step_each(arguments, "adagrad", {{"maximize", arguments.flag("maximize")}},
            [&](Update& update, const auto& own) {
              update.overwrites("state_sum", own("state_sums").toTensor(), 1);
              for (const auto& [name, value] : settings) update.takes(name, value);
              update.takes("step", own("state_steps"));
            });
  return true;
}

// `found_inf` passes through every gradient's op, so reading it unscales them all in one program.
bool unscale(const Named& arguments) {
  const Tensors grads = arguments.list("self");
  const auto is_float = [](const Tensor& grad) {
    return is_ours(grad) && grad.is_floating_point();
  };
  if (!is_single(arguments["found_inf"], at::kFloat) ||
      !is_single(arguments["inv_scale"], at::kFloat) || !std::ranges::all_of(grads, is_float)) {
    return false;
  }
  const Tensor found_inf = arguments["found_inf"].toTensor().view(kNoDims);
  const Tensor inv_scale = arguments["inv_scale"].toTensor().view(kNoDims);
  locked([&] {
    Update update("amp_unscale");
    for (const Tensor& grad : grads) {
      if (grad.numel() == 0) continue;
      update.overwrites("grad", grad, 0);
      update.overwrites("found_inf", found_inf, 1);
      update.reads("inv_scale", inv_scale);
      update.record();
    }
  });
  return true;
}

bool update_scale(const Named& arguments) {
  if (!is_single(arguments["self"], at::kFloat) ||
      !is_single(arguments["growth_tracker"], at::kInt) ||
      !is_single(arguments["found_inf"], at::kFloat)) {
    return false;
  }
  locked([&] {
    Update update("amp_update_scale",
                  {{"growth_factor", arguments["scale_growth_factor"].toDouble()},
                   {"backoff_factor", arguments["scale_backoff_factor"].toDouble()},
                   {"growth_interval", arguments["growth_interval"].toInt()}});
    update.overwrites("scale", arguments["self"].toTensor().view(kNoDims), 0);
    update.overwrites("growth_tracker", arguments["growth_tracker"].toTensor().view(kNoDims), 1);
    update.reads("found_inf", arguments["found_inf"].toTensor().view(kNoDims));
    update.record();
  });
  return true;
}

template <bool (*kRecord)(const Named&)>
void kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  std::vector<const Tensor*> tensors;
  for (const c10::IValue& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    for (const c10::IValue& each :
         argument.isList() ? argument.toListRef() : c10::ArrayRef(&argument, 1)) {
      if (each.isTensor()) tensors.push_back(&each.toTensor());
    }
  }
  locked([&] { admit(tensors); });
  if (!kRecord(Named(op, *stack))) {
    fall_back(op, stack, "its tensors differ in shape or dtype");
    return;
  }
  // An op that returns anything returns its first argument.
  torch::jit::drop(*stack, op.schema().arguments().size() - op.schema().returns().size());
}

template <bool (*kRecord)(const Named&)>
void add(torch::Library& library, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&kernel<kRecord>>());
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  add<adam<false>>(library, {"_fused_adam_", "_fused_adam_.tensor_lr"});
  add<adam<true>>(library, {"_fused_adamw_", "_fused_adamw_.tensor_lr"});
  add<sgd>(library, {"_fused_sgd_", "_fused_sgd_.tensor_lr"});
  add<adagrad>(library, {"_fused_adagrad_", "_fused_adagrad_.tensor_lr"});
  add<unscale>(library, {"_amp_foreach_non_finite_check_and_unscale_"});
  add<update_scale>(library, {"_amp_update_scale_"});
}

}  // namespace wholeop::device

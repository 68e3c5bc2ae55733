// Keeps cross_entropy whole. PyTorch splits it into log_softmax and nll_loss above autograd, so it
// is taken over there, with a gradient of our own.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cross_entropy_loss_native.h>
#include <ATen/ops/where.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "device/autograd/parcel.h"
#include "device/autograd/saved_tensor_hooks.h"
#include "device/backend/tensor.h"
#include "device/raising/step.h"
#include "device/record/own_call.h"
#include "ops/tidy.h"
#include "trace/record.h"

namespace wholeop::device {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;

struct Settings {
  std::int64_t reduction;
  std::int64_t ignore_index;
  double label_smoothing;

  [[nodiscard]] ir::Attributes attributes() const {
    return {{"reduction", std::string(ops::reduction_named(reduction))},
            {"ignore_index", ignore_index},
            {"label_smoothing", label_smoothing}};
  }
};

/// The target and the classes' weights, which may be undefined.
struct Labels {
  Tensor target;
  Tensor weight;
};

/// The labels as the forward pass had them. The caller holds the Lock.
class EarlierLabels {
 public:
  explicit EarlierLabels(const Labels& labels) {
    for (const Tensor& tensor : {labels.target, labels.weight}) {
      if (!tensor.defined()) continue;
      values_.push_back(kept_.emplace_back(tensor).snapshot().value.lock());
    }
  }

  [[nodiscard]] bool equal(const Labels& now) const {
    return kept_[0].is_intact(now.target) && (kept_.size() == 1 || kept_[1].is_intact(now.weight));
  }
  [[nodiscard]] Labels restored() const { return {restored(0), restored(1)}; }

 private:
  [[nodiscard]] Tensor restored(size_t place) const {
    return place < kept_.size() ? kept_[place].snapshot().restored(values_[place] != nullptr)
                                : Tensor();
  }

  std::vector<raising::Kept> kept_;
  /// A snapshot keeps no value alive.
  std::vector<trace::ValueRef> values_;
};

/// From ops that autograd can differentiate again. Eager reads the labels anew, but keeps the
/// mean's divisor, and the rows that it smooths, from the forward pass.
Tensor differentiable_gradient(const Tensor& grad, const Tensor& logits, const Labels& now,
                               const Labels& earlier, const Settings& settings) {
  const std::int64_t classes = logits.size(1);
  const auto counted = [&](const Labels& labels) {
    return labels.target.ne(settings.ignore_index);
  };
  const auto class_weights = [&](const Labels& labels) {
    return labels.weight.defined() ? labels.weight : logits.new_ones({classes});
  };
  const auto own = [&](const Labels& labels) {
    const Tensor counts = counted(labels);
    return logits.new_zeros(logits.sizes())
               .scatter(1, (labels.target * counts).unsqueeze(1),
                        counts.unsqueeze(1).to(logits.scalar_type())) *
           class_weights(labels);
  };
  const Tensor total =
      settings.reduction == at::Reduction::Mean ? own(earlier).sum() : logits.new_ones({});
  const auto upstream = [&](const Tensor& counts) {
    return (at::where(counts, grad, 0) / at::where(counts, total, 1)).unsqueeze(1);
  };
  const double smoothing = settings.label_smoothing;
  Tensor wanted = upstream(counted(now)) * (own(now) * (1 - smoothing));
  if (smoothing > 0) {
    wanted = wanted + upstream(counted(earlier)) *
                          (class_weights(now) * (smoothing / static_cast<double>(classes)));
  }
  return logits.softmax(1) * wanted.sum(1, true) - wanted;
}

struct CrossEntropy : torch::autograd::Function<CrossEntropy> {
  static Tensor forward(AutogradContext* context, const Tensor& logits, const Tensor& target,
                        const std::optional<Tensor>& given, const Settings& settings) {
    const Tensor weight = given.value_or(Tensor());
    EarlierLabels earlier = locked([&] { return EarlierLabels({target, weight}); });
    context->save_for_backward(
        {logits, target, weight, Parcel<EarlierLabels>::wrap(std::move(earlier))});
    context->saved_data["reduction"] = settings.reduction;
    context->saved_data["ignore_index"] = settings.ignore_index;
    context->saved_data["label_smoothing"] = settings.label_smoothing;
    context->set_materialize_grads(false);
    Tensor loss = empty(target.sizes().slice(0, settings.reduction == at::Reduction::None ? 1 : 0),
                        logits.scalar_type());
    record_own({"cross_entropy",
                {{"self", logits}, {"target", target}, {"weight", weight}},
                settings.attributes(),
                {loss}});
    return loss;
  }

  static torch::autograd::variable_list backward(AutogradContext* context,
                                                 const torch::autograd::variable_list& grads) {
    torch::autograd::variable_list results(4);
    if (!grads[0].defined()) return results;
    const auto saved = context->get_saved_variables();
    const Settings settings{context->saved_data["reduction"].toInt(),
                            context->saved_data["ignore_index"].toInt(),
                            context->saved_data["label_smoothing"].toDouble()};
    const Labels now{saved[1], saved[2]};
    const EarlierLabels* earlier = Parcel<EarlierLabels>::open(saved[3]);
    const bool is_changed = earlier != nullptr && !locked([&] { return earlier->equal(now); });
    if (is_changed || at::GradMode::is_enabled() || !is_plain(grads[0])) {
      const Labels then = is_changed ? locked([&] { return earlier->restored(); }) : now;
      results[0] = differentiable_gradient(grads[0], saved[0], now, then, settings);
      return results;
    }
    results[0] = empty(saved[0].sizes(), saved[0].scalar_type());
    record_own({"cross_entropy_backward",
                {{"grad_output", grads[0]},
                 {"self", saved[0]},
                 {"target", saved[1]},
                 {"weight", saved[2]}},
                settings.attributes(),
                {results[0]}});
    return results;
  }
};

/// Whoever leaves cross_entropy out of the composites gets its two halves, if those are in.
bool is_split_by_options() {
  return locked([] {
    const auto& names = trace::recording().options->composites.names;
    return !names.contains("cross_entropy") &&
           (names.contains("log_softmax") || names.contains("nll_loss"));
  });
}

/// Anything else takes PyTorch's path, which also raises eager's errors.
bool is_whole(const Tensor& logits, const Tensor& target, const Tensor& weight,
              const Settings& settings) {
  if (!is_plain(logits) || logits.dim() != 2 || logits.numel() == 0 || !logits.is_floating_point())
    return false;
  if (!is_plain(target) || target.scalar_type() != at::kLong ||
      target.sizes() != logits.sizes().slice(0, 1))
    return false;
  if (weight.defined() &&
      (!is_plain(weight) || weight.requires_grad() ||
       weight.scalar_type() != logits.scalar_type() || weight.sizes() != logits.sizes().slice(1))) {
    return false;
  }
  return settings.reduction >= 0 && settings.reduction < at::Reduction::END &&
         settings.label_smoothing >= 0 && settings.label_smoothing <= 1 && !is_split_by_options();
}

/// Whether the logits are a transpose of rows of classes, as a language model's are when they are
/// given to the loss without flattening.
bool has_classes_last(const Tensor& logits, const Tensor& target) {
  return is_plain(logits) && is_plain(target) && logits.dim() > 2 && logits.numel() > 0 &&
         logits.stride(1) == 1 && logits.size(1) > 1 && target.dim() == logits.dim() - 1 &&
         target.size(0) == logits.size(0) && target.sizes().slice(1) == logits.sizes().slice(2);
}

Tensor cross_entropy(const Tensor& logits, const Tensor& target,
                     const std::optional<Tensor>& weight, std::int64_t reduction,
                     c10::SymInt ignore_index, double label_smoothing) {
  if (const auto ignored = ignore_index.maybe_as_int()) {
    const Settings settings{reduction, *ignored, label_smoothing};
    const bool is_saved = at::GradMode::is_enabled() && logits.requires_grad();
    const bool is_turned = has_classes_last(logits, target);
    const Tensor rows = is_turned ? logits.movedim(1, -1).flatten(0, -2) : logits;
    const Tensor labels = is_turned ? target.flatten() : target;
    // Hooks must see the tensors that eager saves.
    if (is_whole(rows, labels, weight.value_or(Tensor()), settings) &&
        !(is_saved && hooks_may_change_tensors())) {
      // Eager saves a result, so the logits may be overwritten before backward. A clone copies
      // nothing.
      const Tensor loss =
          CrossEntropy::apply(is_saved ? rows.clone() : rows, labels, weight, settings);
      return is_turned && loss.dim() > 0 ? loss.view(target.sizes()) : loss;
    }
  }
  return at::native::cross_entropy_loss_symint(logits, target, weight, reduction,
                                               std::move(ignore_index), label_smoothing);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("cross_entropy_loss", &cross_entropy);
}
// Inference mode skips the key above.
TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("cross_entropy_loss", &cross_entropy);
}

}  // namespace wholeop::device

// Cross entropy of rows of logits against class numbers, alone and together with the linear layer
// that gives the logits.

#include <algorithm>
#include <cmath>
#include <vector>

#include "targets/cpu/kernels/entries/losses/linear_head.h"
#include "targets/cpu/kernels/entries/sums.h"
#include "targets/cpu/kernels/float_mode.h"
#include "targets/cpu/kernels/simd/math.h"

namespace wholeop::kernels::losses {
namespace {

/// The loss of a row is (1 - smoothing) of its target's, plus `smoothing` of the mean over all
/// classes. Each class's term is multiplied by its weight.
class Loss {
 public:
  explicit Loss(const Call& call)
      : rows_(call.integer("rows")),
        classes_(call.integer("classes")),
        ignored_(call.integer("ignore_index")),
        is_reduced_(call.flag("is_reduced")),
        is_mean_(call.flag("is_mean")),
        smoothing_(call.real("label_smoothing")),
        targets_(call.operand<std::int64_t>("target")),
        weights_(call.input("class_weight")),
        upstream_(call.input("grad_output")),
        result_(call.output("loss")),
        logsumexps_(call.output("logsumexp")),
        sums_(call.output("log_prob_sum")),
        entropies_(call.output("entropy")),
        of_logsumexps_(call.input("grad_logsumexp")),
        of_sums_(call.input("grad_log_prob_sum")),
        all_weights_(weights_ && smoothing_ != 0 ? sum_of(weights_, {classes_})
                                                 : static_cast<float>(classes_)),
        losses_(rows_) {
    for (std::int64_t row = 0; row < rows_; ++row) {
      if (targets_[row] != ignored_) total_weight_ += weight_of(target_of(row));
    }
  }

  /// Notes the loss of a row. Its `gradient`, if wanted, may take the place of its `logits`.
  [[gnu::flatten]] void add_row(std::int64_t row, Input logits, Output gradient) {
    const bool counts = targets_[row] != ignored_;
    if (!counts && !gradient && !logsumexps_ && !sums_ && !entropies_) return;
    const std::int64_t target = target_of(row);
    const float peak =
        simd::reduce<simd::Maximum>(0, classes_, [=](auto at) { return at.load(logits); });
    const auto shifted = [=](auto at) { return at.load(logits) - peak; };
    const float picked = logits[target] - peak;
    const Input weights = weights_;
    const double weighted = smoothing_ == 0 ? 0 : long_sum(classes_, [=](auto at) {
      return weights ? shifted(at) * at.load(weights) : shifted(at);
    });
    const double expected = !entropies_ ? 0 : long_sum(classes_, [=](auto at) {
      const auto power = simd::exp_bounded(shifted(at));
      return power * where_negative(0.0F - power, shifted(at), 0.0F);
    });
    const double unweighted = sums_ ? long_sum(classes_, shifted) : 0;

    // Bfloat16 cannot hold the exponentials in between, since they would be rounded twice.
    const bool keeps = gradient && !gradient.is_half;
    const double total = long_sum(classes_, [=](auto at) {
      const auto power = simd::exp_bounded(shifted(at));
      if (keeps) at.store(gradient.floats(), power);
      return power;
    });
    const double log_total = std::log(total);
    const auto classes = static_cast<double>(classes_);
    if (logsumexps_)
      logsumexps_.set(row, std::isinf(peak) ? peak : static_cast<float>(peak + log_total));
    if (sums_) sums_.set(row, static_cast<float>(unweighted - classes * log_total));
    if (entropies_) entropies_.set(row, static_cast<float>(log_total - expected / total));
    const double target_weight = counts ? weight_of(target) : 0;
    const double own = (1 - smoothing_) * target_weight;
    const double each = smoothing_ / classes;
    if (counts) {
      losses_[row] = own * (log_total - picked) +
                     (smoothing_ == 0 ? 0 : each * (all_weights_ * log_total - weighted));
    }
    if (!gradient) return;

    // A row that is ignored is multiplied by zero, and so keeps any NaN, as in PyTorch.
    const double upstream = counts && upstream_ ? upstream_[is_reduced_ ? 0 : row] / divisor() : 0;
    const float offset = of_sums_ ? of_sums_[row] : 0;
    const double more = (of_logsumexps_ ? of_logsumexps_[row] : 0) - classes * offset;
    const double factor = (upstream * (own + each * all_weights_) + more) / total;
    const auto scale = static_cast<float>(factor);
    const float share = smoothing_ == 0 ? 0 : static_cast<float>(upstream * each);
    simd::for_each(0, classes_, [=](auto at) {
      auto value = (keeps ? at.load(gradient.floats()) : simd::exp_bounded(shifted(at))) * scale;
      if (share != 0) value = value - (weights ? at.load(weights) * share : share);
      at.store(gradient, value + offset);
    });
    gradient.set(target, static_cast<float>(std::exp(double{picked}) * factor + offset -
                                            upstream * (own + each * target_weight)));
  }

  /// Whether the row has no loss, and a gradient of zeros if its logits are finite.
  [[nodiscard]] bool is_idle(std::int64_t row) const {
    return targets_[row] == ignored_ && !logsumexps_ && !sums_ && !entropies_ && !of_logsumexps_ &&
           !of_sums_ && std::isfinite(all_weights_);
  }

  void store() const {
    if (!result_) return;
    double total = 0;
    for (std::int64_t row = 0; row < rows_; ++row) {
      if (!is_reduced_) result_.set(row, static_cast<float>(losses_[row]));
      total += losses_[row];
    }
    if (is_reduced_) result_.set(0, static_cast<float>(total / divisor()));
  }

 private:
  /// A class out of range is reported by the program, and only kept within bounds here.
  [[nodiscard]] std::int64_t target_of(std::int64_t row) const {
    return std::clamp<std::int64_t>(targets_[row], 0, classes_ - 1);
  }
  [[nodiscard]] double weight_of(std::int64_t target) const {
    return weights_ ? weights_[target] : 1;
  }
  [[nodiscard]] double divisor() const { return is_mean_ ? total_weight_ : 1; }

  std::int64_t rows_;
  std::int64_t classes_;
  std::int64_t ignored_;
  bool is_reduced_;
  bool is_mean_;
  double smoothing_;
  const std::int64_t* targets_;
  Input weights_;
  Input upstream_;
  Output result_;
  Output logsumexps_;
  Output sums_;
  Output entropies_;
  /// The gradients of the first two of those.
  Input of_logsumexps_;
  Input of_sums_;
  /// Only smoothing reads other classes' weights. That of a class that never occurs may be 1 / 0.
  double all_weights_;
  double total_weight_ = 0;
  std::vector<double> losses_;
};

/// Names the target, and gives the shape of the loss.
ir::Shape plan_loss(Plan& plan, std::int64_t rows) {
  plan.operand("target", {ir::DType::I64, {rows}});
  for (const char* name : {"ignore_index", "label_smoothing"}) plan.pass(name);
  const auto& reduction = plan.attribute("reduction").as<std::string>();
  require(reduction == "none" || reduction == "mean" || reduction == "sum",
          "the reduction is unknown");
  plan.set("is_reduced", reduction != "none");
  plan.set("is_mean", reduction == "mean");
  return reduction == "none" ? ir::Shape{rows} : ir::Shape{};
}

template <bool IsBackward>
void plan_cross_entropy(Plan& plan) {
  const ir::Shape upstream = IsBackward ? plan.floats("grad_output") : ir::Shape{};
  const ir::Shape shape = plan.floats("logits");
  require(shape.size() == 2, "the logits must be a matrix");
  const ir::Shape loss = plan_loss(plan, shape[0]);
  plan.set("rows", shape[0]);
  plan.set("classes", shape[1]);
  require(!IsBackward || upstream == loss, "grad_output must have the shape of the loss");
  if (plan.has("weight")) plan.floats("class_weight", {shape[1]});
  IsBackward ? plan.float_result("grad_logits", shape) : plan.float_result("loss", loss);
}

void cross_entropy(const Call& call) {
  const FlushedDenormals flushed;
  Loss loss(call);
  const std::int64_t classes = call.integer("classes");
  const Input logits = call.input("logits");
  const Output gradient = call.output("grad_logits");
  call.parallel_for(call.integer("rows"), grain_for(classes + 64), [&](auto begin, auto end) {
    for (auto row = begin; row < end; ++row)
      loss.add_row(row, logits + row * classes, gradient + row * classes);
  });
  loss.store();
}

void plan_linear(Plan& plan) {
  const HeadSizes sizes = plan_layer(plan, "");
  const ir::Shape loss = plan_loss(plan, sizes.rows);
  plan.optional_floats("class_weight", {sizes.classes});
  plan.optional_floats("grad_output", loss);
  for (const char* name : {"grad_logsumexp", "grad_log_prob_sum"})
    plan.optional_floats(name, {sizes.rows});
  plan.optional_float_result("loss", loss);
  plan_head(plan, sizes, 1);
  for (const char* name : {"logsumexp", "log_prob_sum", "entropy"})
    plan.optional_float_result(name, {sizes.rows});
}

void linear_cross_entropy(const Call& call) {
  const FlushedDenormals flushed;
  Loss loss(call);
  run_head(
      call,
      [&](std::int64_t row, Input logits, Input /*teacher*/, Output gradient) {
        loss.add_row(row, logits, gradient);
      },
      [&](std::int64_t row) { return loss.is_idle(row); });
  loss.store();
}

const Registration kForward("cross_entropy", {.version = 2,
                                              .plan = plan_cross_entropy<false>,
                                              .run = cross_entropy});
const Registration kBackward("cross_entropy_backward", {.version = 2,
                                                        .plan = plan_cross_entropy<true>,
                                                        .run = cross_entropy});
const Registration kLinear("linear_cross_entropy", {.version = 4,
                                                    .plan = plan_linear,
                                                    .run = linear_cross_entropy,
                                                    .earlier_versions = 1});

}  // namespace
}  // namespace wholeop::kernels::losses

// Cross entropy of a matrix of logits against class numbers, alone and with the linear layer that
// gives the logits, and the divergence between two such layers.
#include <limits>
#include <string>

#include "ops/catalogue.h"
#include "ops/emit.h"
#include "ops/formulas/floats.h"
#include "ops/formulas/linear_head.h"
#include "ops/formulas/loss_reduction.h"
#include "ops/formulas/ordering.h"
#include "ops/specification.h"
#include "ops/tidy.h"
#include "ops/versions.h"

namespace wholeop::ops {
namespace {

std::vector<Bound> target_bounds(const Call& call) {
  const std::int64_t classes =
      call.find("self") ? call.type("self").shape.at(1) : call.type("weight").shape.at(0);
  const auto ignored = get(call.attributes, "ignore_index").as<std::int64_t>();
  // A call that ignores no class stands for a gather, and fails as that does.
  const bool gathers = ignored == std::numeric_limits<std::int64_t>::min();
  return {{.operand = call.index_of("target"),
           .end = classes,
           .ignored = gathers ? std::nullopt : std::optional(ignored),
           .extent = std::to_string(classes) + " classes",
           .is_runtime_error = gathers}};
}

/// What counts for each row, which does not depend on the logits.
class Labels {
 public:
  Labels(Context& op, std::string_view weight_name) : op_(op) {
    const Value target = op.raw("target");
    counted_ = not_equal(target, scalar_like(target, op.integer("ignore_index")));
    class_weights_ = op.has(weight_name) ? op.tensor(weight_name) : Value();
    target_weights_ = op.has(weight_name)
                          ? select(counted_, gather(class_weights_, {0}, {target}), 0)
                          : op.constant(1.0, target.shape());
  }

  /// For a CrossEntropy. `inputs` is the first of the rows, and `shared` come after its own.
  [[nodiscard]] RowBlock with(Value inputs, Values shared = {}) const {
    const Value upstream =
        op_.has("grad_output") ? select(counted_, averaged(op_.tensor("grad_output")), 0) : Value();
    shared.insert(shared.begin(), class_weights_);
    return {{inputs, op_.raw("target"), target_weights_, upstream}, shared};
  }

  [[nodiscard]] Value reduced(Value losses) const {
    losses = select(counted_, losses, 0);
    return reduction_of(op_) == Reduction::None ? losses : averaged(sum(losses, {0}));
  }

 private:
  [[nodiscard]] Value averaged(Value x) const {
    return reduction_of(op_) == Reduction::Mean ? x / sum(select(counted_, target_weights_, 0), {0})
                                                : x;
  }

  Context& op_;
  Value counted_;
  Value class_weights_;
  Value target_weights_;
};

struct Normalized {
  explicit Normalized(Value x) : peak(reduce("maximum", x, {1}, true)) {
    const Value shifted = x - peak;
    log_total = log(sum(exp(shifted), {1}, true));
    log_probabilities = shifted - log_total;
  }

  [[nodiscard]] Value logsumexp() const {
    return select(floats::is_infinite(peak), peak, peak + log_total);
  }

  [[nodiscard]] Value entropy() const {
    const Value weights = exp(log_probabilities);
    return -sum(weights * select(weights > 0, log_probabilities, 0), {1});
  }

  Value peak;
  Value log_total;
  Value log_probabilities;
};

/// A row's loss is the negative log-probability of its target, or with label smoothing a mix of
/// that and the mean over all classes. Each class's term is multiplied by its weight.
class CrossEntropy {
 public:
  CrossEntropy(Context& op, const Normalized& logits, const RowBlock& block)
      : target_(block.rows[1]),
        target_weights_(block.rows[2]),
        upstream_(block.rows[3]),
        class_weights_(block.shared[0]),
        smoothing_(op.number("label_smoothing")),
        log_probabilities_(logits.log_probabilities) {
    const Value x = log_probabilities_;
    if (!is_given(class_weights_))
      class_weights_ = constant(*x.builder, {x.dtype(), {x.size(1)}}, 1.0);
  }

  [[nodiscard]] Value losses() const {
    const Value picked = gather(log_probabilities_, {0, 1}, {places_along(target_, 0), target_});
    const Value plain = -picked * target_weights_;
    if (smoothing_ == 0) return plain;
    return plain * (1 - smoothing_) - sum(log_probabilities_ * class_weights_, {1}) * each_class();
  }

  [[nodiscard]] Value gradient() const {
    const Value upstream = unsqueezed(upstream_, 1);
    const Value own = upstream * unsqueezed(target_weights_, 1);
    const Value is_target = equal(places_along(log_probabilities_, 1), unsqueezed(target_, 1));
    const Value probabilities = exp(log_probabilities_);
    if (smoothing_ == 0) return probabilities * own - select(is_target, own, 0);
    const Value wanted =
        select(is_target, own * (1 - smoothing_), 0) + upstream * each_class() * class_weights_;
    return probabilities * sum(wanted, {1}, true) - wanted;
  }

 private:
  [[nodiscard]] double each_class() const {
    return smoothing_ / static_cast<double>(log_probabilities_.size(1));
  }

  Value target_;
  Value target_weights_;
  Value upstream_;
  Value class_weights_;
  double smoothing_;
  Value log_probabilities_;
};

/// The shards' means do not add up to the mean, but their sums do.
Values emit_as_sum(ir::Builder& builder, const Call& call, const Values& operands) {
  Context op(builder, call, operands);
  const Value target = op.raw("target");
  const std::string_view weight = op.has("self") ? "weight" : "class_weight";
  const Value weights =
      op.has(weight) ? gather(op.tensor(weight), {0}, {target}) : op.constant(1.0, target.shape());
  const Value counted = not_equal(target, scalar_like(target, op.integer("ignore_index")));
  const Value total = sum(select(counted, weights, 0), {0});
  const auto average = [&](Value& x) { x = convert(convert(x, total.dtype()) / total, x.dtype()); };

  Call summed = call;
  for (auto& [name, value] : summed.attributes) {
    if (name == "reduction") value = std::string("sum");
  }
  Values given = operands;
  if (op.has("grad_output")) average(given[call.index_of("grad_output")]);
  Values results = emit_whole(builder, summed, given);
  if (results[0].rank() == 0) average(results[0]);
  return results;
}

Splits by_row(const Call& call) {
  Splits splits = split_by_letters(call,
                                   {{"self", "r"},
                                    {"input", "r"},
                                    {"teacher_input", "r"},
                                    {"target", "r"},
                                    {"grad_output", "r"},
                                    {"grad_logsumexp", "r"},
                                    {"grad_log_prob_sum", "r"}},
                                   {"r", "r", "", "", "r", "r", "r"});
  if (!call.find("target")) return splits;
  if (get(call.attributes, "reduction").as<std::string>() != "mean") return splits;
  // A sum could overflow float16 where the mean does not.
  if (call.result().dtype == DType::F16) return split_by_letters(call, {}, {});
  splits.emit = emit_as_sum;
  return splits;
}

[[maybe_unused]] const bool kIsExtended =
    extend_by("linear_cross_entropy", 4,
              {"scale", "softcap", "logsumexp", "log_prob_sum", "entropy", "grad_logsumexp",
               "grad_log_prob_sum"});

[[maybe_unused]] const bool kAreTidy = tidy_from(2, {"cross_entropy", "cross_entropy_backward"}) &&
                                       tidy_from(3, {"linear_cross_entropy"});

}  // namespace

WHOLEOP_SPECIFY(cross_entropy, R"(
The cross entropy between the softmax of each row and a class.

shifted = self - max(self, 1)
surprise = (log(sum(exp(shifted), 1)) - shifted) * default(weight, 1)
counted, chosen = target != ignore_index, one_hot(target, shape(self)[1])
losses = (1 - label_smoothing) * sum(where(chosen == 1, surprise, 0), 1)
if label_smoothing > 0:
    losses = losses + label_smoothing * average(surprise, 1)
losses = where(counted[:, None], losses, 0)
total_weight = sum(counted[:, None] * chosen * default(weight, 1))
output = reduce(losses, reduction, total_weight)

self: The logits, as [rows, classes].
target: Each row's class, as i64. wholeop checks their range outside the composite.
weight: A weight for each class.
reduction: What becomes of the rows' losses.
ignore_index: A target that marks rows which do not count.
label_smoothing: The share of the target that is spread over all classes.
-> output: The loss, or that of each row.

rank(self) == 2 and shape(target) == [len(self)]
reduction in ("none", "mean", "sum")
shape(output) == ([len(self)] if reduction == "none" else [])
)");
WHOLEOP_COMPOSITE(
    cross_entropy, 2,
    .signature =
        "(self, target, weight?){reduction: string, ignore_index: i64, label_smoothing: f64} -> 1",
    .bounds = target_bounds, .splits = by_row) {
  const Labels labels(op, "weight");
  const Value x = op.raw("self");
  return labels.reduced(CrossEntropy(op, Normalized(wide(x)), labels.with(x)).losses());
}

WHOLEOP_SPECIFY(cross_entropy_backward, R"(
grad_input = gradients("self")
)");
WHOLEOP_COMPOSITE(cross_entropy_backward, 2,
                  .signature =
                      "(grad_output, self, target, weight?){reduction: string, ignore_index: i64, "
                      "label_smoothing: f64} -> 1",
                  .bounds = target_bounds, .splits = by_row) {
  const Value x = op.raw("self");
  return CrossEntropy(op, Normalized(wide(x)), Labels(op, "weight").with(x)).gradient();
}

WHOLEOP_SPECIFY(linear_cross_entropy, R"(
A linear layer, `cross_entropy` and the gradients of both. Its logits need never be stored whole.

def forward(input, weight, bias):
    logits = round_like(input @ weight.T + bias, input) * default(scale, 1)
    if softcap is not None:
        logits = softcap * tanh(logits / softcap)
    total = max(logits, 1) + log(sum(exp(logits - max(logits, 1)), 1))
    loss = cross_entropy(self=logits, weight=class_weight, output=loss_type)
    return loss, total[:, 0], sum(logits - total, 1)[:, 0], logits - total
loss_type = zeros([len(input)] if reduction == "none" else [])
layer = input, weight, default(bias, zeros([len(weight)]))
loss, logsumexp, log_prob_sum, log_probs = forward(*layer)
entropy = -sum(exp(log_probs) * log_probs, 1)
upstream = grad_output, grad_logsumexp, grad_log_prob_sum, None
grad_input, grad_weight, grad_bias = pull_back(forward, layer, upstream)

input, weight, bias: The layer's operands: [rows, width], [classes, width] and [classes].
target, reduction, ignore_index, label_smoothing: As in `cross_entropy`.
class_weight: A weight for each class.
grad_output, grad_logsumexp, grad_log_prob_sum: The gradients of `loss` and of those two results.
scale, softcap: A factor of the logits, and a smooth limit on them.
-> loss: The loss, or that of each row.
-> grad_input, grad_weight, grad_bias: The gradients of the layer's operands.
-> logsumexp, log_prob_sum, entropy: These statistics of each row's distribution.

rank(input) == 2 and shape(input)[1] == shape(weight)[1]
shape(target) == [len(input)]
reduction in ("none", "mean", "sum")
)");
WHOLEOP_COMPOSITE(
    linear_cross_entropy, 4,
    .signature =
        "(input, weight, bias?, target, class_weight?, grad_output?, grad_logsumexp?, "
        "grad_log_prob_sum?){reduction: string, ignore_index: i64, label_smoothing: f64, scale: "
        "f64?, "
        "softcap: f64?} -> (loss, grad_input, grad_weight, grad_bias, logsumexp, log_prob_sum, "
        "entropy)",
    .result_names = {"loss", "grad_input", "grad_weight", "grad_bias", "logsumexp", "log_prob_sum",
                     "entropy"},
    .bounds = target_bounds, .splits = by_row) {
  const auto on_block = [&](const RowBlock& block) {
    const LinearHead head(op, "", block.rows[0], block.shared[1], block.shared[2]);
    const Normalized logits(head.logits);
    const CrossEntropy entropy(op, logits, block);
    BlockResults results{
        .rows = {entropy.losses(), op.gives("logsumexp") ? logits.logsumexp() : Value(),
                 op.gives("log_prob_sum") ? sum(logits.log_probabilities, {1}) : Value(),
                 op.gives("entropy") ? logits.entropy() : Value()}};
    if (!LinearHead::is_differentiated(op)) return results;
    Value grad = op.has("grad_output") ? entropy.gradient() : scalar_like(head.logits, 0.0);
    const Value probabilities = exp(logits.log_probabilities);
    const auto classes = static_cast<double>(probabilities.size(1));
    if (is_given(block.rows[4])) grad = grad + unsqueezed(wide(block.rows[4]), 1) * probabilities;
    if (is_given(block.rows[5]))
      grad = grad + unsqueezed(wide(block.rows[5]), 1) * (1 - classes * probabilities);
    head.add_gradients(grad, results);
    return results;
  };
  const Labels labels(op, "class_weight");
  const Value weight = op.raw("weight");
  RowBlock whole = labels.with(op.raw("input"), {LinearHead::aligned(weight), op.optional("bias")});
  for (const char* name : {"grad_logsumexp", "grad_log_prob_sum"})
    whole.rows.push_back(op.optional(name));
  auto [rows, sums] = in_blocks(whole, 0, LinearHead::rows_at_once(weight), on_block);
  rows.resize(5);
  sums.resize(2);
  return {labels.reduced(rows[0]),
          rows[4],
          LinearHead::unaligned(sums[0], weight),
          sums[1],
          rows[1],
          rows[2],
          rows[3]};
}

// For each row, the Kullback-Leibler divergence from a teacher's distribution to the student's. The
// teacher gets no gradient.
WHOLEOP_COMPOSITE(
    linear_kl_div, 1,
    .signature =
        "(input, weight, bias?, teacher_input, teacher_weight, teacher_bias?, "
        "grad_output?){scale: f64?, softcap: f64?, teacher_scale: f64?, "
        "teacher_softcap: f64?} -> (loss, grad_input, grad_weight, grad_bias, teacher_entropy)",
    .result_names = {"loss", "grad_input", "grad_weight", "grad_bias", "teacher_entropy"},
    .splits = by_row) {
  const auto on_block = [&](const RowBlock& block) {
    const LinearHead student(op, "", block.rows[0], block.shared[0], block.shared[1]);
    const LinearHead teacher(op, "teacher_", block.rows[1], block.shared[2], block.shared[3]);
    const Value own = Normalized(student.logits).log_probabilities;
    const Normalized taught(convert(teacher.logits, own.dtype()));
    const Value wanted = taught.log_probabilities;
    const Value weights = exp(wanted);
    BlockResults results{.rows = {sum(weights * (select(weights > 0, wanted, 0) - own), {1}),
                                  op.gives("teacher_entropy") ? taught.entropy() : Value()}};
    if (LinearHead::is_differentiated(op))
      student.add_gradients(unsqueezed(wide(block.rows[2]), 1) * (exp(own) - weights), results);
    return results;
  };
  const Value weight = op.raw("weight");
  auto [rows, sums] =
      in_blocks({{op.raw("input"), op.raw("teacher_input"), op.optional("grad_output")},
                 {LinearHead::aligned(weight), op.optional("bias"),
                  LinearHead::aligned(op.raw("teacher_weight")), op.optional("teacher_bias")}},
                0, LinearHead::rows_at_once(weight), on_block);
  rows.resize(3);
  sums.resize(2);
  return {rows[0], rows[2], LinearHead::unaligned(sums[0], weight), sums[1], rows[1]};
}

}  // namespace wholeop::ops

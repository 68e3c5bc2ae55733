// Cross entropy of a matrix of logits against class numbers, alone and with the linear layer that
// gives the logits. `reduction` is 0 for none, 1 for the mean and 2 for the sum.
#include <algorithm>
#include <string>

#include "ops/catalogue.h"
#include "ops/emit.h"
#include "ops/formulas/blocks.h"
#include "ops/formulas/loss_reduction.h"
#include "ops/formulas/ordering.h"

namespace wholeop::ops {
namespace {

std::vector<Bound> target_bounds(const Call& call) {
  const std::int64_t classes =
      call.find("self") ? call.type("self").shape.at(1) : call.type("weight").shape.at(0);
  return {{.operand = call.index_of("target"),
           .end = classes,
           .ignored = get(call.attributes, "ignore_index").as<std::int64_t>(),
           .extent = std::to_string(classes) + " classes"}};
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

/// A row's loss is the negative log-probability of its target, or with label smoothing a mix of
/// that and the mean over all classes. Each class's term is multiplied by its weight.
class CrossEntropy {
 public:
  CrossEntropy(Context& op, Value logits, const RowBlock& block)
      : target_(block.rows[1]),
        target_weights_(block.rows[2]),
        upstream_(block.rows[3]),
        class_weights_(block.shared[0]),
        smoothing_(op.number("label_smoothing")) {
    const Value x = wide(logits);
    const Value shifted = x - reduce("maximum", x, {1}, true);
    log_probabilities_ = shifted - log(sum(exp(shifted), {1}, true));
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

/// Each block adds to the weight's whole gradient, so with fewer rows than the weight has columns
/// that would take longer than the products. Few classes need no blocks.
std::int64_t rows_at_once(Value weight) {
  constexpr std::int64_t kFewestRows = 1024;
  constexpr std::int64_t kFewestLogits = 4L * 1024 * 1024;
  const ir::Mesh* const mesh = weight.builder->mesh();
  return std::max({kFewestRows, weight.size(1), kFewestLogits / (weight.size(0) + 1)}) *
         (mesh != nullptr ? ir::element_count(mesh->sizes) : 1);
}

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
    if (name == "reduction") value = static_cast<std::int64_t>(Reduction::Sum);
  }
  Values given = operands;
  if (op.has("grad_output")) average(given[call.index_of("grad_output")]);
  Values results = emit_whole(builder, summed, given);
  if (results[0].rank() == 0) average(results[0]);
  return results;
}

Splits by_row(const Call& call) {
  Splits splits = split_by_letters(
      call, {{"self", "r"}, {"input", "r"}, {"target", "r"}, {"grad_output", "r"}}, {"r", "r"});
  const auto reduction = get(call.attributes, "reduction").as<std::int64_t>();
  if (reduction != static_cast<std::int64_t>(Reduction::Mean)) return splits;
  // A sum could overflow float16 where the mean does not.
  if (call.result().dtype == DType::F16) return split_by_letters(call, {}, {});
  splits.emit = emit_as_sum;
  return splits;
}

}  // namespace

WHOLEOP_COMPOSITE(
    cross_entropy, 1,
    .signature =
        "(self, target, weight?){reduction: i64, ignore_index: i64, label_smoothing: f64} -> 1",
    .bounds = target_bounds, .splits = by_row) {
  const Labels labels(op, "weight");
  return labels.reduced(CrossEntropy(op, op.raw("self"), labels.with(op.raw("self"))).losses());
}

WHOLEOP_COMPOSITE(cross_entropy_backward, 1,
                  .signature =
                      "(grad_output, self, target, weight?){reduction: i64, ignore_index: i64, "
                      "label_smoothing: f64} -> 1",
                  .bounds = target_bounds, .splits = by_row) {
  return CrossEntropy(op, op.raw("self"), Labels(op, "weight").with(op.raw("self"))).gradient();
}

// The logits and their gradient are rounded to the input's type, as between separate ops.
// Only a block of rows has its logits at one time.
WHOLEOP_COMPOSITE(
    linear_cross_entropy, 1,
    .signature =
        "(input, weight, bias?, target, class_weight?, grad_output?){reduction: i64, ignore_index: "
        "i64, label_smoothing: f64} -> (loss, grad_input, grad_weight, grad_bias)",
    .result_names = {"loss", "grad_input", "grad_weight", "grad_bias"}, .bounds = target_bounds,
    .splits = by_row) {
  const auto on_block = [&](const RowBlock& block) -> BlockResults {
    const Value x = block.rows[0];
    const Value weight = block.shared[1];
    const Value bias = block.shared[2];
    const Value products = dot(x, 1, weight, 1);
    const CrossEntropy entropy(
        op, convert(is_given(bias) ? products + wide(bias) : products, x.dtype()), block);
    if (!op.has("grad_output")) return {.rows = {entropy.losses()}};
    const Value grad = convert(entropy.gradient(), x.dtype());
    return {{entropy.losses(),
             op.gives("grad_input") ? convert(dot(grad, 1, weight, 0), x.dtype()) : Value()},
            {op.gives("grad_weight") ? dot(grad, 0, x, 0) : Value(),
             op.gives("grad_bias") ? sum(wide(grad), {0}) : Value()}};
  };
  const Labels labels(op, "class_weight");
  const Value weight = op.raw("weight");
  const auto [rows, sums] = in_blocks(labels.with(op.raw("input"), {weight, op.optional("bias")}),
                                      0, rows_at_once(weight), on_block);
  if (!op.has("grad_output")) return labels.reduced(rows[0]);
  return {labels.reduced(rows[0]), rows[1], sums[0], sums[1]};
}

}  // namespace wholeop::ops

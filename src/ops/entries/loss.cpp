// Losses whose targets are classes, and their gradients.
#include <string>

#include "ir/control.h"
#include "ops/catalogue.h"
#include "ops/formulas/loss_reduction.h"
#include "ops/formulas/ordering.h"
#include "ops/specification.h"
#include "ops/tidy.h"

namespace wholeop::ops {
namespace {

Bound class_bound(const Call& call, std::int64_t dim) {
  const Shape& shape = call.type("self").shape;
  const std::int64_t classes = shape.empty() ? 1 : shape.at(wrap_dim(dim, std::ssize(shape)));
  Bound bound{.operand = call.index_of("target"),
              .end = classes,
              .extent = std::to_string(classes) + " classes"};
  if (const auto* ignored = ir::find(call.attributes, "ignore_index"); ignored != nullptr) {
    bound.ignored = ignored->as<std::int64_t>();
  }
  return bound;
}

std::vector<Bound> target_bounds(const Call& call) { return {class_bound(call, -1)}; }
std::vector<Bound> pixel_bounds(const Call& call) { return {class_bound(call, 1)}; }

std::vector<Bound> margin_bounds(const Call& call) {
  std::vector<Bound> bounds = target_bounds(call);
  bounds[0].is_runtime_error = true;
  return bounds;
}

std::vector<Bound> label_bounds(const Call& call) {
  std::vector<Bound> bounds = margin_bounds(call);
  bounds[0].low = -1;
  return bounds;
}

struct Targets {
  Value classes;  ///< One for each row.
  Value counted;  ///< False where the class is `ignore_index`.
  Value weights;
};

Targets targets(Context& op) {
  const Value classes = as_vector(convert(op.raw("target"), DType::I64));
  return {classes, not_equal(classes, scalar_like(classes, op.integer("ignore_index"))),
          op.has("weight") ? gather(as_vector(op.tensor("weight")), {0}, {classes})
                           : op.constant(1.0, classes.shape())};
}

/// The loss and the total weight, from the log-probability of each target.
Results weighted_loss(Context& op, Value picked, const Targets& all, bool is_one_sample) {
  const Value losses = select(all.counted, -picked * all.weights, 0);
  const Value total_weight = sum(select(all.counted, all.weights, 0), {0});
  const Reduction reduction = reduction_of(op);
  if (reduction == Reduction::None) {
    return {losses, is_one_sample ? total_weight : op.constant(0.0)};
  }
  const Value total = sum(losses, {0});
  return {reduction == Reduction::Mean ? total / total_weight : total, total_weight};
}

/// The gradient of each target's log-probability.
Value picked_gradient(Context& op, const Targets& all) {
  Value grad = as_vector(op.tensor("grad_output"));
  const Value total_weight = as_vector(op.tensor("total_weight"));
  if (reduction_of(op) == Reduction::Mean) grad = grad / total_weight;
  return select(all.counted, -grad * all.weights, 0);
}

/// With one row for each sample.
Value as_rows(Value x) { return x.rank() == 2 ? x : reshape(x, {1, x.elements()}); }

/// By how much each score comes within `margin` of the one that should win.
Value excess_over(Value x, Value winner, double margin) {
  const Value excess = margin - winner + x;
  return select(excess > 0, excess, 0);
}

struct Margins {
  Value excess;
  Value is_target;
  Value weights;
};

Margins margins_of(Context& op) {
  const Value x = as_rows(op.tensor("self"));
  const Value target = reshape(op.raw("target"), {x.size(0), 1});
  const Value is_target = equal(places_along(x, 1), target);
  return {select(is_target, 0, excess_over(x, take_along(x, target, 1), op.number("margin"))),
          is_target,
          op.has("weight") ? gather(at_least_1d(op.tensor("weight")), {0}, {target})
                           : op.constant(1.0)};
}

/// The gradient of each term of a loss that is a mean along the rows of `x`.
Value row_gradients(Context& op, Value x) {
  return unsqueezed(as_vector(unreduced_gradient(op, x.size(0))), 1) /
         static_cast<double>(x.size(1));
}

struct Labels {
  /// Each row's list, with -1 from its first -1 on.
  Value classes;
  Value is_target;
};

Labels labels_of(Context& op, Value x) {
  const Value given = as_rows(op.raw("target"));
  const Value classes = select(places_along(x, 1) < first_place(given < 0, 1), given, -1);
  const auto filled = [&](bool value) {
    return constant(op.builder(), {DType::Bool, x.shape()}, value);
  };
  return {classes, scatter(filled(false), {0, 1}, coordinates_with(classes, 1), filled(true))};
}

/// The sum over each row's labels of `term`, which gets the other classes' excess over that label.
/// One label at a time, so that memory stays linear in the number of classes.
Value over_labels(Value x, const Labels& labels, Value (*term)(Value excess, Value is_label)) {
  const auto add_label = [&](Value i, const Values& now) -> Values {
    const Value scores = now[1];
    const Value label = slice_at(now[2], 1, i);
    const Value excess =
        select(now[3] | (label < 0), 0, excess_over(scores, take_along(scores, label, 1), 1));
    return {now[0] + term(excess, equal(places_along(scores, 1), label)), scores, now[2], now[3]};
  };
  const Value zeros = constant(*x.builder, x.type(), false);
  return ir::repeat(x.size(1), {zeros, x, labels.classes, labels.is_target}, add_label)[0];
}

[[maybe_unused]] const bool kAreTidy = tidy_from(
    2, {"nll_loss", "nll_loss_backward", "nll_loss2d", "nll_loss2d_backward", "multi_margin_loss",
        "multi_margin_loss_backward", "multilabel_margin_loss", "multilabel_margin_loss_backward"});

}  // namespace

WHOLEOP_SPECIFY(nll_loss, R"(
Picks each row's log-probability of a class, and negates it.

rows, classes = reshape(self, [-1, shape(self)[-1]]), reshape(target, [-1])
chosen = (one_hot(classes, shape(self)[-1]) == 1) & (classes != ignore_index)[:, None]
total_weight = sum(where(chosen, default(weight, 1), 0))
output = reduce(sum(where(chosen, -rows * default(weight, 1), 0), 1), reduction, total_weight)
if reduction == "none" and rank(self) == 2:
    total_weight = 0

self: Log-probabilities, as [rows, classes] or one row.
target: Each row's class.
weight: A weight for each class.
reduction: What becomes of the rows' losses.
ignore_index: A target that marks rows which do not count.
-> output: The loss, or that of each row.
-> total_weight: What the mean divides by.

rank(self) in (1, 2)
reduction in ("none", "mean", "sum")
)");
WHOLEOP_COMPOSITE(nll_loss, 2, .aten = {"nll_loss_forward"}, .keeps_sizes = true,
                  .bounds = target_bounds) {
  const Targets all = targets(op);
  const Value x = op.tensor("self");
  const Value rows = places_along(all.classes, 0);
  const Value picked =
      x.rank() == 1 ? gather(x, {0}, {all.classes}) : gather(x, {0, 1}, {rows, all.classes});
  return weighted_loss(op, picked, all, x.rank() == 1);
}

WHOLEOP_SPECIFY(nll_loss_backward, R"(
The gradient of `nll_loss`. Only the shape of `self` counts.

classes, g = reshape(target, [-1]), reshape(grad_output, [-1, 1])
chosen = (one_hot(classes, shape(self)[-1]) == 1) & (classes != ignore_index)[:, None]
g = g / total_weight if reduction == "mean" else g
grad_input = where(chosen, -g * default(weight, 1), 0)
)");
WHOLEOP_COMPOSITE(nll_loss_backward, 2, .keeps_sizes = true, .bounds = target_bounds) {
  const Targets all = targets(op);
  const Value columns = places_along(as_rows(op.raw("self")), 1);
  return select(equal(columns, unsqueezed(all.classes, 1)), unsqueezed(picked_gradient(op, all), 1),
                0);
}

WHOLEOP_COMPOSITE(nll_loss2d, 2, .aten = {"nll_loss2d_forward"}, .keeps_sizes = true,
                  .bounds = pixel_bounds) {
  const Targets all = targets(op);
  const Value x = op.tensor("self");
  const Value classes = reshape(all.classes, {x.size(0), 1, x.size(2), x.size(3)});
  return weighted_loss(op, as_vector(take_along(x, classes, 1)), all, false);
}

WHOLEOP_COMPOSITE(nll_loss2d_backward, 2, .keeps_sizes = true, .bounds = pixel_bounds) {
  const Targets all = targets(op);
  const Value x = op.raw("self");
  const Shape pixels{x.size(0), 1, x.size(2), x.size(3)};
  return select(equal(places_along(x, 1), reshape(all.classes, pixels)),
                reshape(picked_gradient(op, all), pixels), 0);
}

WHOLEOP_COMPOSITE(multi_margin_loss, 2, .bounds = margin_bounds) {
  const Margins margins = margins_of(op);
  const Value losses = op.number("p") == 1 ? margins.excess : margins.excess * margins.excess;
  return reduced_loss(op, mean(losses * margins.weights, {1}));
}

WHOLEOP_COMPOSITE(multi_margin_loss_backward, 2, .bounds = margin_bounds) {
  const auto [excess, is_target, weights] = margins_of(op);
  const Value slopes =
      (op.number("p") == 1 ? convert(excess > 0, excess.dtype()) : 2 * excess) * weights;
  return select(is_target, -sum(slopes, {1}, true), slopes) * row_gradients(op, excess);
}

WHOLEOP_COMPOSITE(multilabel_margin_loss, 2, .aten = {"multilabel_margin_loss_forward"},
                  .bounds = label_bounds) {
  const Value x = as_rows(op.tensor("self"));
  const Labels labels = labels_of(op, x);
  const Value losses =
      over_labels(x, labels, [](Value excess, Value /*is_label*/) { return excess; });
  return {reduced_loss(op, mean(losses, {1})), labels.is_target};
}

WHOLEOP_COMPOSITE(multilabel_margin_loss_backward, 2, .bounds = label_bounds) {
  const Value x = as_rows(op.tensor("self"));
  Labels labels = labels_of(op, x);
  labels.is_target = not_equal(as_rows(op.raw("is_target")), 0);
  const Value slopes = over_labels(x, labels, [](Value excess, Value is_label) {
    const Value violated = convert(excess > 0, excess.dtype());
    return select(is_label, -sum(violated, {1}, true), violated);
  });
  return slopes * row_gradients(op, x);
}

}  // namespace wholeop::ops

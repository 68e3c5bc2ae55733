// Losses and their gradients.
#include <string>

#include "ops/catalogue.h"

namespace wholeop::ops {
namespace {

// ATen's codes for the `reduction` argument.
constexpr std::int64_t kNone = 0;
constexpr std::int64_t kMean = 1;

std::vector<Bound> target_bounds(const Call& call) {
  const std::int64_t classes = call.type("self").shape.back();
  return {{.operand = call.index_of("target"),
           .end = classes,
           .ignored = ir::get(call.attributes, "ignore_index").as<std::int64_t>(),
           .extent = std::to_string(classes) + " classes"}};
}

struct Targets {
  Value classes;  ///< One for each row.
  Value counted;  ///< False where the class is `ignore_index`.
  Value weights;
};

Targets targets(Context& op) {
  const Value target = convert(op.raw("target"), DType::I64);
  const Value classes = reshape(target, {target.elements()});
  return {classes, not_equal(classes, scalar_like(classes, op.integer("ignore_index"))),
          op.has("weight") ? gather(op.tensor("weight"), {0}, {classes})
                           : op.constant(1.0, classes.shape())};
}

}  // namespace

WHOLEOP_COMPOSITE(nll_loss, 1, .aten = {"nll_loss_forward"}, .bounds = target_bounds) {
  const auto [classes, counted, weights] = targets(op);
  const Value x = op.tensor("self");
  const Value rows = iota(op.builder(), classes.type(), 0);
  const Value picked =
      x.rank() == 1 ? gather(x, {0}, {classes}) : gather(x, {0, 1}, {rows, classes});
  const Value losses = select(counted, -picked * weights, 0);
  const Value total_weight = sum(select(counted, weights, 0), {0});
  const std::int64_t reduction = op.integer("reduction");
  if (reduction == kNone) return {losses, x.rank() == 1 ? total_weight : op.constant(0.0)};
  const Value total = sum(losses, {0});
  return {reduction == kMean ? total / total_weight : total, total_weight};
}

WHOLEOP_COMPOSITE(nll_loss_backward, 1, .bounds = target_bounds) {
  op.ignore({"self"});
  const auto [classes, counted, weights] = targets(op);
  Value grad = op.tensor("grad_output");
  const Value total_weight = op.tensor("total_weight");
  if (op.integer("reduction") == kMean) grad = grad / total_weight;
  const Shape column{classes.elements(), 1};
  const Value columns = iota(op.builder(), {DType::I64, {column[0], op.result().shape.back()}}, 1);
  return select(equal(columns, reshape(classes, column)),
                reshape(select(counted, -grad * weights, 0), column), 0);
}

WHOLEOP_COMPOSITE(mse_loss, 1) {
  const Value error = op.tensor("self") - op.tensor("target");
  const std::int64_t reduction = op.integer("reduction");
  const Dims dims = ir::dims_between(0, reduction == kNone ? 0 : error.rank());
  return reduction == kMean ? mean(error * error, dims) : sum(error * error, dims);
}

WHOLEOP_COMPOSITE(mse_loss_backward, 1) {
  const Value x = op.tensor("self");
  const double count = op.integer("reduction") == kMean ? static_cast<double>(x.elements()) : 1;
  return 2 / count * (x - op.tensor("target")) * op.tensor("grad_output");
}

}  // namespace wholeop::ops

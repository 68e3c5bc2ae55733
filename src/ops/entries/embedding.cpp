// Embedding tables and their gradients.
#include <string>

#include "ops/catalogue.h"
#include "ops/lookup.h"

namespace wholeop::ops {
namespace {

std::vector<Bound> table_bounds(const Call& call) {
  const std::int64_t rows = (call.find("weight") ? call.type("weight") : call.result()).shape.at(0);
  return {{.operand = call.index_of("indices"),
           .end = rows,
           .extent = "a table of " + std::to_string(rows) + " rows"}};
}

}  // namespace

WHOLEOP_COMPOSITE(embedding, 1, .complex = true, .bounds = table_bounds) {
  op.ignore({"padding_idx", "scale_grad_by_freq", "sparse"});  // These shape the gradient alone.
  return gather(op.raw("weight"), {0}, {op.raw("indices")});
}

WHOLEOP_COMPOSITE(embedding_backward, 1, .aten = {"embedding_dense_backward"},
                  .bounds = table_bounds) {
  const Value given = convert(op.raw("indices"), DType::I64);
  const Value rows = reshape(given, {given.elements()});
  const Shape column{rows.elements(), 1};
  Value grad = reshape(op.tensor("grad_output"), {rows.elements(), op.result().shape[1]});
  const std::int64_t row_count = op.integer("num_weights");
  if (op.flag("scale_grad_by_freq")) {
    const Value counts =
        scatter(op.constant(0.0, {row_count}), {0}, {rows}, op.constant(1.0, rows.shape()), "add");
    grad = grad / reshape(gather(counts, {0}, {rows}), column);
  }
  if (const std::int64_t padding = op.integer("padding_idx"); padding >= 0) {
    grad = select(reshape(equal(rows, scalar_like(rows, padding)), column), 0, grad);
  }
  return scatter(op.constant(0.0, op.result().shape), {0}, {rows}, grad, "add");
}

}  // namespace wholeop::ops

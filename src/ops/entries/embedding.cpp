// Embedding tables and their gradients.
#include <algorithm>
#include <string>

#include "ops/catalogue.h"
#include "ops/formulas/lookup.h"
#include "ops/formulas/p_norm.h"

namespace wholeop::ops {
namespace {

std::vector<Bound> table_bounds(const Call& call) {
  const std::int64_t rows = (call.find("weight") ? call.type("weight") : call.result()).shape.at(0);
  return {{.operand = call.index_of("indices"),
           .end = rows,
           .extent = "a table of " + std::to_string(rows) + " rows",
           .is_runtime_error = call.result().elements() == 0}};
}

std::vector<Bound> renorm_bounds(const Call& call) {
  std::vector<Bound> bounds = table_bounds(call);
  bounds[0].low = -bounds[0].end;
  return bounds;
}

/// Frequencies are counted over all indices.
Splits by_index_and_column(const Call& call) {
  const std::int64_t rank = call.type("indices").rank();
  const bool counts = get(call.attributes, "scale_grad_by_freq").as<bool>();
  std::string places(rank, '.');
  for (std::int64_t dim = 0; !counts && dim < std::min<std::int64_t>(rank, 8); ++dim)
    places[dim] = static_cast<char>('a' + dim);
  return split_by_letters(call, {{"indices", places}, {"grad_output", places + 'z'}}, {".z"});
}

}  // namespace

WHOLEOP_COMPOSITE(embedding, 1, .complex = true, .keeps_sizes = true, .bounds = table_bounds) {
  op.ignore({"padding_idx", "scale_grad_by_freq", "sparse"});  // These shape the gradient alone.
  return gather(op.raw("weight"), {0}, {op.raw("indices")});
}

WHOLEOP_COMPOSITE(embedding_backward, 1, .aten = {"embedding_dense_backward"}, .keeps_sizes = true,
                  .bounds = table_bounds, .splits = by_index_and_column) {
  const Value rows = as_vector(convert(op.raw("indices"), DType::I64));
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

WHOLEOP_COMPOSITE(embedding_renorm, 1, .bounds = renorm_bounds) {
  const Value table = op.raw("self");
  const Value indices = wrapped_index(as_vector(op.raw("indices")), table.size(0));
  const Value rows = convert(gather(table, {0}, {indices}), widened(table.dtype()));
  const Value norms = unsqueezed(p_norm(rows, {1}, op.number("norm_type")), 1);
  const double most = op.number("max_norm");
  const Value shrunk = select(norms > most, rows * (most / (norms + 1e-7)), rows);
  return scatter(table, {0}, {indices}, convert(shrunk, table.dtype()));
}

}  // namespace wholeop::ops

// Embedding tables and their gradients.
#include <algorithm>
#include <string>

#include "ops/catalogue.h"
#include "ops/formulas/lookup.h"
#include "ops/formulas/p_norm.h"
#include "ops/specification.h"
#include "ops/tidy.h"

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

[[maybe_unused]] const bool kAreTidy =
    tidy_from(2, {"embedding"}, {"padding_idx", "scale_grad_by_freq", "sparse"}) &&
    tidy_from(2, {"embedding_backward"}, {"num_weights"});

}  // namespace

WHOLEOP_SPECIFY(embedding, R"(
Looks rows up in a table.

output = weight[indices]

weight: The table.
indices: Row numbers, as i32 or i64. wholeop checks their range outside the composite.
-> output: One row for each index.

rank(weight) == 2
shape(output) == [*shape(indices), shape(weight)[1]]
)");
WHOLEOP_COMPOSITE(embedding, 2, .complex = true, .keeps_sizes = true, .bounds = table_bounds) {
  return gather(op.raw("weight"), {0}, {op.raw("indices")});
}

WHOLEOP_SPECIFY(embedding_backward, R"(
The gradient of `embedding`'s table.

uses = one_hot(reshape(indices, [-1]), len(grad_weight))
if scale_grad_by_freq:
    uses = uses / maximum(sum(uses, 0), 1)
grad_weight = uses.T @ reshape(grad_output, [len(uses), shape(grad_weight)[1]])
if padding_idx is not None:
    grad_weight[padding_idx] = 0

padding_idx: A row that gets no gradient.
scale_grad_by_freq: Whether a row gets the mean of its gradients, and not their sum.
-> grad_weight: The gradient of the table, whose type gives the number of rows.

0 <= padding_idx < len(grad_weight)
)");
WHOLEOP_COMPOSITE(embedding_backward, 2, .aten = {"embedding_dense_backward"}, .keeps_sizes = true,
                  .bounds = table_bounds, .splits = by_index_and_column) {
  const Value rows = as_vector(convert(op.raw("indices"), DType::I64));
  const Shape column{rows.elements(), 1};
  Value grad = reshape(op.tensor("grad_output"), {rows.elements(), op.result().shape[1]});
  const std::int64_t row_count = op.result().shape[0];
  if (op.flag("scale_grad_by_freq")) {
    const Value counts =
        scatter(op.constant(0.0, {row_count}), {0}, {rows}, op.constant(1.0, rows.shape()), "add");
    grad = grad / reshape(gather(counts, {0}, {rows}), column);
  }
  if (op.has("padding_idx")) {
    const Value padding = scalar_like(rows, op.integer("padding_idx"));
    grad = select(reshape(equal(rows, padding), column), 0, grad);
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

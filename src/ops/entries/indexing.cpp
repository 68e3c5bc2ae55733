// Ops that look up or add to elements by index.
#include <algorithm>
#include <string>

#include "ops/catalogue.h"

namespace wholeop::ops {
namespace {

Bound dimension_bound(const Call& call, std::size_t operand, std::int64_t dim) {
  const std::int64_t size = call.type("self").shape.at(dim);
  return {.operand = operand,
          .end = size,
          .extent = "dimension " + std::to_string(dim) + " of size " + std::to_string(size)};
}

std::vector<Bound> index_bounds(const Call& call) {
  const std::int64_t dim = ir::get(call.attributes, "dim").as<std::int64_t>();
  return {dimension_bound(call, call.index_of("index"), wrap_dim(dim, call.type("self").rank()))};
}

std::vector<Bound> table_bounds(const Call& call) {
  const std::int64_t rows = (call.find("weight") ? call.type("weight") : call.result()).shape.at(0);
  return {{.operand = call.index_of("indices"),
           .end = rows,
           .extent = "a table of " + std::to_string(rows) + " rows"}};
}

std::vector<Bound> wrapping_bounds(const Call& call) {
  std::vector<Bound> bounds;
  for (size_t i = 0; i < call.operands.size(); ++i) {
    if (const auto position = call.operands[i].position) {
      bounds.push_back(dimension_bound(call, i, *position));
      bounds.back().low = -bounds.back().end;
    }
  }
  return bounds;
}

bool has_equal_ranks(const Call& call) {
  const std::int64_t rank = call.type("self").rank();
  return rank > 0 && call.type("index").rank() == rank;
}

bool has_dimensions(const Call& call) { return call.type("self").rank() > 0; }

/// Masks give results whose shapes depend on the data.
bool has_integer_indices(const Call& call) {
  return std::ranges::all_of(call.operands, [](const Operand& operand) {
    return !operand.position || operand.type.dtype == DType::I64 ||
           operand.type.dtype == DType::I32;
  });
}

/// The coordinates of each element of `index`, with its value along `dim`.
Values coordinates(Value index, std::int64_t dim) {
  Values all;
  for (std::int64_t i = 0; i < index.rank(); ++i) {
    all.push_back(i == dim ? index : iota(*index.builder, {DType::I64, index.shape()}, i));
  }
  return all;
}

/// The permutation that moves the first `count` dimensions behind the next `place`.
Dims moved_back(std::int64_t rank, std::int64_t count, std::int64_t place) {
  Dims order = ir::dims_between(0, rank);
  std::rotate(order.begin(), order.begin() + count, order.begin() + count + place);
  return order;
}

}  // namespace

WHOLEOP_COMPOSITE(embedding, 1, .bounds = table_bounds) {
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
        scatter(op.constant(0.0, {row_count}), {0}, {rows}, op.constant(1.0, rows.shape()), true);
    grad = grad / reshape(gather(counts, {0}, {rows}), column);
  }
  if (const std::int64_t padding = op.integer("padding_idx"); padding >= 0) {
    grad = select(reshape(equal(rows, scalar_like(rows, padding)), column), 0, grad);
  }
  return scatter(op.constant(0.0, op.result().shape), {0}, {rows}, grad, true);
}

WHOLEOP_COMPOSITE(gather, 1, .accepts = has_equal_ranks, .bounds = index_bounds) {
  op.ignore({"sparse_grad"});
  const Value x = op.raw("self");
  return gather(x, ir::dims_between(0, x.rank()),
                coordinates(op.raw("index"), op.dims("dim", x)[0]));
}

WHOLEOP_COMPOSITE(scatter_add, 1, .accepts = has_equal_ranks, .bounds = index_bounds) {
  const Value x = op.tensor("self");
  const Value index = op.raw("index");
  const Value used = slice(op.tensor("src"), Dims(x.rank(), 0), index.shape(), Dims(x.rank(), 1));
  return scatter(x, ir::dims_between(0, x.rank()), coordinates(index, op.dims("dim", x)[0]), used,
                 true);
}

WHOLEOP_COMPOSITE(index_select, 1, .accepts = has_dimensions, .bounds = index_bounds) {
  const Value x = op.raw("self");
  const Value index = op.raw("index");
  const Dims dims = op.dims("dim", x);
  return transpose(gather(x, dims, {reshape(index, {index.elements()})}),
                   moved_back(x.rank(), 1, dims[0]));
}

WHOLEOP_COMPOSITE(index, 1, .aten = {"index.Tensor"}, .accepts = has_integer_indices,
                  .bounds = wrapping_bounds) {
  const Value x = op.raw("self");
  Dims dims;
  Values indices;
  for (const auto& [dim, given] : op.list("indices")) {
    const Value index = convert(given, DType::I64);
    dims.push_back(dim);
    indices.push_back(select(index < 0, index + scalar_like(index, x.size(dim)), index));
  }
  const Value found = gather(x, dims, indices);
  // Adjacent indices stay where they were; scattered ones go first.
  if (dims.back() - dims.front() + 1 != std::ssize(dims)) return found;
  const std::int64_t index_rank = found.rank() - x.rank() + std::ssize(dims);
  return transpose(found, moved_back(found.rank(), index_rank, dims.front()));
}

}  // namespace wholeop::ops

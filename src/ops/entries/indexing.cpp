// Ops that look up or add to elements by index.
#include <algorithm>
#include <stdexcept>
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
    const std::optional<std::int64_t> position = call.operands[i].position;
    if (position && call.operands[i].type.dtype != DType::Bool) {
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
  return call.find("indices") && std::ranges::all_of(call.operands, [](const Operand& operand) {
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

/// A subscript made of integer tensors, as in `x[:, i, j]`.
struct Subscript {
  Dims dims;
  Values indices;
  /// The shape that gather gives, and the permutation from that to the shape that PyTorch gives.
  Shape gathered;
  Dims order;
};

Subscript subscript_of(Context& op, Value x) {
  Subscript subscript;
  auto& [dims, indices, gathered, order] = subscript;
  for (const auto& [dim, given] : op.list("indices")) {
    const Value index = convert(given, DType::I64);
    dims.push_back(dim);
    indices.push_back(select(index < 0, index + scalar_like(index, x.size(dim)), index));
    gathered = ir::broadcast_shapes(gathered, index.shape());
  }
  const std::int64_t index_rank = std::ssize(gathered);
  for (const std::int64_t dim : ir::other_dims(x.rank(), dims)) gathered.push_back(x.size(dim));
  // Adjacent indices stay where they were; scattered ones go first.
  const bool is_adjacent = dims.back() - dims.front() + 1 == std::ssize(dims);
  order = moved_back(std::ssize(gathered), index_rank, is_adjacent ? dims.front() : 0);
  return subscript;
}

/// Integer indices, or one mask with one value for all that it selects.
bool has_static_updates(const Call& call) {
  if (!call.find("indices")) return false;
  return has_integer_indices(call) ||
         (call.operands.size() == 3 && call.type("values").rank() == 0 &&
          call.type("indices").dtype == DType::Bool);
}

std::optional<IndexRange> replaced_range(const Call& call, const IndexRanges& operands) {
  if (ir::get(call.attributes, "accumulate").as<bool>()) return std::nullopt;
  return moved_range(call, operands);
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
        scatter(op.constant(0.0, {row_count}), {0}, {rows}, op.constant(1.0, rows.shape()), "add");
    grad = grad / reshape(gather(counts, {0}, {rows}), column);
  }
  if (const std::int64_t padding = op.integer("padding_idx"); padding >= 0) {
    grad = select(reshape(equal(rows, scalar_like(rows, padding)), column), 0, grad);
  }
  return scatter(op.constant(0.0, op.result().shape), {0}, {rows}, grad, "add");
}

WHOLEOP_COMPOSITE(gather, 1, .accepts = has_equal_ranks, .bounds = index_bounds,
                  .range = moved_range) {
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
                 "add");
}

WHOLEOP_COMPOSITE(index_select, 1, .accepts = has_dimensions, .bounds = index_bounds,
                  .range = moved_range) {
  const Value x = op.raw("self");
  const Value index = op.raw("index");
  const Dims dims = op.dims("dim", x);
  return transpose(gather(x, dims, {reshape(index, {index.elements()})}),
                   moved_back(x.rank(), 1, dims[0]));
}

WHOLEOP_COMPOSITE(index_add, 1, .accepts = has_dimensions, .bounds = index_bounds) {
  const Value x = op.tensor("self");
  const Value index = op.raw("index");
  const Dims dims = op.dims("dim", x);
  Shape shape = x.shape();
  shape[dims[0]] = index.elements();
  const Value source = op.tensor("source");
  if (source.shape() != shape) throw std::logic_error("the source does not fit");
  const Value rows =
      transpose(op.tensor("alpha") * source, ir::inverse(moved_back(x.rank(), 1, dims[0])));
  return scatter(x, dims, {reshape(index, {index.elements()})}, rows, "add");
}

WHOLEOP_COMPOSITE(index, 1, .aten = {"index.Tensor"}, .accepts = has_integer_indices,
                  .bounds = wrapping_bounds, .range = moved_range) {
  const Value x = op.raw("self");
  const Subscript subscript = subscript_of(op, x);
  return transpose(gather(x, subscript.dims, subscript.indices), subscript.order);
}

WHOLEOP_COMPOSITE(index_put, 1, .aten = {"_index_put_impl"}, .accepts = has_static_updates,
                  .bounds = wrapping_bounds, .range = replaced_range) {
  op.ignore({"unsafe"});
  const Value x = op.tensor("self");
  const Value values = op.tensor("values");
  const bool accumulate = op.flag("accumulate");
  if (const auto [first, mask] = *op.list("indices").begin(); mask.dtype() == DType::Bool) {
    const Dims dims = ir::dims_between(first, first + mask.rank());
    if (ir::pick(x.shape(), dims) != mask.shape()) throw std::logic_error("the mask does not fit");
    return select(broadcast_in_dim(mask, x.shape(), dims), accumulate ? x + values : values, x);
  }
  const Subscript subscript = subscript_of(op, x);
  const Value updates = broadcast_to(values, ir::pick(subscript.gathered, subscript.order));
  return scatter(x, subscript.dims, subscript.indices,
                 transpose(updates, ir::inverse(subscript.order)), accumulate ? "add" : "");
}

}  // namespace wholeop::ops

// Ops that look up elements by index, and assignment to a subscript.
#include <algorithm>
#include <stdexcept>

#include "ops/catalogue.h"
#include "ops/formulas/lookup.h"
#include "ops/specification.h"
#include "ops/tidy.h"

namespace wholeop::ops {
namespace {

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

/// Masks give results whose shapes depend on the data.
bool has_integer_indices(const Call& call) {
  return call.find("indices") && std::ranges::all_of(call.operands, [](const Operand& operand) {
           return !operand.position || operand.type.dtype == DType::I64 ||
                  operand.type.dtype == DType::I32;
         });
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
    dims.push_back(dim);
    indices.push_back(wrapped_index(given, x.size(dim)));
    gathered = ir::broadcast_shapes(gathered, given.shape());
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

[[maybe_unused]] const bool kAreTidy = tidy_from(2, {"gather", "index_select"}, {"sparse_grad"});

}  // namespace

WHOLEOP_SPECIFY(gather, R"(
Picks elements along one dimension.

output = take_along(self, index, dim)

self: The values.
index: For each result, its place along `dim`. wholeop checks their range outside the composite.
dim: The dimension that is indexed.
-> output: The picked values.

0 <= dim < rank(self) or dim == rank(self) == 0
shape(output) == shape(index)
)");
WHOLEOP_COMPOSITE(gather, 2, .complex = true, .keeps_sizes = true, .bounds = runtime_index_bounds,
                  .range = moved_range) {
  const auto [x, dim] = lines_of(op, op.raw("self"));
  return take_along(x, at_least_1d(op.raw("index")), dim);
}

WHOLEOP_SPECIFY(index_select, R"(
Picks slices along one dimension.

output = self[(slice(None),) * dim + (index,)]

self: The values.
index: The slices' numbers, as a vector. wholeop checks their range outside the composite.
dim: The dimension that is indexed.
-> output: The picked slices.

0 <= dim < rank(self) or dim == rank(self) == 0
)");
WHOLEOP_COMPOSITE(index_select, 2, .complex = true, .keeps_sizes = true,
                  .bounds = runtime_index_bounds, .range = moved_range) {
  const auto [x, dim] = lines_of(op, op.raw("self"));
  return transpose(gather(x, {dim}, {as_vector(op.raw("index"))}), moved_back(x.rank(), 1, dim));
}

WHOLEOP_COMPOSITE(take, 1, .complex = true, .bounds = flat_index_bounds, .range = moved_range) {
  const Value x = as_vector(op.raw("self"));
  return gather(x, {0}, {wrapped_index(op.raw("index"), x.elements())});
}

WHOLEOP_COMPOSITE(index, 1, .aten = {"index.Tensor"}, .complex = true, .keeps_sizes = true,
                  .accepts = has_integer_indices, .bounds = wrapping_bounds, .range = moved_range) {
  const Value x = op.raw("self");
  const Subscript subscript = subscript_of(op, x);
  return transpose(gather(x, subscript.dims, subscript.indices), subscript.order);
}

WHOLEOP_COMPOSITE(index_put, 1, .aten = {"_index_put_impl"}, .complex = true, .keeps_sizes = true,
                  .races = true, .accepts = has_static_updates, .bounds = wrapping_bounds,
                  .range = replaced_range) {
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
  const Value updates =
      transpose(broadcast_to(values, ir::pick(subscript.gathered, subscript.order)),
                ir::inverse(subscript.order));
  if (accumulate) return scatter(x, subscript.dims, subscript.indices, updates, "add");
  return values.elements() == 1 ? scatter(x, subscript.dims, subscript.indices, updates)
                                : scatter_in_order(x, subscript.dims, subscript.indices, updates);
}

}  // namespace wholeop::ops

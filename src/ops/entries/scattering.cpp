// Ops that write to or combine with elements by index or by mask.
#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

#include "ops/catalogue.h"
#include "ops/formulas/conversions.h"
#include "ops/formulas/lookup.h"
#include "ops/specification.h"
#include "ops/tidy.h"

namespace wholeop::ops {
namespace {

/// Where a scatter writes, and what.
struct Writes {
  Value x;
  Dims dims;
  Values indices;
  Value updates;

  [[nodiscard]] Value into(Value base, Value values, const std::string& combiner = "") const {
    return scatter(base, dims, indices, broadcast_to(values, updates.shape()), combiner);
  }
  [[nodiscard]] Value combined(const std::string& combiner) const {
    return into(x, updates, combiner);
  }
  [[nodiscard]] Value in_order() const { return scatter_in_order(x, dims, indices, updates); }
};

/// One element for each of `index`, from the tensor `src` or the scalar `value`.
Writes element_writes(Context& op) {
  const auto [x, dim] = lines_of(op, op.tensor("self"));
  const Value index = at_least_1d(op.raw("index"));
  const Value source = op.tensor(op.has("src") ? "src" : "value");
  // With an empty index, no shapes need agree.
  if (index.elements() == 0) return {x, {}, {}, op.constant(0.0, {0})};
  const Value updates = op.has("src") ? slice(at_least_1d(source), Dims(x.rank(), 0), index.shape(),
                                              Dims(x.rank(), 1))
                                      : broadcast_to(source, index.shape());
  return {x, ir::dims_between(0, x.rank()), coordinates_with(index, dim), updates};
}

/// One slice along `dim` for each element of `index`, from `source` or the single `value`.
Writes slice_writes(Context& op) {
  const auto [x, dim] = lines_of(op, op.tensor("self"));
  const Value index = as_vector(op.raw("index"));
  Shape shape = x.shape();
  shape[dim] = index.elements();
  const Value source =
      op.has("source") ? at_least_1d(op.tensor("source")) : broadcast_to(op.tensor("value"), shape);
  if (source.shape() != shape) throw std::logic_error("the source does not fit");
  Dims order = ir::other_dims(x.rank(), {dim});
  order.insert(order.begin(), dim);
  return {x, {dim}, {index}, transpose(source, order)};
}

Value floor_quotient(Value total, Value count) {
  if (!is_integer(total.dtype())) return total / convert(count, total.dtype());
  total = convert(total, DType::I64);
  const Value quotient = total / count;
  return select(quotient * count > total, quotient - 1, quotient);
}

/// By the op's `reduce` and `include_self`.
Value reduced_writes(Context& op, Writes writes) {
  const std::string& kind = op.text("reduce");
  const bool includes_self = op.flag("include_self");
  if (kind == "amax" || kind == "amin" || kind == "max" || kind == "min") {
    // Taking one of the updates twice changes no extreme.
    if (!includes_self) writes.x = writes.combined("");
    return writes.combined(kind.ends_with("max") ? "maximum" : "minimum");
  }
  if (!includes_self) writes.x = writes.into(writes.x, op.constant(kind == "prod"));
  if (kind == "prod") return writes.combined("multiply");
  if (kind == "sum") return writes.combined("add");
  if (kind != "mean") throw std::logic_error("there is no reduction named " + kind);
  const Value own = constant(op.builder(), {DType::I64, writes.x.shape()}, includes_self);
  const Value count = writes.into(own, scalar_like(own, true), "add");
  return floor_quotient(writes.combined("add"), maximum(count, 1));
}

std::vector<Bound> index_bounds(const Call& call) { return {index_bound(call)}; }

std::vector<Bound> wrapping_index_bounds(const Call& call) {
  Bound bound = index_bound(call);
  bound.low = -bound.end;
  return {std::move(bound)};
}

/// The mask, broadcast with the tensor of that name.
Value full_mask(Context& op, std::string_view name) {
  const Value mask = convert(op.raw("mask"), DType::Bool);
  return broadcast_to(mask, ir::broadcast_shapes(mask.shape(), op.raw(name).shape()));
}

std::vector<Requirement> has_enough_source(Context& op) {
  const std::int64_t available = op.call().type("source").elements();
  if (available >= op.result().elements()) return {};
  const Value count = sum(as_vector(convert(full_mask(op, "self"), DType::I64)), {0});
  return {{count <= scalar_like(count, available),
           "the source has fewer elements than the mask selects"}};
}

void with_one_element(Sizes& sizes) {
  for (const char* name : {"index", "source"}) std::ranges::fill(sizes[name], 1);
}

[[maybe_unused]] const bool kAreTidy = tidy_from(2, {"scatter_add"});

}  // namespace

WHOLEOP_COMPOSITE(scatter, 1, .aten = {"scatter.src"}, .complex = true, .keeps_sizes = true,
                  .bounds = runtime_index_bounds, .range = moved_range) {
  return element_writes(op).in_order();
}

WHOLEOP_COMPOSITE(scatter_value, 1, .aten = {"scatter.value"}, .scalar_operands = {"value"},
                  .complex = true, .bounds = runtime_index_bounds, .range = moved_range) {
  return element_writes(op).combined("");
}

WHOLEOP_COMPOSITE(scatter_with_reduce, 1, .aten = {"scatter.reduce"}, .complex = true,
                  .bounds = runtime_index_bounds) {
  return element_writes(op).combined(op.text("reduce"));
}

WHOLEOP_COMPOSITE(scatter_value_with_reduce, 1, .aten = {"scatter.value_reduce"},
                  .scalar_operands = {"value"}, .complex = true, .bounds = runtime_index_bounds) {
  return element_writes(op).combined(op.text("reduce"));
}

WHOLEOP_SPECIFY(scatter_add, R"(
Adds elements at places along one dimension. It is the gradient of `gather`.

added = src[tuple(slice(length) for length in shape(index))]
output = self + adjoint(lambda x: take_along(x, index, dim), added, shape(self))

self: What is added to.
index: For each element of `src` that it covers, the place along `dim`.
src: What is added.
dim: The dimension that is indexed.
-> output: The sums.

0 <= dim < rank(self) or dim == rank(self) == 0
shape(output) == shape(self)
)");
WHOLEOP_COMPOSITE(scatter_add, 2, .complex = true, .keeps_sizes = true,
                  .bounds = runtime_index_bounds) {
  return element_writes(op).combined("add");
}

WHOLEOP_COMPOSITE(scatter_reduce, 1, .aten = {"scatter_reduce.two"}, .complex = true,
                  .keeps_sizes = true, .bounds = runtime_index_bounds) {
  return reduced_writes(op, element_writes(op));
}

WHOLEOP_COMPOSITE(index_add, 1, .complex = true, .keeps_sizes = true,
                  .bounds = runtime_index_bounds) {
  const Writes writes = slice_writes(op);
  return writes.into(writes.x, op.tensor("alpha") * writes.updates, "add");
}

WHOLEOP_COMPOSITE(index_reduce, 1, .bounds = runtime_index_bounds) {
  return reduced_writes(op, slice_writes(op));
}

WHOLEOP_COMPOSITE(index_copy, 1, .complex = true, .keeps_sizes = true, .races = true,
                  .bounds = index_bounds, .range = moved_range) {
  return slice_writes(op).in_order();
}

WHOLEOP_COMPOSITE(index_fill, 1, .aten = {"index_fill.int_Scalar", "index_fill.int_Tensor"},
                  .scalar_operands = {"value"}, .complex = true, .bounds = wrapping_index_bounds,
                  .requirements = value_fits, .range = moved_range) {
  Writes writes = slice_writes(op);
  writes.indices = {wrapped_index(writes.indices[0], writes.x.size(writes.dims[0]))};
  return writes.combined("");
}

WHOLEOP_COMPOSITE(put, 1, .complex = true, .races = true, .miniature = with_one_element,
                  .bounds = flat_index_bounds) {
  const Value x = as_vector(op.tensor("self"));
  const Value index = wrapped_index(as_vector(op.raw("index")), x.elements());
  const Writes writes{x, {0}, {index}, reshape(op.tensor("source"), index.shape())};
  return op.flag("accumulate") ? writes.combined("add") : writes.in_order();
}

WHOLEOP_COMPOSITE(masked_scatter, 1, .complex = true, .requirements = has_enough_source,
                  .range = moved_range) {
  const Value mask = full_mask(op, "self");
  const Value source = as_vector(op.raw("source"));
  return select(mask, gather(source, {0}, {ranks_among_true(mask, 0)}), op.raw("self"));
}

WHOLEOP_COMPOSITE(masked_scatter_backward, 1, .complex = true) {
  op.ignore({"sizes"});
  const Value mask = full_mask(op, "grad_output");
  return scatter(op.constant(0.0, {op.result().elements()}), {0}, {ranks_among_true(mask, -1)},
                 broadcast_to(op.tensor("grad_output"), mask.shape()));
}

}  // namespace wholeop::ops

// Sums, means and maxima over bags of a table's rows, and their gradients.
#include <string>

#include "eager_habits.h"
#include "ops/catalogue.h"
#include "ops/formulas/bag_modes.h"
#include "ops/formulas/floats.h"
#include "ops/formulas/ordering.h"

namespace wholeop::ops {
namespace {

using namespace bag_modes;

Value integers(Context& op, std::string_view name) {
  return as_vector(convert(op.raw(name), DType::I64));
}

/// For each index, the last bag that starts at or before it.
Value bags_from(Value offsets, Value indices) {
  if (indices.elements() == 0) return indices;
  const Value starts = scatter(constant(*indices.builder, indices.type(), false), {0}, {offsets},
                               constant(*indices.builder, offsets.type(), true), "add");
  return cumulative("add", starts, 0) - 1;
}

/// With -1 for the padding index, which belongs to no bag.
Value without_padding(Context& op, Value bags, Value indices) {
  return select(equal(indices, scalar_like(indices, op.integer("padding_idx"))), -1, bags);
}

Value counts_of(Value places, std::int64_t size) {
  return scatter(constant(*places.builder, {DType::I64, {size}}, false), {0}, {places},
                 constant(*places.builder, places.type(), true), "add");
}

Value as_column(Value x, DType dtype) { return unsqueezed(convert(x, dtype), 1); }

Value times_sample_weights(Context& op, Value rows) {
  if (!op.has("per_sample_weights")) return rows;
  return rows * as_column(op.tensor("per_sample_weights"), rows.dtype());
}

/// The first of the greatest elements of each bag, and its row of the table. As in eager, NaN
/// counts only where it comes first.
Picked bag_maxima(const Context& op, Value rows, Value indices, Value bags) {
  const Shape& shape = op.result().shape;
  const Value order = places_along(rows, 0);
  const Value none = scalar_like(order, rows.size(0));
  const auto first_where = [&](Value hit) {
    return scatter(broadcast_to(none, shape), {0}, {bags}, select(hit, order, none), "minimum");
  };
  const Value first = first_where(constant(op.builder(), {DType::Bool, {}}, true));
  const Value greatest = scatter(op.constant(-floats::kInfinity, shape), {0}, {bags},
                                 select(is_nan(rows), -floats::kInfinity, rows), "maximum");
  const Value place = select(is_nan(take_along(rows, first, 0)), first,
                             first_where(equal(rows, gather(greatest, {0}, {bags}))));
  const Value is_empty = equal(first, none);
  return {select(is_empty, 0, take_along(rows, place, 0)),
          select(is_empty, 0, gather(indices, {0}, {place}))};
}

/// PyTorch's kernels disagree on the lengths of the results that only backward reads.
Value as_result(const Context& op, std::size_t index, Value vector) {
  const std::int64_t length = op.call().results.at(index).type.elements();
  return pad(vector, 0, {0}, {length - vector.elements()}, {0});
}

/// Each index's bag, as forward left it or else from the offsets.
Value recorded_bags(Context& op, Value indices) {
  op.ignore({"offsets"});
  const Value given = integers(op, "offset2bag");
  return given.elements() == indices.elements() ? given
                                                : bags_from(integers(op, "offsets"), indices);
}

/// For each index, its bag's row of `grad`, or zeros if it is in none.
Value bag_gradients(Value grad, Value bags) {
  const Value is_in_bag = (bags >= 0) & (bags < scalar_like(bags, grad.size(0)));
  return select(unsqueezed(is_in_bag, 1), gather(grad, {0}, {bags}), 0);
}

/// torch 2.13 divides the gradient of the i-th least row in use by the frequency of the i-th least
/// index, with repeats counted, rather than by the row's own.
Value frequency_divisors(Value indices, std::int64_t row_count) {
  const Value counts = counts_of(indices, row_count);
  if (eager::kBagsScaleByOwnFrequency) return gather(counts, {0}, {indices});
  const Value ranks = gather(ranks_among_true(counts > 0, 0), {0}, {indices});
  return gather(counts, {0}, {gather(sorted_lines({indices, 0}).values, {0}, {ranks})});
}

Value table_gradient(Context& op) {
  op.ignore({"bag_size", "maximum_indices", "offset2bag", "offsets", "scale_grad_by_freq", "sparse",
             "padding_idx", "num_weights"});
  const Value grad = op.tensor("grad");
  const Value indices = integers(op, "indices");
  const Value zeros = op.constant(0.0, op.result().shape);
  const std::int64_t mode = op.integer("mode");
  if (mode == kMax) {
    const Value sizes = narrow(integers(op, "bag_size"), 0, 0, grad.size(0));
    const Value rows = select(unsqueezed(sizes > 0, 1), op.raw("maximum_indices"), -1);
    return scatter(zeros, {0, 1}, coordinates_with(rows, 0), grad, "add");
  }
  const Value bags = without_padding(op, recorded_bags(op, indices), indices);
  Value rows = times_sample_weights(op, bag_gradients(grad, bags));
  if (op.flag("scale_grad_by_freq")) {
    rows = rows / as_column(frequency_divisors(indices, zeros.size(0)), rows.dtype());
  }
  if (mode == kMean) {
    rows =
        rows / as_column(maximum(gather(integers(op, "bag_size"), {0}, {bags}), 1), rows.dtype());
  }
  // The weight of a padding index may be anything.
  return scatter(zeros, {0}, {select(bags < 0, -1, indices)}, rows, "add");
}

std::vector<Bound> row_bounds(const Call& call) {
  const std::int64_t rows = (call.find("weight") ? call.type("weight") : call.result()).shape.at(0);
  return {{.operand = call.index_of("indices"),
           .end = rows,
           .extent = "a table of " + std::to_string(rows) + " rows",
           .is_runtime_error = true}};
}

std::vector<Bound> row_and_offset_bounds(const Call& call) {
  const std::int64_t length = call.type("indices").elements();
  return {row_bounds(call).front(),
          {.operand = call.index_of("offsets"),
           .end = length + 1,
           .extent = "offsets into " + std::to_string(length) + " indices",
           .is_runtime_error = true}};
}

std::vector<Requirement> has_ordered_offsets(Context& op) {
  const Value offsets = integers(op, "offsets");
  const std::int64_t count = offsets.elements();
  if (count == 0) return {};
  const Value ends =
      pad(offsets, scalar_like(offsets, op.raw("indices").elements()), {-1}, {1}, {0});
  return {{equal(narrow(offsets, 0, 0, 1), 0), "offsets[0] has to be 0"},
          {offsets <= ends, "offsets may neither decrease nor exceed the input's length"}};
}

/// What the meta kernel leaves unchecked. A trial on single elements cannot stand in: with a last
/// offset it would have an index but no bag, and eager would write out of bounds.
bool has_fitting_operands(const Call& call) {
  return call.type("indices").rank() == 1 && call.type("offsets").rank() == 1 &&
         (!call.find("per_sample_weights") ||
          call.type("per_sample_weights").dtype == call.type("weight").dtype);
}

bool is_dense(const Call& call) { return !ir::get(call.attributes, "sparse").as<bool>(); }

}  // namespace

WHOLEOP_COMPOSITE(embedding_bag, 1, .aten = {"_embedding_bag", "_embedding_bag_forward_only"},
                  .any_dtype = true, .keeps_sizes = true, .accepts = has_fitting_operands,
                  .bounds = row_and_offset_bounds, .requirements = has_ordered_offsets,
                  .ascends = "offsets") {
  op.ignore({"scale_grad_by_freq", "sparse", "include_last_offset"});
  const Value indices = integers(op, "indices");
  const Value offsets = integers(op, "offsets");
  const Value rows = convert(gather(op.raw("weight"), {0}, {indices}), widened(op.result().dtype));
  const std::int64_t count = op.result().shape[0];
  const std::int64_t mode = op.integer("mode");
  const Value bags = bags_from(narrow(offsets, 0, 0, count), indices);
  const Value members = without_padding(op, bags, indices);
  const Value sizes = counts_of(members, count);
  if (mode == kMax) {
    const auto [maxima, places] = bag_maxima(op, rows, indices, members);
    return {maxima, as_result(op, 1, bags), as_result(op, 2, sizes), places};
  }

  // Only eager's fast sum leaves out the indices beyond a last offset.
  const bool stops_at_last = rows.dtype() == DType::F32 && op.integer("padding_idx") < 0;
  const Value summed = stops_at_last ? bags_from(offsets, indices) : members;
  const Value totals = scatter(op.constant(0.0, op.result().shape), {0}, {summed},
                               times_sample_weights(op, rows), "add");
  if (mode == kSum) {
    const Value zero = op.constant(0.0);
    return {totals, as_result(op, 1, stops_at_last ? summed : bags), zero, zero};
  }
  return {totals / as_column(maximum(sizes, 1), totals.dtype()), as_result(op, 1, bags),
          as_result(op, 2, sizes), as_result(op, 3, sizes)};
}

WHOLEOP_COMPOSITE(embedding_bag_backward, 1, .aten = {"_embedding_bag_backward"},
                  .keeps_sizes = true, .accepts = is_dense, .bounds = row_bounds) {
  return table_gradient(op);
}

WHOLEOP_COMPOSITE(embedding_bag_dense_backward, 1, .aten = {"_embedding_bag_dense_backward"},
                  .bounds = row_bounds) {
  return table_gradient(op);
}

WHOLEOP_COMPOSITE(embedding_bag_per_sample_weights_backward, 1,
                  .aten = {"_embedding_bag_per_sample_weights_backward"}, .bounds = row_bounds) {
  op.ignore({"mode"});
  const Value indices = integers(op, "indices");
  const Value bags = without_padding(op, recorded_bags(op, indices), indices);
  const Value grad = bag_gradients(op.tensor("grad"), bags);
  const Value rows = convert(gather(op.raw("weight"), {0}, {indices}), grad.dtype());
  return select(bags < 0, 0, sum(grad * rows, {1}));
}

}  // namespace wholeop::ops

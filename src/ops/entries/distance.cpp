// Distances between the rows of matrices. Each loop runs over one of the three dimensions, so that
// memory stays near the result's.
#include <cmath>
#include <cstdint>

#include "ir/control.h"
#include "ops/catalogue.h"
#include "ops/formulas/lookup.h"

namespace wholeop::ops {
namespace {

Value transposed_matrices(Value x) {
  Dims order = ir::dims_between(0, x.rank() - 2);
  order.insert(order.end(), {x.rank() - 1, x.rank() - 2});
  return transpose(x, order);
}

/// Whether the rows are those of two matrices, as for cdist, or of one, as for pdist.
enum class Rows : std::uint8_t { OfTwo, OfOne };

Value with_difference(Value total, Value difference, double p, Rows rows) {
  const Value z = abs(difference);
  if (p == 0) return total + minimum(ceil(z), 1);
  if (p == 1) return total + z;
  if (p == 2) return total + z * z;
  if (!std::isinf(p)) return total + power(z, p);
  // Eager's maximum passes over NaN in cdist alone.
  return rows == Rows::OfTwo ? select(z > total, z, total) : maximum(z, total);
}

/// From each row of `a` to each row of `b`, in a tensor of the given shape.
Value distances(Value a, Value b, const Shape& shape, double p, Rows rows) {
  const auto add_column = [&](Value i, const Values& now) -> Values {
    const Value difference =
        slice_at(now[1], now[1].rank() - 1, i) - slice_at(now[2], now[2].rank() - 2, i);
    return {with_difference(now[0], difference, p, rows), now[1], now[2]};
  };
  const Value zeros = constant(*a.builder, {a.dtype(), shape}, false);
  const Value total = ir::repeat(a.size(-1), {zeros, a, transposed_matrices(b)}, add_column)[0];
  if (p == 0 || p == 1 || std::isinf(p)) return total;
  return p == 2 ? sqrt(total) : power(total, 1 / p);
}

/// The gradient of one of a distance's differences. It is NaN where eager's is.
Value difference_backward(Value grad, Value difference, Value distance, double p) {
  const Value z = abs(difference);
  const Value sign = select(difference > 0, 1, select(difference < 0, -1, z));
  if (p == 1) return grad * sign;
  if (std::isinf(p)) return grad * sign * (1 - minimum(ceil(abs(z - distance)), 1));
  if (p == 2) return select(equal(distance, 0), 0, grad * (difference / distance));
  const Value is_flat = p < 1 ? equal(distance, 0) | equal(z, 0) : equal(distance, 0);
  return select(is_flat, 0, grad * sign * power(z / distance, p - 1));
}

/// The gradient of `a`, broadcast to the batch of the distances.
Value distances_backward(Value grad, Value a, Value b, Value distance, double p, Rows rows) {
  if (p == 0 || distance.elements() == 0) return scalar_like(a, 0.0);
  Shape shape = distance.shape();
  shape.back() = a.size(-1);
  const Value zeros = constant(*a.builder, {a.dtype(), shape}, false);
  const std::int64_t last = distance.rank() - 1;
  const auto add_row = [&](Value i, const Values& now) -> Values {
    Value difference = now[2] - slice_at(now[3], now[3].rank() - 2, i);
    // A row is not paired with itself, where an infinity would give NaN.
    if (rows == Rows::OfOne)
      difference = select(equal(iota(*i.builder, {i.dtype(), shape}, 0), i), 0, difference);
    Values next = now;
    next[0] = now[0] + difference_backward(slice_at(now[1], last, i), difference,
                                           slice_at(now[4], last, i), p);
    return next;
  };
  return ir::repeat(b.size(-2), {zeros, reshape(grad, distance.shape()), a, b, distance},
                    add_row)[0];
}

/// For each two of `count` rows, their place in the list of pairs; -1 on the diagonal.
Value pair_places(ir::Builder& builder, std::int64_t count) {
  const ir::Type square{DType::I64, {count, count}};
  const Value row = iota(builder, square, 0);
  const Value column = iota(builder, square, 1);
  const Value i = minimum(row, column);
  const Value j = maximum(row, column);
  return select(equal(i, j), -1, i * scalar_like(i, count) - i * (i + 1) / 2 + j - i - 1);
}

/// In place of a trial on single elements, whose one row would have no pair.
bool eager_takes_matrix(const Call& call) {
  const ir::Type& type = call.type("self");
  return type.rank() == 2 && is_float(type.dtype) && !is_half(type.dtype);
}

}  // namespace

WHOLEOP_COMPOSITE(cdist, 1, .aten = {"_cdist_forward"}) {
  op.ignore({"compute_mode"});
  const Value a = op.tensor("x1");
  return distances(a, op.tensor("x2"), op.result().shape, op.number("p"), Rows::OfTwo);
}

WHOLEOP_COMPOSITE(cdist_backward, 1, .aten = {"_cdist_backward"}) {
  const Value grad = op.tensor("grad");
  const Value a = op.tensor("x1");
  const Value b = op.tensor("x2");
  return distances_backward(grad, a, b, op.tensor("cdist"), op.number("p"), Rows::OfTwo);
}

WHOLEOP_COMPOSITE(pdist, 1, .aten = {"_pdist_forward"}, .any_dtype = true,
                  .accepts = eager_takes_matrix) {
  const Value x = op.tensor("self");
  const Value places = pair_places(op.builder(), x.size(0));
  const Value square = distances(x, x, places.shape(), op.number("p"), Rows::OfOne);
  return scatter(op.constant(0.0, op.result().shape), {0}, {places}, square);
}

WHOLEOP_COMPOSITE(pdist_backward, 1, .aten = {"_pdist_backward"}, .any_dtype = true) {
  const Value x = op.tensor("self");
  const Value places = pair_places(op.builder(), x.size(0));
  const auto square = [&](std::string_view name) {
    return select(places < 0, 0, gather(op.tensor(name), {0}, {places}));
  };
  const Value grad = square("grad");
  return distances_backward(grad, x, x, square("pdist"), op.number("p"), Rows::OfOne);
}

}  // namespace wholeop::ops

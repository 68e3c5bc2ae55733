// Max pooling and unpooling over the last two or three dimensions, and their gradients.
#include <limits>
#include <numeric>
#include <stdexcept>
#include <string>

#include "ir/control.h"
#include "ops/catalogue.h"
#include "ops/formulas/windows.h"
#include "ops/specification.h"
#include "ops/tidy.h"

namespace wholeop::ops {
namespace {

/// Of two (value, position) pairs, the one that eager keeps: the first maximum, or the last NaN.
Values larger(const Values& a, const Values& b) {
  Value takes_b = (b[0] > a[0]) | (equal(b[0], a[0]) & (b[1] < a[1]));
  if (is_float(a[0].dtype())) takes_b = takes_b | (is_nan(b[0]) & (~is_nan(a[0]) | (b[1] > a[1])));
  return {select(takes_b, b[0], a[0]), select(takes_b, b[1], a[1])};
}

/// The pair that every other is larger than.
Values smallest(Value like) {
  constexpr auto kLast = std::numeric_limits<std::int64_t>::max();
  const DType dtype = like.dtype();
  ir::Number lowest = -std::numeric_limits<double>::infinity();
  if (!is_float(dtype))
    lowest =
        is_unsigned(dtype)
            ? 0
            : -1 - static_cast<std::int64_t>(std::uint64_t{kLast} >>
                                             static_cast<unsigned>(64 - 8 * byte_width(dtype)));
  return {scalar_like(like, lowest), constant(*like.builder, {DType::I64, {}}, kLast)};
}

/// Dilation can step over a whole input, and eager then gives a position outside it.
void require_elements(const Windows& windows, const Shape& plane) {
  for (std::int64_t i = 0; i < windows.rank(); ++i) {
    for (std::int64_t window = 0; window < windows.count[i]; ++window) {
      std::int64_t first = window * windows.stride[i] - windows.padding[i];
      while (first < 0) first += windows.dilation[i];
      if (first >= plane[i]) throw std::logic_error("a window holds nothing but padding");
    }
  }
}

Values max_pool(Context& op, std::int64_t rank) {
  const Value x = op.tensor("self");
  const Windows windows = pooling_windows(op, rank, op.result().shape);
  const Shape plane = last(x.shape(), rank);
  require_elements(windows, plane);
  Value position = constant(op.builder(), {DType::I64, {}}, false);
  for (std::int64_t dim = x.rank() - rank; dim < x.rank(); ++dim) {
    position = position * scalar_like(position, x.size(dim)) +
               iota(op.builder(), {DType::I64, x.shape()}, dim);
  }
  return reduce_windows({x, position}, smallest(x), windows, larger);
}

/// Puts each element of `updates` at its position in a plane of the result, which is otherwise
/// zero.
Value place(Context& op, Value updates, std::int64_t rank, const std::string& combiner) {
  const Value indices = op.raw("indices");
  if (indices.shape() != updates.shape()) throw std::logic_error("the indices do not fit");
  const Value positions = planes(indices, rank);
  const Value zeros = planes(op.constant(0.0, op.result().shape), rank);
  const Value plane = counting(op.builder(), positions.size(0), 0, 2);
  return scatter(zeros, {0, 1}, {plane, positions}, planes(updates, rank), combiner);
}

/// The indices say all that the other arguments would.
Value max_pool_backward(Context& op, std::int64_t rank) {
  op.ignore({"self", "kernel_size", "stride", "padding", "dilation", "ceil_mode", "output_size"});
  return place(op, op.tensor("grad_output"), rank, "add");
}

Value max_unpool(Context& op, std::int64_t rank) {
  op.ignore({"output_size", "stride", "padding"});
  return place(op, op.tensor("self"), rank, "");
}

std::vector<Bound> plane_bounds(const Call& call) {
  const std::int64_t size = ir::element_count(ir::get(call.attributes, "output_size").integers());
  return {{.operand = call.index_of("indices"),
           .end = size,
           .extent = "an output of " + std::to_string(size) + " elements a channel",
           .is_runtime_error = true}};
}

/// The maxima of windows at any places. `coordinates` has one tensor for each of the last
/// dimensions of `x`, and they broadcast to (planes, windows..., elements of a window...).
Values max_at(Value x, const Values& coordinates) {
  const std::int64_t rank = std::ssize(coordinates);
  Value position = coordinates[0];
  for (std::int64_t i = 1; i < rank; ++i) {
    position = position * scalar_like(position, x.size(i - rank)) + coordinates[i];
  }
  const Shape rows = planes(x, rank).shape();
  const Value plane = counting(*x.builder, rows[0], 0, 1 + 2 * rank, rows[1]);
  const Value values = gather(reshape(x, {x.elements()}), {0}, {plane + position});
  return ir::reduce_together({values, broadcast_to(position, values.shape())}, smallest(x),
                             ir::dims_between(1 + rank, 1 + 2 * rank), larger);
}

/// Window `i` starts `i * size % count` parts in `count` into its first element.
std::int64_t widest_window(std::int64_t size, std::int64_t count) {
  const std::int64_t latest_start = count - std::gcd(size, count);
  return (latest_start + size + count - 1) / count;
}

Values adaptive_max_pool(Context& op, std::int64_t rank) {
  const Value x = op.tensor("self");
  const Shape counts = per_dimension(op, "output_size", rank);
  if (op.result().elements() == 0) return smallest(x);
  Values coordinates;
  for (std::int64_t i = 0; i < rank; ++i) {
    const Value window = counting(op.builder(), counts[i], 1 + i, 1 + 2 * rank);
    const Value size = scalar_like(window, x.size(i - rank));
    const Value count = scalar_like(window, counts[i]);
    // Narrower windows repeat their last element.
    const Value step = counting(op.builder(), widest_window(x.size(i - rank), counts[i]),
                                1 + rank + i, 1 + 2 * rank);
    coordinates.push_back(minimum(window * size / count + step, ((window + 1) * size - 1) / count));
  }
  return max_at(x, coordinates);
}

/// Where the windows of dimension `i` start, as (planes, windows). The arithmetic is in the type of
/// the samples, whose rounding decides that.
Value fractional_starts(Context& op, std::int64_t rank, std::int64_t i) {
  const Value x = op.raw("self");
  const std::int64_t room = x.size(i - rank) - per_dimension(op, "kernel_size", rank)[i];
  const std::int64_t gaps = per_dimension(op, "output_size", rank)[i] - 1;
  const Value samples = narrow(planes(op.raw("random_samples"), 1), 0, 0, planes(x, rank).size(0));
  // In two dimensions the width's sample comes first.
  const Value sample = narrow(samples, 1, rank == 2 ? 1 - i : i, 1);
  const Value step = scalar_like(sample, room) / scalar_like(sample, gaps);
  const Value window = counting(op.builder(), gaps + 1, 1, 2);
  const Value start = convert((convert(window, sample.dtype()) + sample) * step, DType::I64) -
                      convert(sample * step, DType::I64);
  return select(window < scalar_like(window, gaps), start, scalar_like(window, room));
}

template <std::int64_t Rank>
std::vector<Requirement> windows_fit(Context& op) {
  std::vector<Requirement> all;
  for (std::int64_t i = 0; i < Rank; ++i) {
    const Value start = fractional_starts(op, Rank, i);
    const Value last_start = narrow(start, 1, start.size(1) - 1, 1);
    all.push_back({(start >= 0) & (start <= last_start), "random samples must be in [0, 1)"});
  }
  return all;
}

Values fractional_max_pool(Context& op, std::int64_t rank) {
  const Shape size = per_dimension(op, "kernel_size", rank);
  Values coordinates;
  for (std::int64_t i = 0; i < rank; ++i) {
    const Value start = fractional_starts(op, rank, i);
    Shape shape(1 + 2 * rank, 1);
    shape[0] = start.size(0);
    shape[1 + i] = start.size(1);
    coordinates.push_back(reshape(start, shape) +
                          counting(op.builder(), size[i], 1 + rank + i, 1 + 2 * rank));
  }
  return max_at(op.tensor("self"), coordinates);
}

void with_room_to_pool(Sizes& sizes) {
  std::fill(sizes["self"].end() - 3, sizes["self"].end(), 3);
  sizes["random_samples"] = {sizes["self"].size() == 5 ? 2 : 1, 2, 3};
}
Shape as_self(Sizes sizes) { return sizes["self"]; }

[[maybe_unused]] const bool kAreTidy = tidy_from(2, {"max_pool2d", "max_pool2d_backward"});

}  // namespace

WHOLEOP_SPECIFY(max_pool2d, R"(
The largest element of each window, with its place. NaN is the largest of all.

x = reshape(self, [1, -1, *shape(self)[-2:]])
places = reshape(arange(size(x[0, 0])), shape(x)[2:]) + zeros(shape(x))
window = kernel_size, stride, padding, dilation
values, places = windows(x, *window, -inf, ceil_mode), windows(places, *window, inf, ceil_mode)
output = max(values, 3)
indices = -max(where(values == output, -places, -inf), 3)

self: [channels, height, width], after an optional batch.
kernel_size, stride, padding, dilation: Two numbers each.
ceil_mode: Whether a last window may reach past the padding.
-> output: The largest values.
-> indices: For each, `row * width + column` of the first such element, as i64.

rank(self) in (3, 4)
len(kernel_size) == len(stride) == len(padding) == len(dilation) == 2
shape(indices) == shape(output)
)");
WHOLEOP_COMPOSITE(max_pool2d, 2, .aten = {"max_pool2d_with_indices"}, .splits = by_plane<2>) {
  return max_pool(op, 2);
}
WHOLEOP_COMPOSITE(max_pool3d, 1, .aten = {"max_pool3d_with_indices"}, .splits = by_plane<3>) {
  return max_pool(op, 3);
}
WHOLEOP_COMPOSITE(adaptive_max_pool2d, 1) { return adaptive_max_pool(op, 2); }
WHOLEOP_COMPOSITE(adaptive_max_pool3d, 1) { return adaptive_max_pool(op, 3); }

WHOLEOP_COMPOSITE(fractional_max_pool2d, 1, .requirements = windows_fit<2>) {
  return fractional_max_pool(op, 2);
}
WHOLEOP_COMPOSITE(fractional_max_pool3d, 1, .miniature = with_room_to_pool,
                  .requirements = windows_fit<3>) {
  return fractional_max_pool(op, 3);
}

WHOLEOP_SPECIFY(max_pool2d_backward, R"(
The gradient of `max_pool2d`. Only the shape of `self` counts.

planes = [size(self) // (shape(self)[-2] * shape(self)[-1]), -1]
chosen = one_hot(reshape(indices, planes), size(self) // planes[0])
grad_input = einsum("cw,cwp->cp", reshape(grad_output, planes), chosen)
)");
WHOLEOP_COMPOSITE(max_pool2d_backward, 2, .aten = {"max_pool2d_with_indices_backward"},
                  .splits = by_plane<2>) {
  return max_pool_backward(op, 2);
}
WHOLEOP_COMPOSITE(max_pool3d_backward, 1, .aten = {"max_pool3d_with_indices_backward"},
                  .splits = by_plane<3>) {
  return max_pool_backward(op, 3);
}
WHOLEOP_COMPOSITE(adaptive_max_pool2d_backward, 1) { return max_pool_backward(op, 2); }
WHOLEOP_COMPOSITE(adaptive_max_pool3d_backward, 1) { return max_pool_backward(op, 3); }
WHOLEOP_COMPOSITE(fractional_max_pool2d_backward, 1) { return max_pool_backward(op, 2); }
WHOLEOP_COMPOSITE(fractional_max_pool3d_backward, 1, .shape = as_self) {
  return max_pool_backward(op, 3);
}

WHOLEOP_COMPOSITE(max_unpool2d, 1, .races = true, .bounds = plane_bounds) {
  return max_unpool(op, 2);
}
WHOLEOP_COMPOSITE(max_unpool3d, 1, .races = true, .bounds = plane_bounds) {
  return max_unpool(op, 3);
}

}  // namespace wholeop::ops

// Reading images and volumes at the points of a grid, and affine grids to read them at.
#include <limits>
#include <utility>

#include "ops/catalogue.h"
#include "ops/formulas/interpolation.h"
#include "ops/formulas/windows.h"

namespace wholeop::ops {
namespace {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

// As ATen numbers them.
enum class Mode : std::uint8_t { Linear, Nearest, Cubic };
enum class Padding : std::uint8_t { Zeros, Border, Reflection };

/// A value, and its derivative by the grid's coordinate.
struct Sloped {
  Value value;
  Value slope;
};

/// One dimension of the input.
struct Axis {
  double size;
  Padding padding;
  bool align_corners;
  /// Where border padding takes a coordinate that is NaN.
  double nan_position;

  /// From [-1, 1] to elements.
  [[nodiscard]] Sloped position(Value coordinate) const {
    const double scale = (align_corners ? size - 1 : size) / 2;
    const Value scaled = (coordinate + 1) * scale;
    return {align_corners ? scaled : scaled - 0.5, scalar_like(coordinate, scale)};
  }

  [[nodiscard]] Sloped reflected(const Sloped& x) const {
    const double edge = align_corners ? 0 : -0.5;
    const double period = 2 * (align_corners ? size - 1 : size);
    if (period == 0) return x;
    const Value out = binary("remainder", abs(x.value - edge), period);
    const Value back = period - out;
    return {minimum(out, back) + edge, select((out > back) ^ (x.value < edge), -x.slope, x.slope)};
  }

  [[nodiscard]] Sloped padded(Sloped x) const {
    if (padding == Padding::Zeros) return x;
    if (padding == Padding::Reflection) x = reflected(x);
    return {select(is_nan(x.value), nan_position, minimum(maximum(x.value, 0), size - 1)),
            select((x.value > 0) & (x.value < size - 1), x.slope, 0)};
  }
};

/// The elements of one axis that a point reads, side by side along `dim`, and their weights.
std::pair<Value, Sloped> neighbours(const Axis& axis, Mode mode, Value coordinate,
                                    std::int64_t dim) {
  const Sloped exact = axis.position(coordinate);
  const Sloped x = mode == Mode::Cubic ? exact : axis.padded(exact);
  const Value one = broadcast_to(scalar_like(coordinate, 1.0), coordinate.shape());
  if (mode == Mode::Nearest) {
    return {unary("round_nearest_even", x.value), {one, scalar_like(one, 0.0)}};
  }
  const Value left = floor(x.value);
  const Value t = x.value - left;
  const auto row = [&](const Values& values) { return concatenate(values, dim); };
  if (mode == Mode::Linear) {
    return {row({left, left + 1}), {row({1 - t, t}), row({-one, one}) * x.slope}};
  }

  constexpr double kA = -0.75;
  const auto near_slope = [](Value d) { return (3 * (kA + 2) * d - 2 * (kA + 3)) * d; };
  const auto far_slope = [](Value d) { return (3 * kA * d - 10 * kA) * d + 8 * kA; };
  const Value weights =
      row({cubic_far(t + 1, kA), cubic_near(t, kA), cubic_near(1 - t, kA), cubic_far(2 - t, kA)});
  const Value slopes =
      row({far_slope(t + 1), near_slope(t), -near_slope(1 - t), -far_slope(2 - t)});
  return {axis.padded({row({left - 1, left, left + 1, left + 2}), x.slope}).value,
          {weights, slopes * x.slope}};
}

/// What each point reads. All are (batch, points, neighbours along each axis..., channels), with
/// size 1 where they do not vary.
struct Reads {
  /// Rows of `pixels(input)`, without the last dimension. Outside the input it is -1.
  Value row;
  Value is_inside;
  /// In the order of the grid's coordinates, which is that of the axes reversed.
  std::vector<Sloped> weights;

  [[nodiscard]] Dims neighbour_dims() const { return ir::dims_between(2, row.rank()); }

  /// The product of the weights, or its derivative by one coordinate.
  [[nodiscard]] Value weight(std::int64_t derived = -1) const {
    Value product = derived == 0 ? weights[0].slope : weights[0].value;
    for (std::int64_t i = 1; i < std::ssize(weights); ++i) {
      product = product * (derived == i ? weights[i].slope : weights[i].value);
    }
    return product;
  }

  /// Elements outside count as zero. Eager skips them in three dimensions, and multiplies in two,
  /// which shows when a weight is NaN.
  [[nodiscard]] Value weighted(Value values, Value weight) const {
    return weights.size() == 2 ? select(is_inside, values, 0) * weight
                               : select(is_inside, values * weight, 0);
  }
};

Reads reads_of(Context& op) {
  const Value x = op.raw("input");
  const std::int64_t rank = x.rank() - 2;
  const Value grid = op.tensor("grid");
  const auto mode = static_cast<Mode>(op.integer("interpolation_mode"));
  const auto padding = static_cast<Padding>(op.integer("padding_mode"));
  const bool align_corners = op.flag("align_corners");
  Shape column(rank + 3, 1);
  column[0] = x.size(0);
  column[1] = ir::element_count(ir::pick(grid.shape(), ir::dims_between(1, 1 + rank)));

  Reads reads{counting(op.builder(), x.size(0), 0, rank + 3),
              constant(op.builder(), {DType::Bool, {}}, true)};
  for (std::int64_t dim = 2; dim < x.rank(); ++dim) {
    const auto size = static_cast<double>(x.size(dim));
    // Each of eager's kernels has its own way with NaN, and the last reads nothing.
    const double nan_position = rank == 2 ? 0 : op.has("grad_output") ? kNaN : size - 1;
    const Axis axis{size, padding, align_corners, nan_position};
    const Value coordinate = reshape(narrow(grid, rank + 1, x.rank() - 1 - dim, 1), column);
    const auto [places, weights] = neighbours(axis, mode, coordinate, dim);
    const Value is_inside = (places >= 0) & (places < size);
    reads.row = reads.row * scalar_like(reads.row, x.size(dim)) +
                convert(select(is_inside, places, 0), DType::I64);
    reads.is_inside = reads.is_inside & is_inside;
    reads.weights.insert(reads.weights.begin(), weights);
  }
  Shape shape = reads.row.shape();
  shape.pop_back();
  reads.row = reshape(select(reads.is_inside, reads.row, -1), shape);
  return reads;
}

/// From (batch, channels, positions...) to a row for each position of each item.
Value pixels(Value x) {
  const std::int64_t positions = planes(x, x.rank() - 2).size(1);
  const Value moved = transpose(reshape(x, {x.size(0), x.size(1), positions}), {0, 2, 1});
  return reshape(moved, {x.size(0) * positions, x.size(1)});
}

/// The inverse of `pixels`.
Value from_pixels(Value rows, const Shape& shape) {
  const std::int64_t positions = ir::element_count(last(shape, std::ssize(shape) - 2));
  return transpose(reshape(rows, {shape[0], positions, shape[1]}), {0, 2, 1});
}

}  // namespace

WHOLEOP_COMPOSITE(grid_sample, 1, .aten = {"grid_sampler_2d", "grid_sampler_3d"},
                  .keeps_sizes = true) {
  const Reads reads = reads_of(op);
  const Value values = gather(pixels(op.tensor("input")), {0}, {reads.row});
  return from_pixels(sum(reads.weighted(values, reads.weight()), reads.neighbour_dims()),
                     op.result().shape);
}

WHOLEOP_COMPOSITE(grid_sample_backward, 1,
                  .aten = {"grid_sampler_2d_backward", "grid_sampler_3d_backward"},
                  .result_names = {"grad_input", "grad_grid"}, .keeps_sizes = true) {
  op.ignore({"output_mask"});
  const Value x = op.tensor("input");
  const Reads reads = reads_of(op);
  const Value rows = pixels(x);
  const Value values = gather(rows, {0}, {reads.row});
  const std::int64_t rank = x.rank() - 2;
  Shape per_point = values.shape();
  for (const std::int64_t dim : reads.neighbour_dims()) per_point[dim] = 1;
  const Value grad = reshape(pixels(op.tensor("grad_output")), per_point);
  const Value grad_rows =
      scatter(op.constant(0.0, rows.shape()), {0}, {reads.row}, grad * reads.weight(), "add");

  const Value grad_values = sum(values * grad, {rank + 2}, true);
  Values grad_grid;
  for (std::int64_t i = 0; i < rank; ++i) {
    grad_grid.push_back(sum(reads.weighted(grad_values, reads.weight(i)), reads.neighbour_dims()));
  }
  const bool is_constant = static_cast<Mode>(op.integer("interpolation_mode")) == Mode::Nearest;
  return {from_pixels(grad_rows, x.shape()),
          is_constant ? op.constant(0.0) : concatenate(grad_grid, 2)};
}

WHOLEOP_COMPOSITE(affine_grid, 1, .aten = {"affine_grid_generator"}) {
  op.ignore({"size"});
  const bool align_corners = op.flag("align_corners");
  const Value theta = op.tensor("theta");
  const Shape& shape = op.result().shape;
  const std::int64_t rank = shape.back();
  const auto column = [&](std::int64_t i) {
    return broadcast_in_dim(reshape(narrow(theta, 2, i, 1), {shape[0], rank}), shape,
                            {0, rank + 1});
  };
  Value grid = column(rank);
  for (std::int64_t dim = 1; dim <= rank; ++dim) {
    const auto size = static_cast<double>(shape[dim]);
    const Value place = convert(counting(op.builder(), shape[dim], dim, rank + 2), theta.dtype());
    const double span = align_corners && size > 1 ? size - 1 : size;
    grid = grid + column(rank - dim) * ((2 * place - (size - 1)) / span);
  }
  return grid;
}

}  // namespace wholeop::ops

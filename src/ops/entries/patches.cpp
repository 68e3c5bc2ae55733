// Ops that move elements between an image's positions and its channels.
#include "ops/catalogue.h"
#include "ops/formulas/windows.h"

namespace wholeop::ops {
namespace {

/// The sliding blocks of an image, as `unfold` and `fold` see them.
struct Blocks {
  Dims padding;
  Shape padded;
  /// In the flattened padded image, as (row in block, column in block, row, column of block).
  Value positions;
};

Blocks blocks_of(Context& op, const Shape& image) {
  const Shape size = per_dimension(op, "kernel_size", 2);
  const Dims dilation = per_dimension(op, "dilation", 2);
  const Dims stride = per_dimension(op, "stride", 2);
  Blocks blocks{per_dimension(op, "padding", 2), last(image, 2),
                constant(op.builder(), {DType::I64, {}}, false)};
  for (std::int64_t i = 0; i < 2; ++i) {
    blocks.padded[i] += 2 * blocks.padding[i];
    const std::int64_t count = (blocks.padded[i] - dilation[i] * (size[i] - 1) - 1) / stride[i] + 1;
    blocks.positions = blocks.positions * scalar_like(blocks.positions, blocks.padded[i]) +
                       counting(op.builder(), size[i], i, 4, dilation[i]) +
                       counting(op.builder(), count, 2 + i, 4, stride[i]);
  }
  return blocks;
}

/// A negative `sign` takes the padding off.
Value pad_image(Value x, const Dims& padding, std::int64_t sign) {
  const Dims both = filled_to(x.rank(), {sign * padding[0], sign * padding[1]}, 0);
  return pad(x, 0, both, both, Dims(x.rank(), 0));
}

void with_four_blocks(Sizes& sizes) { sizes["self"].back() = 4; }
void with_windows_of_one(Sizes& sizes) {
  sizes["size"] = {1};
  if (!sizes["grad_in"].empty()) sizes["grad_in"].back() = 1;
}

}  // namespace

WHOLEOP_COMPOSITE(im2col, 1, .complex = true) {
  const Value x = op.raw("self");
  const Blocks blocks = blocks_of(op, x.shape());
  const Value rows = planes(pad_image(x, blocks.padding, 1), 2);
  return transpose(gather(rows, {1}, {blocks.positions}), {4, 0, 1, 2, 3});
}

WHOLEOP_COMPOSITE(col2im, 1, .complex = true, .miniature = with_four_blocks) {
  op.ignore({"output_size"});
  const Blocks blocks = blocks_of(op, op.result().shape);
  const Shape padded = with_last(op.result().shape, blocks.padded);
  const Value zeros = planes(op.constant(0.0, padded), 2);
  const Value positions = reshape(blocks.positions, {blocks.positions.elements()});
  const Value columns = reshape(op.tensor("self"), {zeros.size(0), positions.elements()});
  const Value image = scatter(zeros, {1}, {positions}, transpose(columns, {1, 0}), "add");
  return pad_image(reshape(image, padded), blocks.padding, -1);
}

WHOLEOP_COMPOSITE(unfold_backward, 1, .complex = true, .miniature = with_windows_of_one) {
  const Value grad = op.tensor("grad_in");
  const Shape shape = op.integers("input_sizes");
  const std::int64_t dim = wrap_dim(op.integer("dim"), std::ssize(shape));
  const std::int64_t size = op.integer("size");
  const std::int64_t step = op.integer("step");
  if (shape.empty()) return sum(grad, ir::dims_between(0, grad.rank()));

  const Value positions =
      counting(op.builder(), grad.size(dim), 0, 2, step) + counting(op.builder(), size, 1, 2);
  Dims order = ir::other_dims(std::ssize(shape), {dim});
  order.insert(order.begin(), {dim, std::ssize(shape)});
  return scatter(op.constant(0.0, shape), {dim}, {positions}, transpose(grad, order), "add");
}

WHOLEOP_COMPOSITE(pixel_shuffle, 1, .complex = true) {
  const Value x = op.raw("self");
  const std::int64_t factor = op.integer("upscale_factor");
  const std::int64_t images = planes(x, 2).size(0) / (factor * factor);
  return transpose(reshape(x, {images, factor, factor, x.size(-2), x.size(-1)}), {0, 3, 1, 4, 2});
}

WHOLEOP_COMPOSITE(pixel_unshuffle, 1, .complex = true) {
  const Value x = op.raw("self");
  const std::int64_t factor = op.integer("downscale_factor");
  const Shape split{planes(x, 2).size(0), x.size(-2) / factor, factor, x.size(-1) / factor, factor};
  return transpose(reshape(x, split), {0, 2, 4, 1, 3});
}

WHOLEOP_COMPOSITE(channel_shuffle, 1, .complex = true) {
  const Value x = op.raw("self");
  const std::int64_t groups = op.integer("groups");
  const Shape split{x.size(0), groups, x.size(1) / groups, planes(x, x.rank() - 2).size(1)};
  return transpose(reshape(x, split), {0, 2, 1, 3});
}

}  // namespace wholeop::ops

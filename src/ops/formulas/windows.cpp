#include "ops/formulas/windows.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

namespace wholeop::ops {

Dims per_dimension(Context& op, std::string_view name, std::int64_t count) {
  Dims values = op.integers(name);
  if (values.size() == 1) values.resize(count, values[0]);
  if (std::ssize(values) != count) {
    throw std::logic_error(std::string(name) + " needs " + std::to_string(count) + " numbers");
  }
  return values;
}

Dims last(const Dims& values, std::int64_t count) {
  return ir::pick(values, ir::dims_between(std::ssize(values) - count, std::ssize(values)));
}

Dims filled_to(std::int64_t rank, const Dims& values, std::int64_t filler) {
  return with_last(Dims(rank, filler), values);
}

Shape with_last(Shape shape, const Shape& sizes) {
  if (sizes.size() > shape.size()) throw std::logic_error("there are too few dimensions");
  std::ranges::copy_backward(sizes, shape.end());
  return shape;
}

Value planes(Value x, std::int64_t count) {
  const Shape leading = ir::pick(x.shape(), ir::dims_between(0, x.rank() - count));
  return reshape(x, {ir::element_count(leading), ir::element_count(last(x.shape(), count))});
}

Value counting(ir::Builder& builder, std::int64_t size, std::int64_t dim, std::int64_t rank,
               std::int64_t step) {
  Shape shape(rank, 1);
  shape.at(dim) = size;
  const Value numbers = iota(builder, {DType::I64, shape}, dim);
  return step == 1 ? numbers : numbers * scalar_like(numbers, step);
}

Dims Windows::padding_after(const Shape& shape) const {
  Dims after = last(shape, rank());
  for (std::int64_t i = 0; i < rank(); ++i) {
    const std::int64_t reach = (count[i] - 1) * stride[i] + (size[i] - 1) * dilation[i] + 1;
    after[i] = reach - padding[i] - after[i];
  }
  return after;
}

ir::Attribute Windows::padding_pairs(const Shape& shape, std::int64_t dimensions) const {
  const Dims before = filled_to(dimensions, padding, 0);
  Dims after = filled_to(dimensions, padding_after(shape), 0);
  const Dims steps = filled_to(dimensions, stride, 1);
  std::string pairs;
  for (std::int64_t i = 0; i < dimensions; ++i) {
    // Padding that no window reaches changes nothing, and cuDNN takes only equal sides uncopied.
    if (after[i] < before[i] && before[i] - after[i] < steps[i]) after[i] = before[i];
    pairs += (i == 0 ? "[" : ", [") + ir::join({before[i], after[i]}) + ']';
  }
  return ir::Verbatim{"dense<[" + pairs +
                      "]> : " + to_string(ir::Type{DType::I64, {dimensions, 2}})};
}

Windows pooling_windows(Context& op, std::int64_t rank, const Shape& pooled) {
  op.ignore({"ceil_mode"});
  const Shape size = per_dimension(op, "kernel_size", rank);
  return {.size = size,
          .stride = op.integers("stride").empty() ? size : per_dimension(op, "stride", rank),
          .padding = per_dimension(op, "padding", rank),
          .dilation = op.has("dilation") ? per_dimension(op, "dilation", rank) : Dims(rank, 1),
          .count = last(pooled, rank)};
}

Value spaced(Value x, const Dims& stride) {
  Dims gaps = filled_to(x.rank(), stride, 1);
  for (std::int64_t& gap : gaps) --gap;
  return pad(x, 0, Dims(x.rank(), 0), Dims(x.rank(), 0), gaps);
}

Windows reversed(const Windows& windows, const Shape& input_shape) {
  Windows result = windows;
  result.count = last(input_shape, windows.rank());
  for (std::int64_t i = 0; i < windows.rank(); ++i) {
    result.stride[i] = 1;
    result.padding[i] = (windows.size[i] - 1) * windows.dilation[i] - windows.padding[i];
  }
  return result;
}

Values reduce_windows(const Values& operands, const Values& identities, const Windows& windows,
                      const Combine& combine) {
  const Value x = operands.at(0);
  Values twice = identities;
  twice.insert(twice.end(), identities.begin(), identities.end());
  ir::Block combiner = x.builder->region(types_of(twice), [&](ir::Builder&, const Values& both) {
    const auto middle = both.begin() + std::ssize(operands);
    return combine({both.begin(), middle}, {middle, both.end()});
  });

  std::vector<ir::Type> types = types_of(operands);
  for (ir::Type& type : types) type.shape = with_last(type.shape, windows.count);
  Values all = operands;
  all.insert(all.end(), identities.begin(), identities.end());
  const auto array = [&](const Dims& values) {
    return ir::dense_array(filled_to(x.rank(), values, 1));
  };
  return x.builder->emit_many("reduce_window", all, types,
                              {{"window_dimensions", array(windows.size)},
                               {"window_strides", array(windows.stride)},
                               {"window_dilations", array(windows.dilation)},
                               {"padding", windows.padding_pairs(x.shape(), x.rank())}},
                              {std::move(combiner)});
}

}  // namespace wholeop::ops

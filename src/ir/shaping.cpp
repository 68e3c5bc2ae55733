// StableHLO ops that move elements and compute nothing.
#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "ir/stablehlo.h"

namespace wholeop::ir {
namespace {

bool all_zero(const Dims& values) {
  return std::ranges::all_of(values, [](std::int64_t value) { return value == 0; });
}

}  // namespace

Dims dims_between(std::int64_t first, std::int64_t end) {
  Dims dims(std::max<std::int64_t>(end - first, 0));
  std::iota(dims.begin(), dims.end(), first);
  return dims;
}

Dims other_dims(std::int64_t rank, const Dims& dims) {
  Dims others = dims_between(0, rank);
  for (const std::int64_t dim : dims) std::erase(others, dim);
  return others;
}

Shape pick(const Shape& values, const Dims& dims) {
  Shape picked;
  picked.reserve(dims.size());
  for (const std::int64_t dim : dims) picked.push_back(values.at(dim));
  return picked;
}

Dims inverse(const Dims& permutation) {
  Dims inverted(permutation.size());
  for (std::int64_t i = 0; i < std::ssize(permutation); ++i) inverted[permutation[i]] = i;
  return inverted;
}

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return broadcast_shapes(b, a);
  Shape shape = a;
  for (size_t i = 0; i < b.size(); ++i) {
    std::int64_t& size = shape[a.size() - b.size() + i];
    if (size == 1) size = b[i];
    if (b[i] != 1 && b[i] != size) {
      throw std::logic_error("cannot broadcast [" + join(a) + "] with [" + join(b) + ']');
    }
  }
  return shape;
}

Value broadcast_in_dim(Value x, const Shape& shape, const Dims& dims) {
  if (x.elements() == element_count(shape) && x.elements() > 0) return reshape(x, shape);
  if (x.shape() == shape) return x;
  return x.builder->emit("broadcast_in_dim", {x}, {x.dtype(), shape},
                         {{"broadcast_dimensions", dense_array(dims)}});
}

Value broadcast_to(Value x, const Shape& shape) {
  if (broadcast_shapes(x.shape(), shape) != shape) {
    throw std::logic_error("cannot broadcast [" + join(x.shape()) + "] to [" + join(shape) + ']');
  }
  return broadcast_in_dim(x, shape, dims_between(std::ssize(shape) - x.rank(), std::ssize(shape)));
}

Value reshape(Value x, const Shape& shape) {
  if (x.elements() != element_count(shape)) {
    throw std::logic_error("cannot reshape [" + join(x.shape()) + "] to [" + join(shape) + ']');
  }
  if (const Op* inner = x.builder->producer(x, "stablehlo.reshape")) x.id = inner->operands[0];
  if (x.shape() == shape) return x;
  return x.builder->emit("reshape", {x}, {x.dtype(), shape});
}

Value transpose(Value x, const Dims& permutation) {
  Dims combined = permutation;
  if (const Op* inner = x.builder->producer(x, "stablehlo.transpose")) {
    combined = pick(get(inner->attributes, "permutation").as<DenseArray>().values, permutation);
    x.id = inner->operands[0];
  }
  const Shape shape = pick(x.shape(), combined);
  Dims moved = combined;
  std::erase_if(moved, [&](std::int64_t dim) { return x.size(dim) == 1; });
  if (std::ranges::is_sorted(moved)) return reshape(x, shape);
  return x.builder->emit("transpose", {x}, {x.dtype(), shape},
                         {{"permutation", dense_array(combined)}});
}

Value slice(Value x, const Dims& starts, const Dims& limits, const Dims& steps) {
  Shape shape(starts.size());
  for (size_t i = 0; i < shape.size(); ++i) {
    shape[i] = (limits[i] - starts[i] + steps[i] - 1) / steps[i];
  }
  if (shape == x.shape()) return x;
  return x.builder->emit("slice", {x}, {x.dtype(), shape},
                         {{"start_indices", dense_array(starts)},
                          {"limit_indices", dense_array(limits)},
                          {"strides", dense_array(steps)}});
}

Value narrow(Value x, std::int64_t dim, std::int64_t start, std::int64_t length) {
  Dims starts(x.rank(), 0);
  Dims limits = x.shape();
  if (start < 0 || length < 0 || start + length > limits.at(dim)) {
    throw std::logic_error("a slice reaches outside [" + join(limits) + ']');
  }
  starts[dim] = start;
  limits[dim] = start + length;
  return slice(x, starts, limits, Dims(x.rank(), 1));
}

Value reverse(Value x, const Dims& dims) {
  if (dims.empty()) return x;
  return x.builder->emit("reverse", {x}, x.type(), {{"dimensions", dense_array(dims)}});
}

Value pad(Value x, const Term& padding, const Dims& low, const Dims& high, const Dims& interior) {
  if (all_zero(low) && all_zero(high) && all_zero(interior)) return x;
  Shape shape = x.shape();
  for (size_t i = 0; i < shape.size(); ++i) {
    shape[i] += low[i] + high[i] + std::max<std::int64_t>(shape[i] - 1, 0) * interior[i];
  }
  const Value value = padding.value ? *padding.value : scalar_like(x, padding.number);
  return x.builder->emit("pad", {x, value}, {x.dtype(), shape},
                         {{"edge_padding_low", dense_array(low)},
                          {"edge_padding_high", dense_array(high)},
                          {"interior_padding", dense_array(interior)}});
}

Value concatenate(const Values& parts, std::int64_t dim) {
  if (parts.size() == 1) return parts[0];
  Type type = parts.at(0).type();
  for (size_t i = 1; i < parts.size(); ++i) type.shape[dim] += parts[i].size(dim);
  return parts[0].builder->emit("concatenate", parts, type, {{"dimension", dim}});
}

Value update_slice(Value x, Value update, const Dims& starts) {
  if (x.shape() == update.shape()) return update;
  Values places;
  for (const std::int64_t start : starts) {
    places.push_back(constant(*x.builder, {DType::I64, {}}, start));
  }
  return dynamic_update_slice(x, update, places);
}

Value dynamic_slice(Value x, const Values& starts, const Shape& sizes) {
  if (x.shape() == sizes) return x;
  Values operands{x};
  operands.insert(operands.end(), starts.begin(), starts.end());
  return x.builder->emit("dynamic_slice", operands, {x.dtype(), sizes},
                         {{"slice_sizes", dense_array(sizes)}});
}

Value dynamic_update_slice(Value x, Value update, const Values& starts) {
  if (x.shape() == update.shape()) return update;
  Values operands{x, update};
  operands.insert(operands.end(), starts.begin(), starts.end());
  return x.builder->emit("dynamic_update_slice", operands, x.type());
}

}  // namespace wholeop::ir

// Ops that move elements and compute nothing. Most give views.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <utility>

#include "targets/cpu/interpreter/stablehlo/routine.h"

namespace wholeop::interpreter::stablehlo {
namespace {

template <typename Function>
Step on_one(const Function& function) {
  return [function](const Tensors& x) -> Tensors { return {function(x[0])}; };
}

Tensor broadcast(const Tensor& x, const ir::Shape& shape, const ir::Dims& dims) {
  ir::Dims strides(shape.size(), 0);
  for (std::int64_t dim = 0; dim < x.dim(); ++dim) {
    if (x.size(dim) != 1) strides[dims[dim]] = x.stride(dim);
  }
  return x.as_strided(shape, strides);
}

/// The starts are clamped so that the window fits.
Tensor window(Tensor x, at::ArrayRef<Tensor> starts, at::IntArrayRef sizes) {
  for (std::int64_t dim = 0; dim < x.dim(); ++dim) {
    const std::int64_t start =
        std::clamp<std::int64_t>(starts[dim].item<std::int64_t>(), 0, x.size(dim) - sizes[dim]);
    if (sizes[dim] != x.size(dim)) x = x.narrow(dim, start, sizes[dim]);
  }
  return x;
}

Tensors update_window(Tensors x) {
  const Tensor result = writable(std::move(x[0]));
  window(result, at::ArrayRef<Tensor>(x).slice(2), x[1].sizes()).copy_(x[1]);
  return {result};
}

}  // namespace

Tensor padded(const Tensor& x, const Tensor& padding, const ir::Dims& low, const ir::Dims& high,
              const ir::Dims& interior) {
  const auto added = [](std::int64_t edge) { return std::max<std::int64_t>(edge, 0); };
  ir::Shape spans;
  ir::Shape shape;
  for (std::int64_t dim = 0; dim < x.dim(); ++dim) {
    spans.push_back(x.size(dim) + added(x.size(dim) - 1) * interior[dim]);
    shape.push_back(added(low[dim]) + spans[dim] + added(high[dim]));
  }
  const Tensor whole = x.new_empty(shape).fill_(padding);
  Tensor inside = whole;
  Tensor result = whole;
  for (std::int64_t dim = 0; dim < x.dim(); ++dim) {
    inside = inside.slice(dim, added(low[dim]), added(low[dim]) + spans[dim], interior[dim] + 1);
    result = result.narrow(dim, added(-low[dim]), low[dim] + spans[dim] + high[dim]);
  }
  inside.copy_(x);
  return result;
}

Step shaping_step(const Site& site) {
  const std::string_view name = site.name;
  const ir::Shape& shape = site.result().shape;
  const at::ScalarType dtype = held_as(site.result().dtype);
  if (name == "reshape") return on_one([shape](const Tensor& x) { return x.reshape(shape); });
  if (name == "transpose")
    return on_one([order = site.dims("permutation")](const Tensor& x) { return x.permute(order); });
  if (name == "reverse")
    return on_one([dims = site.dims("dimensions")](const Tensor& x) { return x.flip(dims); });
  if (name == "broadcast_in_dim") {
    return on_one([shape, dims = site.dims("broadcast_dimensions")](const Tensor& x) {
      return broadcast(x, shape, dims);
    });
  }
  if (name == "slice") {
    return on_one([starts = site.dims("start_indices"), limits = site.dims("limit_indices"),
                   steps = site.dims("strides")](Tensor x) {
      for (std::int64_t dim = 0; dim < x.dim(); ++dim)
        x = x.slice(dim, starts[dim], limits[dim], steps[dim]);
      return x;
    });
  }
  if (name == "bitcast_convert") {
    return on_one([shape, dtype](const Tensor& x) {
      return x.clone(at::MemoryFormat::Contiguous).view({-1}).view(dtype).view(shape);
    });
  }
  if (name == "iota") {
    const auto dim = site.attribute("iota_dimension").as<std::int64_t>();
    return [shape, dtype, dim](const Tensors&) -> Tensors {
      return {broadcast(at::arange(shape[dim], at::dtype(at::kLong)).to(dtype), shape, {dim})};
    };
  }
  if (name == "concatenate") {
    const auto dim = site.attribute("dimension").as<std::int64_t>();
    return [dim](const Tensors& parts) -> Tensors { return {at::cat(at::TensorList(parts), dim)}; };
  }
  if (name == "pad") {
    return [low = site.dims("edge_padding_low"), high = site.dims("edge_padding_high"),
            interior = site.dims("interior_padding")](const Tensors& x) -> Tensors {
      return {padded(x[0], x[1], low, high, interior)};
    };
  }
  if (name == "dynamic_slice") {
    return [shape](const Tensors& x) -> Tensors {
      return {window(x[0], at::ArrayRef<Tensor>(x).slice(1), shape)};
    };
  }
  return name == "dynamic_update_slice" ? update_window : Step();
}

}  // namespace wholeop::interpreter::stablehlo

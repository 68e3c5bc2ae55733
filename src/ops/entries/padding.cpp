// Padding with mirrored or repeated edges, and its gradients. Negative padding crops.
#include <algorithm>

#include "ops/catalogue.h"

namespace wholeop::ops {
namespace {

enum class Edge : std::uint8_t { Reflect, Replicate };

Value pad_with_zeros(Value x, std::int64_t dim, std::int64_t before, std::int64_t after) {
  Dims low(x.rank(), 0);
  Dims high(x.rank(), 0);
  low[dim] = before;
  high[dim] = after;
  return pad(x, 0, low, high, Dims(x.rank(), 0));
}

/// The `width` elements that are added at one end of a dimension.
struct Margin {
  Edge edge;
  std::int64_t dim;
  std::int64_t width;
  bool is_first;

  /// The first of the elements that it copies, out of `size`.
  [[nodiscard]] std::int64_t source(std::int64_t size) const {
    if (edge == Edge::Replicate) return is_first ? 0 : size - 1;
    return is_first ? 1 : size - 1 - width;
  }

  [[nodiscard]] Value of(Value x) const {
    const std::int64_t start = source(x.size(dim));
    if (edge == Edge::Reflect) return reverse(narrow(x, dim, start, width), {dim});
    Shape shape = x.shape();
    shape[dim] = width;
    return broadcast_to(narrow(x, dim, start, 1), shape);
  }

  /// What the margin of `grad` adds to the gradient of `size` elements.
  [[nodiscard]] Value gradient(Value grad, std::int64_t size) const {
    const Value own = narrow(grad, dim, is_first ? 0 : grad.size(dim) - width, width);
    const Value folded = edge == Edge::Reflect ? reverse(own, {dim}) : sum(own, {dim}, true);
    return pad_with_zeros(folded, dim, source(size), size - source(size) - folded.size(dim));
  }
};

/// `padding` has a pair for each dimension, from the last one back.
Value pad_edges(Context& op, Edge edge) {
  const Dims padding = op.integers("padding");
  Value x = op.raw("self");
  for (std::int64_t i = 0; i < std::ssize(padding); i += 2) {
    const std::int64_t dim = x.rank() - 1 - i / 2;
    const std::int64_t before = padding[i];
    const std::int64_t after = padding.at(i + 1);
    Values parts{x};
    if (before > 0) parts.insert(parts.begin(), Margin{edge, dim, before, true}.of(x));
    if (after > 0) parts.push_back(Margin{edge, dim, after, false}.of(x));
    x = narrow(concatenate(parts, dim), dim, std::max<std::int64_t>(-before, 0),
               x.size(dim) + before + after);
  }
  return x;
}

Value pad_edges_backward(Context& op, Edge edge) {
  const Dims padding = op.integers("padding");
  const Shape shape = op.raw("self").shape();
  Value grad = op.tensor("grad_output");
  for (std::int64_t i = 0; i < std::ssize(padding); i += 2) {
    const std::int64_t dim = grad.rank() - 1 - i / 2;
    const std::int64_t before = std::max<std::int64_t>(padding[i], 0);
    const std::int64_t after = std::max<std::int64_t>(padding.at(i + 1), 0);
    const Value whole = pad_with_zeros(grad, dim, before - padding[i], after - padding[i + 1]);
    grad = narrow(whole, dim, before, shape[dim]);
    if (before > 0) grad = grad + Margin{edge, dim, before, true}.gradient(whole, shape[dim]);
    if (after > 0) grad = grad + Margin{edge, dim, after, false}.gradient(whole, shape[dim]);
  }
  return grad;
}

}  // namespace

WHOLEOP_COMPOSITE(reflection_pad, 1,
                  .aten = {"reflection_pad1d", "reflection_pad2d", "reflection_pad3d"},
                  .complex = true) {
  return pad_edges(op, Edge::Reflect);
}

WHOLEOP_COMPOSITE(reflection_pad_backward, 1,
                  .aten = {"reflection_pad1d_backward", "reflection_pad2d_backward",
                           "reflection_pad3d_backward"},
                  .complex = true) {
  return pad_edges_backward(op, Edge::Reflect);
}

WHOLEOP_COMPOSITE(replication_pad, 1,
                  .aten = {"replication_pad1d", "replication_pad2d", "replication_pad3d"},
                  .complex = true) {
  return pad_edges(op, Edge::Replicate);
}

WHOLEOP_COMPOSITE(replication_pad_backward, 1,
                  .aten = {"replication_pad1d_backward", "replication_pad2d_backward",
                           "replication_pad3d_backward"},
                  .complex = true) {
  return pad_edges_backward(op, Edge::Replicate);
}

}  // namespace wholeop::ops

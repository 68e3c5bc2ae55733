// Average pooling over the last two or three dimensions, and its gradients.
#include "ops/catalogue.h"
#include "ops/formulas/resampling.h"
#include "ops/formulas/windows.h"
#include "ops/specification.h"
#include "ops/tidy.h"

namespace wholeop::ops {
namespace {

/// One dimension after the other, so that the work grows with a window's side, not its area.
Value window_sums(Value x, const Windows& windows) {
  const std::int64_t rank = windows.rank();
  for (std::int64_t i = 0; i < rank; ++i) {
    Windows line{Shape(rank, 1), Dims(rank, 1), Dims(rank, 0), Dims(rank, 1),
                 last(x.shape(), rank)};
    line.size[i] = windows.size[i];
    line.stride[i] = windows.stride[i];
    line.padding[i] = windows.padding[i];
    line.count[i] = windows.count[i];
    x = reduce_windows({x}, {scalar_like(x, false)}, line,
                       [](const Values& a, const Values& b) { return Values{a[0] + b[0]}; })[0];
  }
  return x;
}

/// What the sum of each window is divided by. Padding that `ceil_mode` adds never counts.
Value divisors(Context& op, const Windows& windows) {
  const bool counts_padding = op.flag("count_include_pad");
  const Shape plane = last(op.raw("self").shape(), windows.rank());
  if (op.has("divisor_override")) return op.tensor("divisor_override");
  Value total = op.constant(1.0);
  for (std::int64_t i = 0; i < windows.rank(); ++i) {
    const Value window = counting(op.builder(), windows.count[i], i, windows.rank());
    const auto whole = [&](std::int64_t number) { return scalar_like(window, number); };
    const std::int64_t margin = counts_padding ? windows.padding[i] : 0;
    const Value start = window * whole(windows.stride[i]) - whole(windows.padding[i]);
    const Value end = minimum(start + whole(windows.size[i]), whole(plane[i] + margin));
    total = total * convert(end - maximum(start, whole(-margin)), total.dtype());
  }
  return total;
}

Value avg_pool(Context& op, std::int64_t rank) {
  const Windows windows = pooling_windows(op, rank, op.result().shape);
  return window_sums(op.tensor("self"), windows) / divisors(op, windows);
}

Value avg_pool_backward(Context& op, std::int64_t rank) {
  const Value grad = op.tensor("grad_output");
  const Windows windows = pooling_windows(op, rank, grad.shape());
  return window_sums(spaced(grad / divisors(op, windows), windows.stride),
                     reversed(windows, op.result().shape));
}

/// Window `i` of `count` covers `[i * size / count, (i + 1) * size / count)`, rounded outwards.
Resampling adaptive_means(std::int64_t size, std::int64_t count) {
  Resampling map(count);
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t first = i * size / count;
    const std::int64_t end = ((i + 1) * size + count - 1) / count;
    for (std::int64_t j = first; j < end; ++j) {
      map[i].push_back({j, 1 / static_cast<double>(end - first)});
    }
  }
  return map;
}

Value adaptive_avg_pool(Context& op, std::int64_t rank) {
  op.ignore({"output_size"});
  Value x = op.tensor("self");
  for (std::int64_t dim = x.rank() - rank; dim < x.rank(); ++dim) {
    x = resample(x, dim, adaptive_means(x.size(dim), op.result().shape[dim]));
  }
  return x;
}

Value adaptive_avg_pool_backward(Context& op, std::int64_t rank) {
  const Shape shape = op.raw("self").shape();
  Value grad = op.tensor("grad_output");
  for (std::int64_t dim = grad.rank() - 1; dim >= grad.rank() - rank; --dim) {
    grad = resample(grad, dim, transposed(adaptive_means(shape[dim], grad.size(dim)), shape[dim]));
  }
  return grad;
}

[[maybe_unused]] const bool kAreTidy = tidy_from(2, {"avg_pool2d", "avg_pool2d_backward"});

}  // namespace

WHOLEOP_SPECIFY(avg_pool2d, R"(
The mean of each window.

x, window = reshape(self, [1, -1, *shape(self)[-2:]]), (kernel_size, stride, padding, [1, 1])
counted = windows(zeros(shape(x)) + 1, *window, count_include_pad, ceil_mode, beyond=0)
output = sum(windows(x, *window, 0, ceil_mode), 3) / default(divisor_override, sum(counted, 3))

self: [channels, height, width], after an optional batch.
kernel_size, stride, padding: Two numbers each.
ceil_mode: Whether a last window may reach past the padding.
count_include_pad: Whether padding counts in the divisor.
divisor_override: The divisor, in place of that count.
-> output: The means.

rank(self) in (3, 4)
len(kernel_size) == len(stride) == len(padding) == 2
)");
WHOLEOP_COMPOSITE(avg_pool2d, 2, .splits = by_plane<2>) { return avg_pool(op, 2); }
WHOLEOP_COMPOSITE(avg_pool3d, 1, .splits = by_plane<3>) { return avg_pool(op, 3); }

WHOLEOP_SPECIFY(avg_pool2d_backward, R"(
The gradient of `avg_pool2d`. Only the shape of `self` counts.

grad_input = gradients("self")
)");
WHOLEOP_COMPOSITE(avg_pool2d_backward, 2, .splits = by_plane<2>) {
  return avg_pool_backward(op, 2);
}
WHOLEOP_COMPOSITE(avg_pool3d_backward, 1, .splits = by_plane<3>) {
  return avg_pool_backward(op, 3);
}

WHOLEOP_COMPOSITE(adaptive_avg_pool2d, 1, .aten = {"_adaptive_avg_pool2d"}) {
  return adaptive_avg_pool(op, 2);
}
WHOLEOP_COMPOSITE(adaptive_avg_pool3d, 1, .aten = {"_adaptive_avg_pool3d"}) {
  return adaptive_avg_pool(op, 3);
}
WHOLEOP_COMPOSITE(adaptive_avg_pool2d_backward, 1, .aten = {"_adaptive_avg_pool2d_backward"}) {
  return adaptive_avg_pool_backward(op, 2);
}
WHOLEOP_COMPOSITE(adaptive_avg_pool3d_backward, 1, .aten = {"_adaptive_avg_pool3d_backward"}) {
  return adaptive_avg_pool_backward(op, 3);
}

}  // namespace wholeop::ops

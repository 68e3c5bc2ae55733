// Reductions, products and sorting, in the forms that the Builder gives them.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "ir/stablehlo.h"
#include "targets/cpu/interpreter/stablehlo/routine.h"

namespace wholeop::interpreter::stablehlo {
namespace {

template <typename Function>
Tensors each(Tensors tensors, const Function& function) {
  for (Tensor& tensor : tensors) tensor = function(tensor);
  return tensors;
}

/// The region of a reduction. Its operands are the inputs, and then their identities.
class Combiner {
 public:
  explicit Combiner(const Site& site) : routine_(site.region(0)), count_(site.op->results.size()) {
    require(routine_->is_elementwise());
    if (!is_held_signed(site.result().dtype)) name_ = site.combiner();
  }

  [[nodiscard]] Tensors inputs(const Tensors& operands) const {
    return {operands.begin(), operands.begin() + count_};
  }
  [[nodiscard]] Tensors identities(const Tensors& operands) const {
    return {operands.begin() + count_, operands.end()};
  }

  [[nodiscard]] Tensors reduce(Tensors x, const Tensors& identities, const ir::Dims& dims) const {
    ir::Dims order = ir::other_dims(x[0].dim(), dims);
    const ir::Shape shape = ir::pick(x[0].sizes().vec(), order);
    if (x[0].numel() == 0)
      return each(identities, [&](const Tensor& identity) { return identity.expand(shape); });
    if (name_ == "add") return {x[0].sum(dims, /*keepdim=*/false, x[0].scalar_type())};
    if (name_ == "maximum" || (name_ == "or" && x[0].scalar_type() == at::kBool))
      return {x[0].amax(dims)};
    if (name_ == "minimum" || (name_ == "and" && x[0].scalar_type() == at::kBool))
      return {x[0].amin(dims)};

    order.insert(order.end(), dims.begin(), dims.end());
    x = each(x, [&](const Tensor& t) { return t.permute(order).flatten(std::ssize(shape)); });
    // Neighbours combine until one is left, so the order of the elements holds.
    for (std::int64_t length = x[0].size(-1); length > 1; length = x[0].size(-1)) {
      const std::int64_t even = length / 2 * 2;
      const Tensors pairs = combine(slices(x, -1, 0, even, 2), slices(x, -1, 1, even, 2));
      x = even == length ? pairs : joined(pairs, slices(x, -1, even, length), -1);
    }
    return each(combine(identities, x), [](const Tensor& t) { return t.squeeze(-1); });
  }

  [[nodiscard]] Tensors scan(Tensors x, std::int64_t dim) const {
    if (name_ == "add") return {x[0].cumsum(dim, x[0].scalar_type())};
    const std::int64_t length = x[0].size(dim);
    for (std::int64_t reach = 1; reach < length; reach *= 2) {
      x = joined(slices(x, dim, 0, reach),
                 combine(slices(x, dim, 0, length - reach), slices(x, dim, reach, length)), dim);
    }
    return x;
  }

 private:
  static Tensors slices(const Tensors& x, std::int64_t dim, std::int64_t start, std::int64_t end,
                        std::int64_t step = 1) {
    return each(x, [&](const Tensor& t) { return t.slice(dim, start, end, step); });
  }

  static Tensors joined(Tensors first, const Tensors& second, std::int64_t dim) {
    for (size_t i = 0; i < first.size(); ++i) first[i] = at::cat({first[i], second[i]}, dim);
    return first;
  }

  [[nodiscard]] Tensors combine(Tensors a, const Tensors& b) const {
    a.append(b);
    return each((*routine_)(std::move(a)), [&](const Tensor& t) { return t.expand_as(b[0]); });
  }

  RoutineRef routine_;
  size_t count_;
  std::string name_;
};

Step windows_step(const Site& site) {
  const Combiner combiner(site);
  const ir::Shape& shape = site.operand().shape;
  const ir::Dims& sizes = site.dims("window_dimensions");
  const ir::Dims edges = integers_in(site.text("padding"), "dense<", '>');
  require(edges.size() == 2 * shape.size() && site.operand().elements() > 0 &&
          site.result().elements() > 0);
  ir::Dims low;
  ir::Dims high;
  for (size_t i = 0; i < edges.size(); ++i) (i % 2 == 0 ? low : high).push_back(edges[i]);

  // ir::cumulative gives no strides.
  if (ir::find(site.op->attributes, "window_strides") == nullptr) {
    const std::int64_t dim = std::ranges::max_element(sizes) - sizes.begin();
    if (sizes[dim] == 1) return [combiner](const Tensors& x) { return combiner.inputs(x); };
    require(ir::element_count(sizes) == shape[dim] && low[dim] == shape[dim] - 1);
    return [combiner, dim](const Tensors& x) { return combiner.scan(combiner.inputs(x), dim); };
  }
  return [combiner, sizes, low, high, strides = site.dims("window_strides"),
          dilations = site.dims("window_dilations")](const Tensors& operands) {
    const std::int64_t rank = std::ssize(sizes);
    const Tensors identities = combiner.identities(operands);
    Tensors windows = combiner.inputs(operands);
    for (size_t i = 0; i < windows.size(); ++i) {
      Tensor& x = windows[i];
      x = padded(x, identities[i], low, high, ir::Dims(rank, 0));
      for (std::int64_t dim = 0; dim < rank; ++dim) {
        const std::int64_t span = (sizes[dim] - 1) * dilations[dim] + 1;
        x = x.unfold(dim, span, strides[dim]).slice(-1, 0, span, dilations[dim]);
      }
    }
    return combiner.reduce(windows, identities, ir::dims_between(rank, 2 * rank));
  };
}

Step product_step(const Site& site) {
  const std::string& numbers = site.text("dot_dimension_numbers");
  const ir::Dims left = integers_in(numbers, "lhs_contracting_dimensions");
  const ir::Dims right = integers_in(numbers, "rhs_contracting_dimensions");
  const std::int64_t last = site.operand().rank() - 1;
  const ir::Dims batch = ir::dims_between(0, last - 1);
  require(last > 0 && left.size() == 1 && site.operand(1).rank() == last + 1 &&
          integers_in(numbers, "lhs_batching_dimensions") == batch &&
          integers_in(numbers, "rhs_batching_dimensions") == batch &&
          site.result().dtype != ir::DType::Bool);
  return [dtype = held_as(site.result().dtype), turns_left = left[0] != last,
          turns_right = right[0] == last](const Tensors& x) -> Tensors {
    const Tensor a = x[0].to(dtype);
    const Tensor b = x[1].to(dtype);
    return {(turns_left ? a.mT() : a).matmul(turns_right ? b.mT() : b)};
  };
}

/// How far along `dim` anything reads the op's results.
std::int64_t length_read(const Site& site, std::int64_t dim) {
  const auto reads = [&](const std::vector<ir::ValueId>& values) {
    return std::ranges::find_first_of(values, site.op->results) != values.end();
  };
  const std::int64_t whole = site.result().shape[dim];
  std::int64_t length = reads(site.block->results) ? whole : 0;
  for (const ir::Op& op : site.block->ops) {
    if (!reads(op.operands)) continue;
    if (op.name != "stablehlo.slice") return whole;
    length =
        std::max(length, ir::get(op.attributes, "limit_indices").as<ir::DenseArray>().values[dim]);
  }
  return length;
}

/// At least the first `count` places of a stable sort.
Tensor sorted_places(const Tensor& key, std::int64_t dim, bool descends, std::int64_t count) {
  const std::int64_t length = key.size(dim);
  if (key.scalar_type() != at::kInt || count == length ||
      length > std::numeric_limits<std::int32_t>::max())
    return std::get<1>(key.sort(std::optional(true), dim, descends));
  // ATen's topk breaks ties as it likes, so the place goes into the key.
  ir::Shape line(key.dim(), 1);
  line[dim] = length;
  const Tensor places = at::arange(length, key.options().dtype(at::kLong)).view(line);
  const Tensor distinct = key.to(at::kLong).mul_(length).add_(places, descends ? -1 : 1);
  return std::get<1>(distinct.topk(count, dim, descends));
}

/// ir::sort orders by the first operand: with NaN as the largest, as ATen does, or by comparing a
/// key that is computed from it.
Step sort_step(const Site& site) {
  ir::Block keying = site.op->regions.at(0);
  const auto reads_others = [&](const ir::Op& op) {
    const auto others = std::span(keying.arguments).subspan(2);
    return std::ranges::find_first_of(op.operands, others) != op.operands.end();
  };
  const RoutineRef is_before = site.region(0);
  require(is_before->is_elementwise() && !keying.ops.empty() &&
          std::ranges::none_of(keying.ops, reads_others));
  const ir::Op& root = keying.ops.back();
  keying.results = {root.name == "stablehlo.compare" ? root.operands[0] : keying.arguments[0]};
  const ir::DType key_type = site.function->types[keying.results[0]].dtype;
  // Floats that are merely compared have no place for NaN.
  require(root.name == "stablehlo.compare" ? !is_float(key_type) : root.name == "stablehlo.or");
  const auto key_of = std::make_shared<const Routine>(*site.library, *site.function, keying);
  const auto dim = site.attribute("dimension").as<std::int64_t>();
  const std::int64_t count = length_read(site, dim);
  return [=](const Tensors& x) {
    const bool descends = (*is_before)({x[0].new_ones({}), x[0].new_zeros({})})[0].item<bool>();
    const Tensor key = ordered((*key_of)({x[0], x[0]})[0], key_type);
    const Tensor order = sorted_places(key, dim, descends, count);
    return each(x, [&](const Tensor& t) { return t.gather(dim, order); });
  };
}

}  // namespace

Step combining_step(const Site& site) {
  if (site.name == "dot_general") return product_step(site);
  if (site.name == "reduce_window") return windows_step(site);
  if (site.name == "sort") return sort_step(site);
  if (site.name != "reduce") return {};
  return [combiner = Combiner(site), dims = site.dims("dimensions")](const Tensors& x) {
    return combiner.reduce(combiner.inputs(x), combiner.identities(x), dims);
  };
}

}  // namespace wholeop::interpreter::stablehlo

// Gather and scatter, in the forms that the Builder gives them: an index vector, in the last
// dimension, picks one element in some dimensions and takes the others whole.
#include <ATen/core/List.h>
#include <ATen/ops/arange.h>

#include <utility>

#include "ir/stablehlo.h"
#include "targets/cpu/interpreter/stablehlo/routine.h"

namespace wholeop::interpreter::stablehlo {
namespace {

/// The indexed dimensions, and then the others.
ir::Dims indexed_first(std::int64_t rank, const ir::Dims& dims) {
  ir::Dims order = dims;
  for (const std::int64_t dim : ir::other_dims(rank, dims)) order.push_back(dim);
  return order;
}

Step gather_step(const Site& site) {
  const ir::Dims dims = integers_in(site.text("dimension_numbers"), "start_index_map");
  return [dims, order = indexed_first(site.operand().rank(), dims),
          shape = site.result().shape](const Tensors& x) -> Tensors {
    const Tensor table = x[0].permute(order);
    const c10::List<std::optional<Tensor>> indices;
    const Tensor vectors = x[1].reshape({-1, std::ssize(dims)});
    for (std::int64_t i = 0; i < std::ssize(dims); ++i)
      indices.push_back(vectors.select(1, i).clamp(0, table.size(i) - 1));
    return {table.index(indices).reshape(shape)};
  };
}

Step scatter_step(const Site& site) {
  static const std::map<std::string, std::string> reductions{
      {"add", "sum"}, {"multiply", "prod"}, {"maximum", "amax"}, {"minimum", "amin"}};
  const ir::Block& region = site.op->regions.at(0);
  const bool replaces = region.results[0] == region.arguments[1];
  std::string name = site.combiner();
  if (site.result().dtype == ir::DType::Bool && (name == "or" || name == "and"))
    name = name == "or" ? "maximum" : "minimum";
  require(replaces || (reductions.contains(name) && !is_held_signed(site.result().dtype)));
  const std::string reduction = replaces ? "" : reductions.at(name);

  const ir::Dims dims =
      integers_in(site.text("scatter_dimension_numbers"), "scatter_dims_to_operand_dims");
  const ir::Dims order = indexed_first(site.operand().rank(), dims);
  const ir::Shape shape = ir::pick(site.operand().shape, order);
  const std::int64_t rows = ir::element_count(ir::pick(site.operand().shape, dims));
  return [=](Tensors x) -> Tensors {
    const Tensor vectors = x[1].reshape({-1, std::ssize(dims)});
    const std::int64_t count = vectors.size(0);
    Tensor places = vectors.new_zeros({count});
    Tensor is_kept = vectors.new_ones({count}, at::dtype(at::kBool));
    for (std::int64_t i = 0; i < std::ssize(dims); ++i) {
      const Tensor index = vectors.select(1, i);
      is_kept = is_kept.logical_and(index.ge(0)).logical_and(index.lt(shape[i]));
      places = places.mul(shape[i]).add(index.clamp(0, shape[i] - 1));
    }
    if (replaces) {
      // The last update of a place wins, whichever thread would have come first.
      const Tensor turns = at::arange(count, at::dtype(at::kLong));
      const Tensor last = turns.new_empty({rows}).scatter_reduce_(
          0, places, turns.masked_fill(is_kept.logical_not(), -1), "amax", /*include_self=*/false);
      is_kept = last.index_select(0, places).eq(turns);
    }
    Tensor updates = x[2].reshape({count, -1});
    if (const Tensor kept = is_kept.nonzero().flatten(); kept.numel() < count) {
      places = places.index_select(0, kept);
      updates = updates.index_select(0, kept);
    }

    Tensor moved = std::exchange(x[0], Tensor()).permute(order);
    const Tensor table = writable(std::move(moved)).view({rows, -1});
    if (replaces) {
      table.index_copy_(0, places, updates);
    } else {
      table.scatter_reduce_(0, places.unsqueeze(1).expand_as(updates), updates, reduction);
    }
    return {table.view(shape).permute(ir::inverse(order))};
  };
}

}  // namespace

Step lookup_step(const Site& site) {
  if (site.name == "gather") return gather_step(site);
  return site.name == "scatter" ? scatter_step(site) : Step();
}

}  // namespace wholeop::interpreter::stablehlo

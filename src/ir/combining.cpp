// StableHLO ops that combine or look up elements: reductions, products, gather and scatter.
#include <algorithm>
#include <array>
#include <limits>
#include <stdexcept>
#include <utility>

#include "ir/partitioning.h"
#include "ir/stablehlo.h"

namespace wholeop::ir {
namespace {

Number identity(const std::string& combiner, DType dtype) {
  if (combiner == "add" || combiner == "or") return false;
  if (combiner == "and" || combiner == "multiply") return true;
  const bool lowest = combiner == "maximum";
  if (dtype == DType::Bool) return !lowest;
  if (is_float(dtype)) return (lowest ? -1 : 1) * std::numeric_limits<double>::infinity();
  if (is_unsigned(dtype)) return std::int64_t{lowest ? 0 : -1};
  const auto bits = static_cast<std::uint64_t>(8 * byte_width(dtype));
  const auto highest = static_cast<std::int64_t>((std::uint64_t{1} << (bits - 1)) - 1);
  return lowest ? -highest - 1 : highest;
}

/// Replaces `x` by what it is the transpose of, if only its last two dimensions were swapped.
bool fold_transpose(Value& x) {
  const Op* op = x.builder->producer(x, "stablehlo.transpose");
  if (op == nullptr) return false;
  Dims swapped = dims_between(0, x.rank());
  std::swap(swapped[x.rank() - 2], swapped[x.rank() - 1]);
  if (get(op->attributes, "permutation").as<DenseArray>().values != swapped) return false;
  x.id = op->operands[0];
  return true;
}

/// The indices side by side in a new last dimension.
Value index_vectors(const Values& indices) {
  Shape shape;
  for (const Value& index : indices) shape = broadcast_shapes(shape, index.shape());
  Shape column = shape;
  column.push_back(1);
  Values columns;
  for (const Value& index : indices) {
    columns.push_back(reshape(broadcast_to(convert(index, DType::I64), shape), column));
  }
  return concatenate(columns, std::ssize(shape));
}

bool needs_keys(const std::string& combiner, Value x) {
  return x.builder->mesh() != nullptr && drops_nan(combiner, x.dtype()) && x.elements() > 0;
}

std::string field(const std::string& name, const Dims& dims) {
  return name + " = [" + join(dims) + "], ";
}

}  // namespace

Block combiner_region(Value like, const std::string& name) {
  const Type scalar{like.dtype(), {}};
  return like.builder->region({scalar, scalar}, [&](Builder&, const Values& pair) {
    return Values{name.empty() ? pair[1] : binary(name, pair[0], pair[1])};
  });
}

Value reduce(const std::string& combiner, Value x, const Dims& dims, bool keep_dims) {
  if (dims.empty()) return x;
  if (needs_keys(combiner, x))
    return from_keys(reduce(combiner, to_keys(x, combiner), dims, keep_dims), x.dtype());
  Shape kept = x.shape();
  for (const std::int64_t dim : dims) kept.at(dim) = 1;
  const Value reduced =
      x.builder->emit("reduce", {x, scalar_like(x, identity(combiner, x.dtype()))},
                      {x.dtype(), pick(kept, other_dims(x.rank(), dims))},
                      {{"dimensions", dense_array(dims)}}, {combiner_region(x, combiner)});
  return keep_dims ? reshape(reduced, kept) : reduced;
}

Value mean(Value x, const Dims& dims, bool keep_dims) {
  return sum(x, dims, keep_dims) / static_cast<double>(element_count(pick(x.shape(), dims)));
}

Value cumulative(const std::string& combiner, Value x, std::int64_t dim) {
  Dims window(x.rank(), 1);
  window[dim] = x.size(dim);
  std::string padding;
  for (const std::int64_t size : window) {
    padding += (padding.empty() ? "[" : ", [") + std::to_string(size - 1) + ", 0]";
  }
  const Verbatim pairs{"dense<[" + padding + "]> : " + to_string(Type{DType::I64, {x.rank(), 2}})};
  return x.builder->emit("reduce_window", {x, scalar_like(x, identity(combiner, x.dtype()))},
                         x.type(), {{"window_dimensions", dense_array(window)}, {"padding", pairs}},
                         {combiner_region(x, combiner)});
}

NamedAttribute precision_config(DType operands, Precision precision) {
  if (real_type(operands) != DType::F32) precision = Precision::Highest;
  // The default rounds nothing that is a half already.
  if (is_half(operands)) precision = Precision::Medium;
  constexpr std::array kNames{"HIGHEST", "HIGH", "DEFAULT"};
  const Verbatim each{std::string("#stablehlo<precision ") +
                      kNames.at(static_cast<size_t>(precision)) + '>'};
  return {"precision_config", List{each, each}};
}

Value dot(Value a, std::int64_t a_dim, Value b, std::int64_t b_dim) {
  const Dims batch = dims_between(0, a.rank() - 2);
  const auto other = [&](std::int64_t dim) { return 2 * std::ssize(batch) + 1 - dim; };
  Shape shape = pick(a.shape(), batch);
  if (a.size(a_dim) != b.size(b_dim) || shape != pick(b.shape(), batch))
    throw std::invalid_argument("the sizes of a product's operands do not match");
  shape.push_back(a.size(other(a_dim)));
  shape.push_back(b.size(other(b_dim)));
  // XLA's compiler divides by zero on some empty products.
  if (a.elements() == 0 || b.elements() == 0) {
    return constant(*a.builder, {widened(a.dtype()), shape}, false);
  }
  if (fold_transpose(a)) a_dim = other(a_dim);
  if (fold_transpose(b)) b_dim = other(b_dim);
  const Verbatim numbers{"#stablehlo.dot<" + field("lhs_batching_dimensions", batch) +
                         field("rhs_batching_dimensions", batch) +
                         field("lhs_contracting_dimensions", {a_dim}) +
                         "rhs_contracting_dimensions = [" + std::to_string(b_dim) + "]>"};
  return a.builder->emit(
      "dot_general", {a, b}, {widened(a.dtype()), shape},
      {{"dot_dimension_numbers", numbers}, precision_config(a.dtype(), a.builder->precision)});
}

Value gather(Value x, const Dims& dims, const Values& indices) {
  // A lone index needs no dimension of its own, and IREE would reshape the result for one.
  const bool is_lone = indices.size() == 1;
  const Value vectors = is_lone ? convert(indices[0], DType::I64) : index_vectors(indices);
  const std::int64_t batch = vectors.rank() - (is_lone ? 0 : 1);
  Shape shape = pick(vectors.shape(), dims_between(0, batch));
  for (const std::int64_t dim : other_dims(x.rank(), dims)) shape.push_back(x.size(dim));
  // A window of one element does not fit in an empty operand.
  if (x.elements() == 0) return constant(*x.builder, {x.dtype(), shape}, false);
  Shape window = x.shape();
  for (const std::int64_t dim : dims) window[dim] = 1;
  const Verbatim numbers{"#stablehlo.gather<" +
                         field("offset_dims", dims_between(batch, std::ssize(shape))) +
                         field("collapsed_slice_dims", dims) + field("start_index_map", dims) +
                         "index_vector_dim = " + std::to_string(batch) + '>'};
  return x.builder->emit("gather", {x, vectors}, {x.dtype(), shape},
                         {{"dimension_numbers", numbers}, {"slice_sizes", dense_array(window)}});
}

Value scatter(Value x, const Dims& dims, const Values& indices, Value updates,
              const std::string& combiner) {
  if (x.elements() == 0 || updates.elements() == 0) return x;
  if (needs_keys(combiner, x)) {
    const Value keys =
        scatter(to_keys(x, combiner), dims, indices, to_keys(updates, combiner), combiner);
    return from_keys(keys, x.dtype());
  }
  const Value vectors = index_vectors(indices);
  const std::int64_t batch = vectors.rank() - 1;
  const Verbatim numbers{
      "#stablehlo.scatter<" + field("update_window_dims", dims_between(batch, updates.rank())) +
      field("inserted_window_dims", dims) + field("scatter_dims_to_operand_dims", dims) +
      "index_vector_dim = " + std::to_string(batch) + '>'};
  // XLA aborts on some updates that are split unevenly.
  return x.builder->emit("scatter", {x, evenly_split(vectors), evenly_split(updates)}, x.type(),
                         {{"scatter_dimension_numbers", numbers}}, {combiner_region(x, combiner)});
}

}  // namespace wholeop::ir

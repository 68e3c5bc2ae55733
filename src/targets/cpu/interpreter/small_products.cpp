// Float32 products of so few elements that the kernel declines them.
#include <algorithm>

#include "ops/catalogue.h"
#include "targets/cpu/interpreter/step.h"
#include "targets/cpu/kernels/loops.h"
#include "targets/cpu/kernels/variants.h"

namespace wholeop::interpreter {
namespace {

constexpr std::int64_t kMostMultiplications = 4096;

kernels::SmallProduct::Operand matrix_in(Array& array, const ir::Type& type) {
  if (!array.strides.empty() && array.strides[0] != 1 && array.strides[1] != 1)
    arrange(array, type);
  if (array.strides.empty()) return {array.as<float>(), type.shape[1], 1};
  return {array.as<float>(), array.strides[0], array.strides[1]};
}

/// As the vector's row times the transposed matrix, since a product is fastest along its columns.
Step times_vector(const ops::Call& call) {
  const ir::Type& matrix = call.operands[0].type;
  if (matrix.dtype != ir::DType::F32 || matrix.elements() == 0 ||
      matrix.elements() > kMostMultiplications)
    return {};
  const auto run = [&call, &matrix](Arrays& operands, Arrays& results, const Wishes&) {
    arrange(operands[1], call.operands[1].type);
    const auto [data, row_stride, column_stride] = matrix_in(operands[0], matrix);
    kernels::active_loops().multiply(
        {.left = {operands[1].as<float>(), matrix.shape[1], 1},
         .right = {data, column_stride, row_stride},
         .rows = 1,
         .depth = matrix.shape[1],
         .columns = matrix.shape[0],
         .result = results.emplace_back(allocate(call.result())).as<float>()});
  };
  return {.run = run, .kind = Step::Kind::Small};
}

}  // namespace

Step small_product_step(const ops::Call& call) {
  if (call.entry->name == "mv") return times_vector(call);
  const ir::Type& type = call.result();
  const bool has_bias = call.entry->name == "addmm";
  if ((!has_bias && call.entry->name != "mm") || type.dtype != ir::DType::F32 || type.rank() != 2 ||
      type.elements() == 0 || !has_factors_of_one(call, {"alpha", "beta"}))
    return {};
  const size_t left = has_bias ? 1 : 0;
  const std::int64_t depth = call.operands[left].type.shape[1];
  if (depth == 0 || depth > kMostMultiplications / type.elements() ||
      call.operands[left].type.dtype != type.dtype ||
      (has_bias && call.operands[0].type != ir::Type{type.dtype, {type.shape[1]}}))
    return {};
  const auto run = [&call, &type, left, depth](Arrays& operands, Arrays& results, const Wishes&) {
    if (left > 0) arrange(operands[0], call.operands[0].type);
    kernels::active_loops().multiply(
        {.left = matrix_in(operands[left], call.operands[left].type),
         .right = matrix_in(operands[left + 1], call.operands[left + 1].type),
         .rows = type.shape[0],
         .depth = depth,
         .columns = type.shape[1],
         .bias = left > 0 ? operands[0].as<float>() : nullptr,
         .result = results.emplace_back(allocate(type)).as<float>()});
  };
  return {.run = run, .kind = Step::Kind::Small};
}

}  // namespace wholeop::interpreter

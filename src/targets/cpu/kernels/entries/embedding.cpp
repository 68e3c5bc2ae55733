// The gradient of an embedding table. Given another gradient of the same table, as with tied
// weights, it adds to that in place and touches only the rows that were looked up.

#include <algorithm>
#include <utility>
#include <vector>

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels {
namespace {

void plan_backward(Plan& plan) {
  const ir::Shape table = plan.next_result().shape;
  ir::Shape shape = plan.next_operand().shape;
  require(table.size() == 2 && table[0] > 0 && !shape.empty(),
          "the table must be a matrix with rows");
  shape.back() = table[1];
  plan.floats("gradient", shape);
  const ir::Type indices = plan.next_operand();
  require(indices.elements() * table[1] == ir::element_count(shape),
          "there must be one row for each index");
  const bool is_narrow = indices.dtype == ir::DType::I32;
  plan.operand("indices", {is_narrow ? ir::DType::I32 : ir::DType::I64, indices.shape});
  plan.float_result("table", table);
  if (plan.take_addend()) plan.alias("table", "addend");
  plan.set("sizes", ir::dense_array({indices.elements(), table[0], table[1]}));
  plan.set("is_narrow", is_narrow);
  const ir::Attribute* const padding = ir::find(plan.signature().attributes, "padding_idx");
  plan.set("padding_idx", padding != nullptr ? padding->as<std::int64_t>() : -1);
  plan.pass("scale_grad_by_freq");
}

/// A row of the table, and the position in the batch that looked it up.
using Use = std::pair<std::int64_t, std::int64_t>;

/// Sorted. An index out of range is reported by the program, and left out here.
std::vector<Use> uses_of(const Call& call, std::int64_t count, std::int64_t rows) {
  const std::int64_t padding = call.integer("padding_idx");
  const bool is_narrow = call.flag("is_narrow");
  const auto* narrow = call.operand<std::int32_t>("indices");
  const auto* wide = call.operand<std::int64_t>("indices");
  std::vector<Use> uses;
  uses.reserve(count);
  for (std::int64_t position = 0; position < count; ++position) {
    const std::int64_t row = is_narrow ? narrow[position] : wide[position];
    if (row >= 0 && row < rows && row != padding) uses.emplace_back(row, position);
  }
  std::ranges::sort(uses);
  return uses;
}

void embedding_backward(const Call& call) {
  const auto sizes = call.integers("sizes");
  const std::int64_t width = sizes[2];
  const std::vector<Use> uses = uses_of(call, sizes[0], sizes[1]);
  const bool takes_mean = call.flag("scale_grad_by_freq");
  const bool adds = static_cast<bool>(call.input("addend"));
  const Input gradient = call.input("gradient");
  const Output table = call.output("table");

  call.parallel_for(sizes[1], 8 * grain_for(width), [&](std::int64_t begin, std::int64_t end) {
    if (!adds) simd::stream(begin * width, end * width, [=](auto at) { at.store(table, 0.0F); });
    auto first = std::ranges::lower_bound(uses, Use{begin, 0});
    while (first != uses.end() && first->first < end) {
      const auto last = std::ranges::lower_bound(first, uses.end(), Use{first->first + 1, 0});
      const auto divisor = static_cast<float>(takes_mean ? last - first : 1);
      const Output row = table + first->first * width;
      simd::for_each(0, width, [=](auto at) {
        typename decltype(at)::Value total = 0.0F;
        for (auto use = first; use != last; ++use)
          total = total + at.load(gradient + use->second * width);
        at.store(row, total / divisor + at.load(row));
      });
      first = last;
    }
  });
}

const Registration kBackward("embedding_backward",
                             {.version = 2, .plan = plan_backward, .run = embedding_backward});

}  // namespace
}  // namespace wholeop::kernels

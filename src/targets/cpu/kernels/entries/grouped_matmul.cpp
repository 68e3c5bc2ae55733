// grouped_mm with offsets, in its three forms: groups of rows, of columns, or of terms.

#include <algorithm>
#include <vector>

#include "targets/cpu/kernels/matrix/product.h"
#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels {
namespace {

enum class Split : std::uint8_t { Rows, Terms, Columns };

void plan_grouped(Plan& plan) {
  require(plan.has("offs"), "with no offsets it is a plain batched product");
  const ir::Shape left = plan.next_operand().shape;
  const ir::Shape right = plan.next_operand(1).shape;
  const std::int64_t groups = plan.next_operand(2).elements();
  require(left.size() >= 2 && right.size() >= 2 && left.size() + right.size() <= 5,
          "the shapes are not those of a grouped product");
  const Split split = right.size() == 3  ? Split::Rows
                      : left.size() == 3 ? Split::Columns
                                         : Split::Terms;
  const std::int64_t rows = left[left.size() - 2];
  const std::int64_t depth = left.back();
  const std::int64_t columns = right.back();
  plan.strided_floats("left", {groups, rows, depth}, matrix::has_unit_stride);
  plan.strided_floats("right", {groups, depth, columns}, matrix::has_unit_stride);
  plan.operand("offsets", {ir::DType::I32, {groups}});
  plan.float_result("product", split == Split::Terms ? ir::Shape{groups, rows, columns}
                                                     : ir::Shape{rows, columns});
  plan.set("sizes", ir::dense_array({rows, depth, columns, groups}));
  plan.set("split", static_cast<std::int64_t>(split));
}

void grouped(const Call& call) {
  const auto sizes = call.integers("sizes");
  const auto split = static_cast<Split>(call.integer("split"));
  const std::int64_t length = sizes[call.integer("split")];
  const std::int64_t groups = sizes[3];
  const auto* const offsets = call.operand<std::int32_t>("offsets");
  // The offsets are the ends of slices.
  std::vector<std::int64_t> edges(groups + 1);
  for (std::int64_t group = 0; group < groups; ++group) {
    const std::int64_t given = offsets[group];
    edges[group + 1] = std::clamp<std::int64_t>(given < 0 ? given + length : given, 0, length);
  }
  // A later group takes the rows that an earlier one claims too.
  for (std::int64_t group = groups - 1; split != Split::Terms && group > 0; --group)
    edges[group] = std::min(edges[group], edges[group + 1]);
  std::vector<std::int64_t> counts(groups);
  for (std::int64_t group = 0; group < groups; ++group)
    counts[group] = std::max<std::int64_t>(edges[group + 1] - edges[group], 0);

  const auto left = call.integers("left_strides");
  const auto right = call.integers("right_strides");
  const matrix::Product whole{{call.input("left"), left[1], left[2]},
                              {call.input("right"), right[1], right[2]},
                              sizes[0],
                              sizes[1],
                              sizes[2],
                              call.output("product")};
  matrix::for_each_group(call, counts, [&](const Threads& threads, std::int64_t group) {
    const std::int64_t start = edges[group];
    matrix::Product part = whole;
    part.may_round = call.may_round();
    part.left.data = part.left.data + group * left[0];
    part.right.data = part.right.data + group * right[0];
    if (split == Split::Rows) {
      part.left = part.left.from(start, 0);
      part.rows = counts[group];
      part.result = part.result + start * part.columns;
    } else if (split == Split::Columns) {
      part.right = part.right.from(0, start);
      part.columns = counts[group];
      part.result = part.result + start;
    } else {
      part.left = part.left.from(0, start);
      part.right = part.right.from(start, 0);
      part.depth = counts[group];
      part.result = part.result + group * part.rows * part.columns;
      if (part.depth == 0) simd::fill(part.result, part.rows * part.columns, 0);
    }
    if (counts[group] > 0) compute(threads, part);
  });

  // What belongs to no group is zero.
  const std::int64_t end = edges[groups];
  if (split == Split::Rows)
    simd::fill(whole.result + end * whole.columns, (length - end) * whole.columns, 0);
  for (std::int64_t row = 0; split == Split::Columns && row < whole.rows; ++row)
    simd::fill(whole.result + (row * length + end), length - end, 0);
}

const Registration kGrouped("grouped_mm", {.version = 1, .plan = plan_grouped, .run = grouped});

}  // namespace
}  // namespace wholeop::kernels

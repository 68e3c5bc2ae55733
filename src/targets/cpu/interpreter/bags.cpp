// Sums and means over bags of a table's rows, and their gradient, for which ATen sorts the indices.
#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "ops/catalogue.h"
#include "ops/formulas/bag_modes.h"
#include "targets/cpu/interpreter/row_sums.h"
#include "targets/cpu/interpreter/step.h"

namespace wholeop::interpreter {
namespace {

using Integers = std::vector<std::int64_t>;

using namespace ops::bag_modes;

std::int64_t integer(const ops::Call& call, const char* name) {
  return ir::get(call.attributes, name).as<std::int64_t>();
}

std::span<std::int64_t> integers(const ops::Call& call, Arrays& operands, const char* name) {
  Array& array = operands[call.index_of(name)];
  arrange(array, call.type(name));
  return {array.as<std::int64_t>(), static_cast<std::size_t>(call.type(name).elements())};
}

struct Bags {
  /// For each index.
  Integers owners;
  Integers sizes;
};

/// None unless the offsets give each of `count` indices to one of that many bags.
Bags bags_from(std::span<const std::int64_t> offsets, std::int64_t bags, std::int64_t count) {
  const auto given = std::ssize(offsets);
  if (given < bags || offsets.front() != 0 || !std::ranges::is_sorted(offsets) ||
      offsets.back() > count || (given > bags && offsets[bags] != count))
    return {};
  Bags found;
  found.owners.reserve(count);
  for (std::int64_t bag = 0; bag < bags; ++bag) {
    found.sizes.push_back((bag + 1 < given ? offsets[bag + 1] : count) - offsets[bag]);
    found.owners.insert(found.owners.end(), found.sizes.back(), bag);
  }
  return found;
}

float* add_zeros(const ir::Type& type, Arrays& results) {
  auto* const zeros = results.emplace_back(allocate(type)).as<float>();
  constexpr std::int64_t kGrain = 1U << 16U;
  for_each_chunk(type.elements(), kGrain, [&](std::int64_t begin, std::int64_t end) {
    std::fill(zeros + begin, zeros + end, 0.0F);
  });
  return zeros;
}

void divide_rows(float* rows, std::int64_t width, std::span<const std::int64_t> sizes) {
  for (const std::int64_t size : sizes) {
    const auto divisor = static_cast<float>(std::max<std::int64_t>(size, 1));
    for (float& each : std::span(rows, width)) each /= divisor;
    rows += width;
  }
}

// Each gives false, having made no result, for values that are ATen's to deal with.

bool forward(const ops::Call& call, Arrays& operands, Arrays& results) {
  const ir::Type& type = call.result();
  const auto indices = integers(call, operands, "indices");
  const Bags bags =
      bags_from(integers(call, operands, "offsets"), type.shape[0], std::ssize(indices));
  if (bags.owners.empty()) return false;
  arrange(operands[0], call.operands[0].type);
  float* const sums = add_zeros(type, results);
  add_rows({operands[0].as<float>(), indices.data()}, {sums, bags.owners.data(), 1, type.shape[0]},
           std::ssize(indices), type.shape[1]);
  const bool is_mean = integer(call, "mode") == kMean;
  if (is_mean) divide_rows(sums, type.shape[1], bags.sizes);
  // The others are as the decomposition gives them.
  const Integers none;
  for (const Integers* known :
       {&bags.owners, is_mean ? &bags.sizes : &none, is_mean ? &bags.sizes : &none}) {
    const ir::Type& own = call.results[results.size()].type;
    auto* const next = results.emplace_back(allocate(own)).as<std::int64_t>();
    const std::int64_t count = std::min(own.elements(), std::ssize(*known));
    std::fill_n(std::copy_n(known->begin(), count, next), own.elements() - count, 0);
  }
  return true;
}

bool backward(const ops::Call& call, Arrays& operands, Arrays& results) {
  const ir::Type& type = call.result();
  const ir::Type& grad = call.operands[0].type;
  const auto indices = integers(call, operands, "indices");
  const Bags bags =
      bags_from(integers(call, operands, "offsets"), grad.shape[0], std::ssize(indices));
  const auto agrees = [&](const char* name, const Integers& known) {
    const auto given = integers(call, operands, name);
    return given.size() >= known.size() && std::ranges::equal(given.first(known.size()), known);
  };
  const bool is_mean = integer(call, "mode") == kMean;
  if (bags.owners.empty() ||
      (call.type("offset2bag").elements() > 0 && !agrees("offset2bag", bags.owners)) ||
      (is_mean && !agrees("bag_size", bags.sizes)))
    return false;
  is_mean ? make_writable(operands[0], grad) : arrange(operands[0], grad);
  if (is_mean) divide_rows(operands[0].as<float>(), grad.shape[1], bags.sizes);
  add_rows({operands[0].as<float>(), bags.owners.data()},
           {add_zeros(type, results), indices.data(), 1, type.shape[0]}, std::ssize(indices),
           type.shape[1]);
  return true;
}

bool is_usual(const ops::Call& call) {
  const ir::Type& rows = call.operands[0].type;
  const auto is_index = [](const ops::Operand& each) { return each.type.dtype == ir::DType::I64; };
  const std::int64_t mode = integer(call, "mode");
  return rows.dtype == ir::DType::F32 && rows.rank() == 2 && rows.elements() > 0 &&
         call.result().elements() > 0 &&
         std::ranges::all_of(std::span(call.operands).subspan(1), is_index) &&
         (mode == kSum || mode == kMean) && integer(call, "padding_idx") < 0 &&
         !ir::get(call.attributes, "scale_grad_by_freq").as<bool>();
}

}  // namespace

Step bags_step(const ops::Call& call) {
  const bool is_forward = call.entry->name == "embedding_bag";
  if ((!is_forward && call.entry->name != "embedding_bag_backward") || !is_usual(call)) return {};
  const auto is_index = [](const ops::Result& each) { return each.type.dtype == ir::DType::I64; };
  if (is_forward && std::ranges::count_if(call.results, is_index) != 3) return {};
  Step step = original_step(call);
  if (!step.run) return {};
  step.run = [&call, pass = is_forward ? forward : backward, otherwise = step.run](
                 Arrays& operands, Arrays& results, const Wishes& wishes) {
    if (!pass(call, operands, results)) otherwise(operands, results, wishes);
  };
  return step;
}

}  // namespace wholeop::interpreter

// Tests operands for the values that eager refuses.
#include <algorithm>
#include <array>
#include <limits>
#include <span>
#include <string_view>
#include <utility>

#include "ops/catalogue.h"
#include "ops/emit.h"
#include "targets/cpu/interpreter/decompositions.h"
#include "targets/cpu/interpreter/step.h"

namespace wholeop::interpreter {
namespace {

void check_bound(const ops::Bound& bound, Array operand, const ir::Type& type, std::int64_t* flag) {
  if (type.dtype != ir::DType::I64) operand = array_of(tensor_of(operand, type).to(at::kLong));
  arrange(operand, {ir::DType::I64, type.shape});
  flag[0] = 0;
  flag[1] = std::numeric_limits<std::int64_t>::min();
  for (const std::int64_t index : std::span(operand.as<std::int64_t>(), type.elements())) {
    if (bound.allows(index)) continue;
    flag[0] = 1;
    flag[1] = std::max(flag[1], index);
  }
}

/// Float32 operands that surely meet an entry's requirements. Walking those takes a dozen ATen ops,
/// so it is left for the others.
struct SafeValues {
  std::string_view entry;
  /// These operands are from 0 to `highest`.
  std::size_t first;
  std::size_t count;
  float highest;
  /// Each row also has an element above 0.
  bool are_weights = false;
};

constexpr float kLargest = std::numeric_limits<float>::max();
constexpr std::array<SafeValues, 3> kSafeValues{{
    {"multinomial", 0, 1, kLargest, true},
    {"normal_tensors", 1, 1, kLargest},
    {"binary_cross_entropy", 0, 2, 1},
}};

bool is_safe(const SafeValues& safe, Array operand, const ir::Type& type) {
  if (type.dtype != ir::DType::F32 || type.elements() == 0) return false;
  arrange(operand, type);
  const std::int64_t width = safe.are_weights ? type.shape.back() : type.elements();
  for (std::int64_t start = 0; start < type.elements(); start += width) {
    unsigned misfits = 0;
    unsigned positives = 0;
    for (const float each : std::span(operand.as<float>() + start, width)) {
      misfits |= unsigned{!(each >= 0)} | unsigned{each > safe.highest};
      positives |= unsigned{each > 0};
    }
    if (misfits != 0 || (safe.are_weights && positives == 0)) return false;
  }
  return true;
}

bool are_safe(const ops::Call& call, const Arrays& operands) {
  const auto* const safe = std::ranges::find(kSafeValues, call.entry->name, &SafeValues::entry);
  if (safe == kSafeValues.end()) return false;
  for (std::size_t i = safe->first; i < safe->first + safe->count; ++i) {
    if (!is_safe(*safe, operands[i], call.operands[i].type)) return false;
  }
  return true;
}

}  // namespace

Checker checker_for(const ops::Call& call) {
  Checker checker;
  const ops::Traits& traits = call.entry->traits;
  if (traits.requirements == nullptr && !call.body) {
    const auto bounds = traits.bounds != nullptr ? traits.bounds(call) : std::vector<ops::Bound>();
    for (const ops::Bound& bound : bounds) checker.checks.push_back({bound});
    checker.run = [&call, bounds](const Arrays& operands, std::int64_t* flags) {
      for (const ops::Bound& bound : bounds)
        check_bound(bound, operands[bound.operand], call.operands[bound.operand].type,
                    std::exchange(flags, flags + 2));
    };
    return checker;
  }

  ir::Module module;
  ir::Builder builder(module);
  ir::Values arguments;
  for (const ops::Operand& operand : call.operands)
    arguments.push_back(builder.add_argument(operand.type));
  ir::Values emitted;
  for (auto& [check, flag] : emit_checks(builder, call, arguments)) {
    checker.checks.push_back(std::move(check));
    emitted.push_back(flag);
  }
  builder.set_results(emitted);
  if (const stablehlo::RoutineRef routine = routine_for(module)) {
    checker.run = [&call, routine](const Arrays& operands, std::int64_t* flags) {
      if (are_safe(call, operands)) return;
      for (const at::Tensor& flag : walk(*routine, call, operands))
        flags = std::copy_n(flag.contiguous().const_data_ptr<std::int64_t>(), 2, flags);
    };
  }
  return checker;
}

}  // namespace wholeop::interpreter

// The usual elementwise float32 ops, by loops that cost less to start than ATen's.
#include <ATen/Parallel.h>

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <string_view>
#include <utility>

#include "ops/catalogue.h"
#include "targets/cpu/interpreter/step.h"
#include "targets/cpu/kernels/loops.h"
#include "targets/cpu/kernels/variants.h"

namespace wholeop::interpreter {
namespace {

using kernels::Formula;

/// Up to here, copying an operand that lies in another way takes less than calling ATen.
constexpr std::int64_t kMostSmall = 8192;

struct Spelling {
  Formula formula;
  /// The places of `a` and `b` among the operands. A third operand, times `sign`, is `c`.
  std::array<std::size_t, 2> places{0, 1};
  float sign = 1;
};

std::optional<Spelling> spelling_of(const ops::Call& call) {
  static const auto& all = *new std::map<std::string_view, Spelling>{
      {"add", {Formula::Sum}},
      {"sub", {Formula::Sum, {0, 1}, -1}},
      {"rsub", {Formula::Sum, {1, 0}, -1}},
      {"mul", {Formula::Product}},
      {"div", {Formula::Quotient}},
      {"neg", {Formula::Negation, {0, 0}}},
      {"relu", {Formula::Relu, {0, 0}}},
      {"tanh", {Formula::Tanh, {0, 0}}},
      {"sigmoid", {Formula::Sigmoid, {0, 0}}},
      {"exp", {Formula::Exp, {0, 0}}},
      {"tanh_backward", {Formula::TanhBackward}},
      {"sigmoid_backward", {Formula::SigmoidBackward}},
      {"threshold_backward", {Formula::ThresholdBackward}},
  };
  const auto found = all.find(call.entry->name);
  const auto is_threshold = [](const ir::NamedAttribute& each) { return each.name == "threshold"; };
  if (found == all.end() || !std::ranges::all_of(call.attributes, is_threshold))
    return std::nullopt;
  return found->second;
}

class FormulaRun {
 public:
  /// `otherwise` is for large operands that lie in another way than the result.
  FormulaRun(const ops::Call& call, const Spelling& spelling, Step::Run otherwise)
      : call_(call),
        spelling_(spelling),
        count_(call.result().elements()),
        threshold_(call.attributes.empty() ? 0
                                           : static_cast<float>(call.attributes[0].value.number())),
        otherwise_(std::move(otherwise)) {}

  void operator()(Arrays& operands, Arrays& results, const Wishes& wishes) const {
    const auto [first, second] = spelling_.places;
    const std::array is_single{repeats(operands, first), repeats(operands, second)};
    const std::array is_unfit{!is_single[0] && !is_flat(operands, first),
                              !is_single[1] && !is_flat(operands, second)};
    if (otherwise_ && (is_unfit[0] || is_unfit[1] || (is_single[0] && is_single[1])))
      return otherwise_(operands, results, wishes);

    std::array<float, 3> numbers{0, 0, threshold_};
    std::array<kernels::Elementwise::Operand, 2> sources{};
    const Array* free = nullptr;
    for (std::size_t side = 0; side < 2; ++side) {
      const std::size_t place = spelling_.places.at(side);
      Array& operand = operands[place];
      if (is_unfit.at(side) && (side == 0 || first != second))
        spread(operand, call_.operands[place].type);
      if (is_single.at(side)) numbers.at(side) = number_in(operand);
      sources.at(side) = {is_single.at(side) ? &numbers.at(side) : operand.as<float>(),
                          is_single.at(side)};
      if (free == nullptr && !is_single.at(side) && may_overwrite(operand)) free = &operand;
    }
    if (operands.size() > 2) numbers[2] = spelling_.sign * number_in(operands[2]);
    const Array& result = results.emplace_back(free != nullptr ? *free : allocate(call_.result()));
    apply({spelling_.formula, sources[0], sources[1], numbers[2], result.as<float>()});
  }

 private:
  static float number_in(const Array& single) {
    return single.number != nullptr ? ir::number_as<float>(*single.number) : *single.as<float>();
  }

  [[nodiscard]] bool repeats(const Arrays& operands, std::size_t place) const {
    const ir::Type& type = call_.operands[place].type;
    return type.elements() == 1 ||
           (!operands[place].strides.empty() && is_uniform(operands[place], type.shape));
  }

  [[nodiscard]] bool is_flat(const Arrays& operands, std::size_t place) const {
    return operands[place].strides.empty() && call_.operands[place].type.elements() == count_;
  }

  void spread(Array& operand, const ir::Type& type) const {
    const ir::Type& whole = call_.result();
    operand.strides = simplified(whole.shape, broadcast_strides(operand, type.shape, whole.shape));
    arrange(operand, whole);
  }

  /// Part of a larger block would keep all of that alive.
  [[nodiscard]] bool may_overwrite(const Array& operand) const {
    return operand.memory && operand.memory.nbytes() == count_ * sizeof(float) &&
           claim(operand, call_.result());
  }

  void apply(const kernels::Elementwise& work) const {
    const auto loop = kernels::active_loops().apply;
    if (count_ <= kMostSmall) return loop(work, 0, count_);
    const bool is_long = work.formula == Formula::Tanh || work.formula == Formula::Sigmoid ||
                         work.formula == Formula::Exp;
    // With equal shares, each thread tends to read what it wrote in the op before.
    const std::int64_t shares = std::clamp<std::int64_t>(
        count_ / (is_long ? kMostSmall : 2 * kMostSmall), 1, at::get_num_threads());
    constexpr std::int64_t kLine = 16;
    for_each_chunk(count_, kernels::round_up(kernels::divide_up(count_, shares), kLine),
                   [&](std::int64_t begin, std::int64_t end) { loop(work, begin, end); });
  }

  const ops::Call& call_;
  Spelling spelling_;
  std::int64_t count_;
  float threshold_;
  Step::Run otherwise_;
};

}  // namespace

Step formula_step(const ops::Call& call) {
  const ir::Type& type = call.result();
  const auto fits = [](const ops::Operand& operand) {
    return operand.is_scalar || operand.type.dtype == ir::DType::F32;
  };
  if (type.dtype != ir::DType::F32 || type.elements() == 0 ||
      !std::ranges::all_of(call.operands, fits))
    return {};
  const std::optional<Spelling> spelling = spelling_of(call);
  if (!spelling) return {};
  if (type.elements() <= kMostSmall)
    return {FormulaRun(call, *spelling, nullptr), Step::Kind::Small};
  Step step = original_step(call);
  if (step.run) step.run = FormulaRun(call, *spelling, step.run);
  return step;
}

}  // namespace wholeop::interpreter

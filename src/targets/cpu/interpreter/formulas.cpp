// The usual elementwise float32 ops, by loops that cost less to start than ATen's.
#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <string_view>
#include <utility>

#include "ops/catalogue.h"
#include "targets/cpu/interpreter/step.h"
#include "targets/cpu/interpreter/sweep.h"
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

/// A square, and the first power that its gradient has.
std::optional<Spelling> power_spelling(const Array& exponent) {
  const double number = exponent.number != nullptr ? ir::number_as<double>(*exponent.number) : 0;
  if (number != 1 && number != 2) return std::nullopt;
  return Spelling{Formula::Product, {0, number == 1 ? 1U : 0U}};
}

std::optional<Spelling> spelling_of(const ops::Call& call) {
  static const auto& all = *new std::map<std::string_view, Spelling>{
      {"add", {Formula::Sum}},
      {"sub", {Formula::Sum, {0, 1}, -1}},
      {"rsub", {Formula::Sum, {1, 0}, -1}},
      {"mul", {Formula::Product}},
      {"div", {Formula::Quotient}},
      {"neg", {Formula::Negation, {0, 0}}},
      {"reciprocal", {Formula::Reciprocal, {0, 0}}},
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
  FormulaRun(const ops::Call& call, const Spelling& spelling)
      : call_(call),
        spelling_(spelling),
        count_(call.result().elements()),
        threshold_(
            call.attributes.empty() ? 0 : static_cast<float>(call.attributes[0].value.number())) {}

  /// For a small one.
  void operator()(Arrays& operands, Arrays& results, const Wishes& /*wishes*/) const {
    for (std::size_t place = 0; place < operands.size(); ++place) {
      if (!fits(operands, place))
        spread(operands[place], call_.operands[place].type, call_.result().shape);
    }
    kernels::active_loops().apply(
        work_for(operands, results, [&] { return allocate(call_.result()); }), 0, count_);
  }

  /// ATen takes a large one whose operands lie in another way, and computes only one element if all
  /// repeat.
  bool operator()(Arrays& operands, Arrays& results, Sweep& sweep) const {
    const auto [first, second] = spelling_.places;
    if (!fits(operands, first) || !fits(operands, second) ||
        (repeats(operands, first) && repeats(operands, second)))
      return false;
    sweep.make_room(count_);
    sweep.add(work_for(operands, results, [&] { return sweep.memory_for(call_.result()); }));
    return true;
  }

 private:
  static float number_in(const Array& single) {
    return single.number != nullptr ? ir::number_as<float>(*single.number) : *single.as<float>();
  }

  [[nodiscard]] bool repeats(const Arrays& operands, std::size_t place) const {
    const ir::Type& type = call_.operands[place].type;
    return type.elements() == 1 || is_uniform(operands[place], type.shape);
  }

  [[nodiscard]] bool fits(const Arrays& operands, std::size_t place) const {
    return (operands[place].strides.empty() && call_.operands[place].type.elements() == count_) ||
           repeats(operands, place);
  }

  /// Adds the result too, in the memory of an operand if nothing else needs that.
  kernels::Elementwise work_for(const Arrays& operands, Arrays& results,
                                const auto& new_memory) const {
    const Array* free = nullptr;
    const auto source = [&](std::size_t place) -> kernels::Elementwise::Operand {
      const Array& operand = operands[place];
      if (repeats(operands, place)) return {nullptr, number_in(operand)};
      if (free == nullptr && claim_whole(operand, call_.result())) free = &operand;
      return {operand.as<float>(), 0};
    };
    kernels::Elementwise work{
        spelling_.formula, source(spelling_.places[0]), source(spelling_.places[1]),
        operands.size() > 2 ? spelling_.sign * number_in(operands[2]) : threshold_};
    work.result = results.emplace_back(free != nullptr ? *free : new_memory()).template as<float>();
    return work;
  }

  const ops::Call& call_;
  Spelling spelling_;
  std::int64_t count_;
  float threshold_;
};

/// The exponent may change from run to run.
Step power_step(const ops::Call& call) {
  Step step = original_step(call);
  if (!step.run) return {};
  if (call.result().elements() > kMostSmall) {
    step.defer = [&call](Arrays& operands, Arrays& results, Sweep& sweep) {
      const std::optional<Spelling> spelling = power_spelling(operands[1]);
      return spelling && FormulaRun(call, *spelling)(operands, results, sweep);
    };
    return step;
  }
  step.run = [&call, otherwise = step.run](Arrays& operands, Arrays& results,
                                           const Wishes& wishes) {
    const std::optional<Spelling> spelling = power_spelling(operands[1]);
    spelling ? FormulaRun(call, *spelling)(operands, results, wishes)
             : otherwise(operands, results, wishes);
  };
  return step;
}

}  // namespace

Step formula_step(const ops::Call& call) {
  const ir::Type& type = call.result();
  const auto fits = [](const ops::Operand& operand) {
    return operand.is_scalar || operand.type.dtype == ir::DType::F32;
  };
  if (type.dtype != ir::DType::F32 || type.elements() == 0 ||
      !std::ranges::all_of(call.operands, fits))
    return {};
  if (call.entry->name == "pow") return power_step(call);
  const std::optional<Spelling> spelling = spelling_of(call);
  if (!spelling) return {};
  if (type.elements() <= kMostSmall) return {FormulaRun(call, *spelling), Step::Kind::Small};
  Step step = original_step(call);
  step.defer = FormulaRun(call, *spelling);
  return step;
}

}  // namespace wholeop::interpreter

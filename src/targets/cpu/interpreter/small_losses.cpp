// Losses of single elements that ATen is slow at: those of a regression, for a batch so small that
// its two or three ops take longer to set up than to run, and the binary cross entropy.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <string>

#include "ops/catalogue.h"
#include "targets/cpu/interpreter/step.h"
#include "targets/cpu/kernels/loops.h"
#include "targets/cpu/kernels/variants.h"

namespace wholeop::interpreter {
namespace {

constexpr std::int64_t kLargestLoss = 2048;

/// Of the error, and of the point where the loss becomes linear.
using OfError = float (*)(float error, float bend);

struct Loss {
  const char* name;
  const char* bend;
  OfError value;
  /// Divided by `steepness`, so that it cannot overflow before a mean has shrunk it.
  OfError slope;
  double steepness = 1;
};

constexpr std::array<Loss, 3> kLosses{{
    {"mse_loss", "", [](float e, float) { return e * e; }, [](float e, float) { return e; }, 2},
    {"smooth_l1_loss", "beta",
     [](float e, float b) { return std::abs(e) < b ? 0.5F * e * e / b : std::abs(e) - 0.5F * b; },
     [](float e, float b) { return std::abs(e) >= b ? std::copysign(1.0F, e) : e / b; }},
    {"huber_loss", "delta",
     [](float e, float d) { return std::abs(e) < d ? 0.5F * e * e : d * (std::abs(e) - 0.5F * d); },
     [](float e, float d) { return std::clamp(e, -d, d); }},
}};

Step step_for(const ops::Call& call, const Loss& loss, bool is_gradient) {
  const ir::Type& type = call.type("self");
  const auto& reduction = get(call.attributes, "reduction").as<std::string>();
  const ir::Type losses{ir::DType::F32, reduction == "none" ? type.shape : ir::Shape()};
  const ir::Attribute* const given = ir::find(call.attributes, loss.bend);
  const auto bend = static_cast<float>(given != nullptr ? given->number() : 1);
  if (type.dtype != ir::DType::F32 || type.elements() == 0 || type.elements() > kLargestLoss ||
      call.type("target") != type || !std::isgreater(bend, 0.0F) ||
      (is_gradient ? call.type("grad_output") : call.result()) != losses)
    return {};
  const std::int64_t count = type.elements();
  const double divisor = reduction == "mean" ? static_cast<double>(count) : 1;
  const bool is_reduced = reduction != "none";
  const auto run = [=, &call, &loss](Arrays& operands, Arrays& results, const Wishes&) {
    for (size_t i = 0; i < operands.size(); ++i) arrange(operands[i], call.operands[i].type);
    const float* const x = operands[operands.size() - 2].as<float>();
    const float* const target = operands.back().as<float>();
    auto* const result = results.emplace_back(allocate(call.result())).as<float>();
    const auto share = static_cast<float>(loss.steepness / divisor);
    double total = 0;
    for (std::int64_t i = 0; i < count; ++i) {
      const float each = (is_gradient ? loss.slope : loss.value)(x[i] - target[i], bend);
      total += each;
      if (is_gradient) result[i] = share * each * operands[0].as<float>()[is_reduced ? 0 : i];
      if (!is_gradient && !is_reduced) result[i] = each;
    }
    // Eager's sum may overflow before it is divided.
    if (!is_gradient && is_reduced)
      *result = static_cast<float>(total) / static_cast<float>(divisor);
  };
  return {.run = run, .kind = Step::Kind::Small};
}

/// ATen takes the logarithms one by one.
Step binary_cross_entropy(const ops::Call& call) {
  const ir::Type& type = call.type("self");
  if (type.dtype != ir::DType::F32 || type.elements() == 0 || call.operands.size() != 2 ||
      call.type("target") != type)
    return {};
  const auto run = [&type, &reduction = get(call.attributes, "reduction").as<std::string>()](
                       Arrays& operands, Arrays& results, const Wishes&) {
    for (Array& operand : operands) arrange(operand, type);
    Array& losses = results.emplace_back(allocate(type));
    const kernels::Elementwise work{kernels::Formula::BinaryCrossEntropy,
                                    {operands[0].as<float>()},
                                    {operands[1].as<float>()},
                                    0,
                                    losses.as<float>()};
    constexpr std::int64_t kShare = 32768;
    for_each_chunk(type.elements(), kShare, [&](std::int64_t begin, std::int64_t end) {
      kernels::active_loops().apply(work, begin, end);
    });
    if (reduction == "none") return;
    const at::Tensor all = tensor_of(losses, type);
    losses = array_of(reduction == "mean" ? all.mean() : all.sum());
  };
  return {.run = run, .kind = Step::Kind::Aten};
}

}  // namespace

Step small_loss_step(const ops::Call& call) {
  const std::string& name = call.entry->name;
  if (name == "binary_cross_entropy") return binary_cross_entropy(call);
  for (const Loss& loss : kLosses) {
    if (name == loss.name || name == loss.name + std::string("_backward"))
      return step_for(call, loss, name != loss.name);
  }
  return {};
}

}  // namespace wholeop::interpreter

// The AdamW update of one parameter, in place and in one pass. The operations and their order are
// those of torch.optim.AdamW.

#include <cmath>

#include "kernels/definition.h"
#include "kernels/planning.h"
#include "kernels/simd/loops.h"

namespace wholeop::kernels {
namespace {

ir::KernelPlan plan(const ir::Signature& signature) {
  const ir::Type tensor = float32_like_first(signature);
  std::vector<ir::Type> operands(4, tensor);
  operands.insert(operands.end(), 6, ir::Type{ir::DType::F64, {}});
  if (auto declined = mismatch(signature, operands, {tensor, tensor, tensor})) return *declined;
  return ir::KernelCall{
      .config = {{"elements", tensor.elements()}},
      .aliases = {
          {.result = 0, .operand = 0}, {.result = 1, .operand = 2}, {.result = 2, .operand = 3}}};
}

void adamw(const Call& call) {
  const double learning_rate = *call.operand<double>(4);
  const double beta1 = *call.operand<double>(5);
  const double beta2 = *call.operand<double>(6);
  const double weight_decay = *call.operand<double>(8);
  const double step = *call.operand<double>(9);
  const auto epsilon = static_cast<float>(*call.operand<double>(7));
  const auto decay = static_cast<float>(1 - learning_rate * weight_decay);
  const auto gradient_share = static_cast<float>(1 - beta1);
  const auto square_kept = static_cast<float>(beta2);
  const auto square_share = static_cast<float>(1 - beta2);
  const auto step_size = static_cast<float>(learning_rate / (1 - std::pow(beta1, step)));
  const auto correction = static_cast<float>(std::sqrt(1 - std::pow(beta2, step)));
  // ATen interpolates from the nearer end, so that both ends are exact.
  const bool from_average = std::abs(gradient_share) < 0.5F;
  const float distance = from_average ? gradient_share : gradient_share - 1;

  const float* parameters = call.operand(0);
  const float* gradients = call.operand(1);
  const float* averages = call.operand(2);
  const float* squares = call.operand(3);
  float* new_parameters = call.result(0);
  float* new_averages = call.result(1);
  float* new_squares = call.result(2);
  call.parallel_for(call.integer("elements"), grain_for(1), [&](auto begin, auto end) {
    simd::for_each(begin, end, [=](auto at) {
      const auto gradient = at.load(gradients);
      const auto previous = at.load(averages);
      const auto average =
          multiply_add(gradient - previous, distance, from_average ? previous : gradient);
      const auto square = at.load(squares) * square_kept + square_share * gradient * gradient;
      const auto change = step_size * average / (sqrt(square) / correction + epsilon);
      at.store(new_parameters, at.load(parameters) * decay - change);
      at.store(new_averages, average);
      at.store(new_squares, square);
    });
  });
}

const Registration kUpdate("adamw", {.version = 1, .plan = plan, .run = adamw});

}  // namespace
}  // namespace wholeop::kernels

// GELU and its gradient. Both modes are x * gate(x), where gate(-x) = 1 - gate(x). Computing the
// small side of the gate directly avoids the cancellation in 1 + erf and 1 + tanh.

#include <numbers>

#include "kernels/definition.h"
#include "kernels/planning.h"
#include "kernels/simd/loops.h"
#include "kernels/simd/math.h"

namespace wholeop::kernels {
namespace {

constexpr auto kInverseRootTwoPi =
    static_cast<float>(std::numbers::inv_sqrtpi / std::numbers::sqrt2);

/// The gate is the normal distribution function.
struct Exact {
  static auto bell(const auto& x) { return simd::exp_bounded(x * -0.5F * x); }

  /// The tail beyond |x|, over the bell curve, is smooth in t. The polynomial is a minimax fit that
  /// gives the tail with a relative error under 1.2e-7 (1 + x^2).
  static auto gate(const auto& x, const auto& bell) {
    const auto t = 1.0F / multiply_add(abs(x), 0.34F, 1.0F);
    const auto tail = bell * t *
                      simd::polynomial(t, 0.135993399F, 0.130131329F, 0.154725241F, -0.0263171281F,
                                       0.258518926F, -0.196961516F, 0.0439096949F);
    return where_negative(x, tail, 1.0F - tail);
  }

  static auto value(const auto& x) { return x * gate(x, bell(x)); }

  static auto slope(const auto& x) {
    const auto height = bell(x);
    return multiply_add(x * kInverseRootTwoPi, height, gate(x, height));
  }
};

/// The gate (1 + tanh u) / 2 is the logistic function of 2u = x (kLinear + kCubic x^2).
struct Tanh {
  static constexpr float kLinear = 4 * kInverseRootTwoPi;
  static constexpr float kCubic = kLinear * 0.044715F;

  static auto value(const auto& x) {
    return x / (1.0F + simd::exp(x * multiply_add(x * x, -kCubic, -kLinear)));
  }

  static auto slope(const auto& x) {
    const auto square = x * x;
    const auto odds = simd::exp_bounded(abs(x) * multiply_add(square, -kCubic, -kLinear));
    const auto high = 1.0F / (1.0F + odds);
    const auto low = odds * high;
    return multiply_add(x * low * high, multiply_add(square, 3 * kCubic, kLinear),
                        where_negative(x, low, high));
  }
};

template <int Operands>
ir::KernelPlan plan(const ir::Signature& signature) {
  const ir::Type type = float32_like_first(signature);
  if (auto declined = mismatch(signature, std::vector(Operands, type), {type})) return *declined;
  const auto& mode = ir::get(signature.attributes, "approximate").as<std::string>();
  if (mode != "none" && mode != "tanh") {
    return ir::Declined{"approximate must be none or tanh, got " + mode};
  }
  return ir::KernelCall{.config = {{"elements", type.elements()}, {"tanh", mode == "tanh"}}};
}

/// Stores `formula(mode, at)` at every position of the result.
void fill_result(const Call& call, auto formula) {
  float* result = call.result(0);
  const auto fill = [&](auto mode) {
    call.parallel_for(call.integer("elements"), grain_for(1), [&](auto begin, auto end) {
      simd::for_each(begin, end, [=](auto at) { at.store(result, formula(mode, at)); });
    });
  };
  call.flag("tanh") ? fill(Tanh{}) : fill(Exact{});
}

void gelu(const Call& call) {
  const float* input = call.operand(0);
  fill_result(call, [=](auto mode, auto at) { return mode.value(at.load(input)); });
}

void gelu_backward(const Call& call) {
  const float* gradient = call.operand(0);
  const float* input = call.operand(1);
  fill_result(call,
              [=](auto mode, auto at) { return mode.slope(at.load(input)) * at.load(gradient); });
}

const Registration kForward("gelu", {.version = 1, .plan = plan<1>, .run = gelu});
const Registration kBackward("gelu_backward",
                             {.version = 1, .plan = plan<2>, .run = gelu_backward});

}  // namespace
}  // namespace wholeop::kernels

// GELU, SiLU and their gradients.

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/simd/activations.h"
#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels {
namespace {

template <bool IsBackward>
void plan_silu(Plan& plan) {
  const ir::Shape shape = plan.floats(IsBackward ? "gradient" : "input");
  if (IsBackward) plan.floats("input", shape);
  plan.float_result("result", shape);
  plan.may_alias("result", IsBackward ? "gradient" : "input");
  plan.set("elements", ir::element_count(shape));
}

template <bool IsBackward>
void plan_gelu(Plan& plan) {
  plan_silu<IsBackward>(plan);
  const auto& mode = plan.attribute("approximate").as<std::string>();
  require(mode == "none" || mode == "tanh", "approximate must be none or tanh");
  plan.set("tanh", mode == "tanh");
}

template <typename Activation, bool IsBackward>
void apply(const Call& call) {
  const Input input = call.input("input");
  const Input gradient = call.input("gradient");
  const Output result = call.output("result");
  call.parallel_for(call.integer("elements"), grain_for(1), [=](auto begin, auto end) {
    simd::stream(begin, end, [=](auto at) {
      if constexpr (IsBackward) {
        at.store(result, Activation::slope(at.load(input)) * at.load(gradient));
      } else {
        at.store(result, Activation::value(at.load(input)));
      }
    });
  });
}

template <bool IsBackward>
void gelu(const Call& call) {
  call.flag("tanh") ? apply<simd::TanhGelu, IsBackward>(call)
                    : apply<simd::ExactGelu, IsBackward>(call);
}

const Registration kGelu("gelu", {.version = 1, .plan = plan_gelu<false>, .run = gelu<false>});
const Registration kGeluBackward("gelu_backward",
                                 {.version = 1, .plan = plan_gelu<true>, .run = gelu<true>});
const Registration kSilu("silu",
                         {.version = 1, .plan = plan_silu<false>, .run = apply<simd::Silu, false>});
const Registration kSiluBackward("silu_backward", {.version = 1,
                                                   .plan = plan_silu<true>,
                                                   .run = apply<simd::Silu, true>});

}  // namespace
}  // namespace wholeop::kernels

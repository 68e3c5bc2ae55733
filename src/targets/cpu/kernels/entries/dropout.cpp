// Dropout and its gradient, with the masks that the decomposition draws.

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/simd/loops.h"
#include "targets/cpu/kernels/simd/random.h"

namespace wholeop::kernels {
namespace {

namespace native = simd::native;

void plan_forward(Plan& plan) {
  const ir::Shape shape = plan.floats("input");
  for (const char* name : {"seed", "offset"}) plan.operand(name, {ir::DType::I64, {}});
  plan.float_result("output", shape);
  plan.result("mask", {ir::DType::Bool, shape});
  plan.may_alias("output", "input");
  const double p = plan.attribute("training").as<bool>() ? plan.attribute("p").number() : 0;
  require(p >= 0 && p <= 1, "p is not a probability");
  plan.set("p", p);
  plan.set("elements", ir::element_count(shape));
}

void dropout(const Call& call) {
  const simd::Dropout dropout(*call.operand<std::int64_t>("seed"),
                              *call.operand<std::int64_t>("offset"), call.real("p"));
  const Input input = call.input("input");
  const Output output = call.output("output");
  auto* mask = call.result<std::uint8_t>("mask");
  call.parallel_for(call.integer("elements"), 2 * grain_for(1), [=](auto begin, auto end) {
    simd::for_each(begin, end, [=](auto at) {
      const auto factors = decltype(at)::Value::generate([&](int part) {
        const native::Integers kept = dropout.keeps(at.place(part));
        native::narrow(mask + at.place(part), at.count, reinterpret_cast<native::Bits>(kept & 1));
        return dropout.factors(kept);
      });
      at.store(output, at.load(input) * factors);
    });
  });
}

void plan_backward(Plan& plan) {
  const ir::Shape shape = plan.floats("gradient");
  plan.operand("mask", {ir::DType::Bool, shape});
  plan.float_result("result", shape);
  plan.may_alias("result", "gradient");
  plan.pass("scale");
  plan.set("elements", ir::element_count(shape));
}

void dropout_backward(const Call& call) {
  const auto scale = static_cast<float>(call.real("scale"));
  const Input gradient = call.input("gradient");
  const auto* mask = call.operand<std::uint8_t>("mask");
  const Output result = call.output("result");
  call.parallel_for(call.integer("elements"), 2 * grain_for(1), [=](auto begin, auto end) {
    simd::for_each(begin, end, [=](auto at) {
      const auto kept = decltype(at)::Value::generate([&](int part) {
        return native::widen(mask + at.place(part), at.count) != 0 ? native::broadcast(1)
                                                                   : native::Floats{};
      });
      at.store(result, at.load(gradient) * kept * scale);
    });
  });
}

const Registration kForward("dropout", {.version = 2, .plan = plan_forward, .run = dropout});
const Registration kBackward("dropout_backward",
                             {.version = 1, .plan = plan_backward, .run = dropout_backward});

}  // namespace
}  // namespace wholeop::kernels

// SwiGLU and its gradients. The gate and the value may be halves of one tensor, and are read there.

#include "targets/cpu/kernels/entries/rows.h"
#include "targets/cpu/kernels/simd/activations.h"
#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels {
namespace {

void plan_forward(Plan& plan) {
  const ir::Shape shape = plan_shape(plan);
  for (const char* name : {"gate", "up"}) plan.strided_floats(name, shape, ends_contiguously);
  plan.strided_float_result("result", shape);
}

void forward(const Call& call) {
  const Input gate = call.input("gate");
  const Input up = call.input("up");
  const Output result = call.output("result");
  for_each_row(call, std::array{"gate", "up", "result"}, [=](auto width, const auto row) {
    simd::for_each(0, width, [=](auto at) {
      at.store(result + row[2], simd::Silu::value(at.load(gate + row[0])) * at.load(up + row[1]));
    });
  });
}

void plan_backward(Plan& plan) {
  const ir::Shape shape = plan_shape(plan);
  for (const char* name : {"gradient", "gate", "up"})
    plan.strided_floats(name, shape, ends_contiguously);
  for (const char* name : {"grad_gate", "grad_up"}) plan.strided_float_result(name, shape);
  plan.may_alias("grad_gate", "gate");
  plan.may_alias("grad_up", "up");
}

void backward(const Call& call) {
  const Input gradient = call.input("gradient");
  const Input gate = call.input("gate");
  const Input up = call.input("up");
  const Output gate_gradient = call.output("grad_gate");
  const Output up_gradient = call.output("grad_up");
  const std::array names{"gradient", "gate", "up", "grad_gate", "grad_up"};
  for_each_row(call, names, [=](auto width, const auto row) {
    simd::for_each(0, width, [=](auto at) {
      const auto upstream = at.load(gradient + row[0]);
      const auto [value, slope] = simd::Silu::value_and_slope(at.load(gate + row[1]));
      at.store(gate_gradient + row[3], upstream * at.load(up + row[2]) * slope);
      at.store(up_gradient + row[4], upstream * value);
    });
  });
}

const Registration kForward("swiglu", {.version = 1, .plan = plan_forward, .run = forward});
const Registration kBackward("swiglu_backward",
                             {.version = 1, .plan = plan_backward, .run = backward});

}  // namespace
}  // namespace wholeop::kernels

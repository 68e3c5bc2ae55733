// torch.optim's fused AdamW. Its other paths arrive as small ops, which a pass fuses.
#include <torch/library.h>

#include <algorithm>
#include <array>

#include "device/arguments.h"
#include "device/fallback.h"
#include "device/tensor.h"
#include "passes/fuse.h"
#include "trace/record.h"

namespace wholeop::device {
namespace {

trace::ValueRef as_double(const c10::IValue& value) {
  if (value.isTensor() && is_ours(value.toTensor())) {
    return trace::convert(read(value.toTensor().reshape({})), {ir::DType::F64, {}});
  }
  const double number = value.isTensor() ? value.toTensor().item<double>() : value.toDouble();
  return trace::scalar(number, ir::DType::F64, /*varies=*/true);
}

void fused_adamw(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const auto arguments = torch::jit::last(*stack, schema.arguments().size());
  const auto argument = [&](std::string_view name) -> const c10::IValue& {
    return arguments[std::ranges::find(schema.arguments(), name, &c10::Argument::name) -
                     schema.arguments().begin()];
  };
  const auto params = argument("self").toTensorVector();
  const std::array lists{params, argument("grads").toTensorVector(),
                         argument("exp_avgs").toTensorVector(),
                         argument("exp_avg_sqs").toTensorVector()};
  const auto steps = argument("state_steps").toListRef();
  const auto matches_params = [&](const std::vector<at::Tensor>& list) {
    return std::ranges::equal(list, params, [](const at::Tensor& a, const at::Tensor& b) {
      return a.is_floating_point() && type_of(a) == type_of(b);
    });
  };
  if (argument("amsgrad").toBool() || argument("maximize").toBool() ||
      holds_tensor(argument("grad_scale")) || holds_tensor(argument("found_inf")) ||
      steps.size() != params.size() || !std::ranges::all_of(lists, matches_params)) {
    fall_back(op, stack, "only plain AdamW is lowered with fused=True");
    return;
  }

  locked([&] {
    for (size_t i = 0; i < params.size(); ++i) {
      const ops::CallRef call = passes::adamw_call(type_of(params[i]));
      std::vector<trace::ValueRef> operands;
      operands.reserve(call->operands.size());
      for (const auto& list : lists) operands.push_back(read(list[i]));
      for (const char* name : {"lr", "beta1", "beta2", "eps", "weight_decay"}) {
        operands.push_back(as_double(argument(name)));
      }
      operands.push_back(as_double(steps[i]));
      const auto results = trace::record(call, std::move(operands));
      write(params[i], results[0]);
      write(lists[2][i], results[1]);
      write(lists[3][i], results[2]);
    }
  });
  torch::jit::drop(*stack, arguments.size());
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  for (const char* name : {"_fused_adamw_", "_fused_adamw_.tensor_lr"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&fused_adamw>());
  }
}

}  // namespace wholeop::device

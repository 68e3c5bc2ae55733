#include "targets/cuda/cudnn.h"

#include <limits>
#include <sstream>

#include "ops/formulas/blocks.h"

namespace wholeop::cuda {
namespace {

// Models make their tensors as [batch, length, heads, width]. cuDNN gets and gives them in that
// order, so that XLA can cancel the transposes.
Value by_position(Value x) { return transpose(x, {0, 2, 1, 3}); }
Dims positions_first() { return {3, 1, 2, 0}; }

/// XLA gives it its size once it has asked cuDNN.
ir::Type workspace() { return {DType::U8, {0}}; }

std::string quoted(const Dims& numbers) {
  std::string text;
  for (const std::int64_t each : numbers)
    text += (text.empty() ? "\"" : ", \"") + std::to_string(each) + '"';
  return '[' + text + ']';
}

/// One product. The right side has positions first, and the left does if it is no matrix of scores.
std::string product(const char* name, std::int64_t left, std::int64_t right) {
  const bool is_of_scores = right == 1;
  return std::string(R"(, ")") + name +
         R"(_dot_dimension_numbers": {"lhs_contracting_dimensions": )" + quoted({left}) +
         R"(, "rhs_contracting_dimensions": )" + quoted({right}) + R"(, "lhs_batch_dimensions": )" +
         quoted({0, is_of_scores ? 1 : 2}) + R"(, "rhs_batch_dimensions": )" + quoted({0, 2}) + '}';
}

/// XLA's CudnnfMHABackendConfig, as JSON.
std::string config_of(const FusedAttention& a, const std::string& products) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text.precision(std::numeric_limits<double>::max_digits10);
  text << R"({"cudnn_fmha_backend_config": {"algorithm": {"math_type": "TENSOR_OP_MATH", )"
       << R"("tuning_knobs": {"17": "1", "24": "0"}, "is_cudnn_frontend": true, )"
       << R"("workspace_size": "0"}, "is_flash_attention": true, "max_seg_per_batch": 1, )"
       << R"("dropout_rate": 0, "sliding_window_length": )" << a.window << R"(, "fmha_scale": )"
       << a.scale << R"(, "mask_type": ")" << (a.is_causal ? "CAUSAL" : "NO_MASK")
       << R"(", "intermediate_tensor_shape": {"element_type": ")"
       << (a.query.dtype() == DType::BF16 ? "BF16" : "F16") << R"(", "dimensions": )"
       << quoted({a.query.size(0), a.query.size(1), a.query.size(2), a.key.size(2)})
       << R"(, "layout": {"minor_to_major": )" << quoted({3, 2, 1, 0})
       << R"(}, "is_dynamic_dimension": [false, false, false, false]})" << products << "}}";
  return text.str();
}

std::string target_of(const FusedAttention& a) {
  return std::string("__cudnn$fmha") + (ops::is_given(a.bias) ? "ScaleBias" : "") + "Softmax";
}

}  // namespace

Values FusedAttention::forward() const {
  Values operands{by_position(query), by_position(key), by_position(value)};
  if (ops::is_given(bias)) operands.push_back(bias);
  const Shape rows = ir::pick(query.shape(), {0, 1, 2});
  const ir::Type output{query.dtype(), {rows[0], rows[1], rows[2], value.size(3)}};
  return custom_call(target_of(*this), operands, {output, {DType::F32, rows}, workspace()},
                     config_of(*this, product("bmm1", 3, 3) + product("bmm2", 3, 1)),
                     {positions_first()});
}

Values FusedAttention::backward(Value grad, Value output, Value logsumexp, bool learns_bias) const {
  Values operands{by_position(query), by_position(key), by_position(value), logsumexp,
                  by_position(grad)};
  if (ops::is_given(bias)) operands.push_back(bias);
  operands.push_back(by_position(output));
  std::vector<ir::Type> results{query.type(), key.type(), value.type()};
  if (learns_bias) results.push_back(bias.type());
  results.push_back(workspace());
  const std::string products = product("bmm1_grad_gemm1", 2, 1) + product("bmm1_grad_gemm2", 3, 1) +
                               product("bmm2_grad_gemm1", 2, 1) + product("bmm2_grad_gemm2", 3, 3);
  return custom_call(target_of(*this) + "Backward", operands, results, config_of(*this, products),
                     std::vector(3, positions_first()));
}

}  // namespace wholeop::cuda

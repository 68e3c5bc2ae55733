// Attention as cuDNN's fused calls, for half types with no mask but a causal one or its window.
#include <algorithm>
#include <limits>
#include <sstream>

#include "targets/cuda/attention/calls.h"
#include "targets/cuda/custom_call.h"

namespace wholeop::cuda {
namespace {

bool has_any(const ops::Call& call, std::initializer_list<const char*> names) {
  return std::ranges::any_of(names, [&](const char* name) {
    return call.find(name) || find(call.attributes, name) != nullptr;
  });
}

/// Whether all that it hides is the keys after each query's own, and those long before.
bool is_at_most_causal(const ops::Call& call) {
  if (has_any(call, {"attn_mask", "hidden", "key_segments", "key_mask", "query_positions",
                     "key_positions", "mask_value"}))
    return false;
  const ir::Attribute* const left = find(call.attributes, "window_left");
  const ir::Attribute* const right = find(call.attributes, "window_right");
  if (right == nullptr) return left == nullptr;
  return right->number() == 0 && (left == nullptr || left->number() >= 0) &&
         call.type("query").shape[2] == call.type("key").shape[2];
}

std::string_view objection(const ops::Call& call) {
  if (const std::string_view reason = objection_to_shapes(call); !reason.empty()) return reason;
  const auto fits = [&](const char* name) { return call.type(name).shape[3] % 8 == 0; };
  // Its dropout would draw other numbers than the decomposition's.
  const bool is_plain = is_half(call.type("query").dtype) && fits("query") && fits("value") &&
                        get(call.attributes, "dropout_p").number() == 0 &&
                        !has_any(call, {"softcap", "sinks"}) && is_at_most_causal(call);
  return is_plain ? "" : "cuDNN takes only plain or causal attention, in bfloat16 or float16";
}

/// The layout of a result that `by_position` makes row-major.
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
std::string config_of(ops::Context& op, const std::string& products) {
  const Value query = op.raw("query");
  // A query sees this many keys, up to its own. Zero is no limit.
  const std::int64_t window = op.has("window_left") ? op.integer("window_left") + 1 : 0;
  const bool is_causal = op.flag("is_causal") || op.has("window_right");
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text.precision(std::numeric_limits<double>::max_digits10);
  text << R"({"cudnn_fmha_backend_config": {"algorithm": {"math_type": "TENSOR_OP_MATH", )"
       << R"("tuning_knobs": {"17": "1", "24": "0"}, "is_cudnn_frontend": true, )"
       << R"("workspace_size": "0"}, "is_flash_attention": true, "max_seg_per_batch": 1, )"
       << R"("dropout_rate": 0, "sliding_window_length": )" << window << R"(, "fmha_scale": )"
       << op.number("scale") << R"(, "mask_type": ")" << (is_causal ? "CAUSAL" : "NO_MASK")
       << R"(", "intermediate_tensor_shape": {"element_type": ")"
       << (query.dtype() == DType::BF16 ? "BF16" : "F16") << R"(", "dimensions": )"
       << quoted({query.size(0), query.size(1), query.size(2), op.raw("key").size(2)})
       << R"(, "layout": {"minor_to_major": )" << quoted({3, 2, 1, 0})
       << R"(}, "is_dynamic_dimension": [false, false, false, false]})" << products << "}}";
  return text.str();
}

Values inputs_of(ops::Context& op) {
  return {by_position(op.raw("query")), by_position(op.raw("key")), by_position(op.raw("value"))};
}

Values forward(ops::Context& op, const ir::Signature& /*signature*/) {
  ir::Type output = op.raw("query").type();
  const ir::Type logsumexp{DType::F32, ir::pick(output.shape, {0, 1, 2})};
  output.shape[3] = op.raw("value").size(3);
  return custom_call("__cudnn$fmhaSoftmax", inputs_of(op), {output, logsumexp, workspace()},
                     config_of(op, product("bmm1", 3, 3) + product("bmm2", 3, 1)),
                     {positions_first()});
}

Values backward(ops::Context& op, const ir::Signature& /*signature*/) {
  Values operands = inputs_of(op);
  operands.insert(operands.end(), {op.raw("logsumexp"), by_position(op.raw("grad_output")),
                                   by_position(op.raw("output"))});
  const std::string products = product("bmm1_grad_gemm1", 2, 1) + product("bmm1_grad_gemm2", 3, 1) +
                               product("bmm2_grad_gemm1", 2, 1) + product("bmm2_grad_gemm2", 3, 3);
  return custom_call(
      "__cudnn$fmhaSoftmaxBackward", operands,
      {op.raw("query").type(), op.raw("key").type(), op.raw("value").type(), workspace()},
      config_of(op, products), std::vector(3, positions_first()));
}

}  // namespace

const Definition kCudnnAttention{objection, forward, sample_attention};
const Definition kCudnnAttentionBackward{objection, backward, sample_attention};

}  // namespace wholeop::cuda

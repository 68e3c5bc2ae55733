// A linear layer whose logits exist only a block of rows at a time.
//
// Its products, and their gradient, are rounded to the input's type, as between separate ops. The
// logits are `scale * products`, or `softcap * tanh(that / softcap)`.
#pragma once

#include <algorithm>
#include <string>

#include "ops/formulas/blocks.h"

namespace wholeop::ops {

class LinearHead {
 public:
  /// The bias may be absent. The names of the attributes start with `prefix`.
  LinearHead(Context& op, const std::string& prefix, Value input, Value weight, Value bias)
      : op_(op), input_(input), weight_(weight) {
    const Value products = dot(input, 1, weight, 1);
    logits = wide(convert(is_given(bias) ? products + wide(bias) : products, input.dtype()));
    if (op.has(prefix + "scale")) logits = logits * op.number(prefix + "scale");
    if (!op.has(prefix + "softcap")) return;
    squashed_ = tanh(logits / op.number(prefix + "softcap"));
    logits = squashed_ * op.number(prefix + "softcap");
  }

  /// Adds the input's gradient to the rows, and the weight's and the bias's to the sums.
  void add_gradients(Value of_logits, BlockResults& results) const {
    if (op_.has("scale")) of_logits = of_logits * op_.number("scale");
    if (is_given(squashed_)) of_logits = of_logits * (1 - squashed_ * squashed_);
    const Value grad = convert(of_logits, input_.dtype());
    results.rows.push_back(
        op_.gives("grad_input") ? convert(dot(grad, 1, weight_, 0), input_.dtype()) : Value());
    results.sums = {op_.gives("grad_weight") ? dot(grad, 0, input_, 0) : Value(),
                    op_.gives("grad_bias") ? sum(wide(grad), {0}) : Value()};
  }

  static bool is_differentiated(Context& op) {
    return op.gives("grad_input") || op.gives("grad_weight") || op.gives("grad_bias");
  }

  /// Each block adds to the weight's whole gradient, so with fewer rows than the weight has columns
  /// that would take longer than the products. Few classes need no blocks.
  static std::int64_t rows_at_once(Value weight) {
    constexpr std::int64_t kFewestRows = 1024;
    constexpr std::int64_t kFewestLogits = 4L * 1024 * 1024;
    const ir::Mesh* const mesh = weight.builder->mesh();
    return std::max({kFewestRows, weight.size(1), kFewestLogits / (weight.size(0) + 1)}) *
           (mesh != nullptr ? ir::element_count(mesh->sizes) : 1);
  }

  Value logits;

 private:
  Context& op_;
  Value input_;
  Value weight_;
  Value squashed_;
};

}  // namespace wholeop::ops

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
  /// The weight is `aligned`, and the bias may be absent. The names of the attributes start with
  /// `prefix`.
  LinearHead(Context& op, const std::string& prefix, Value input, Value weight, Value bias)
      : op_(op), input_(input), weight_(weight) {
    const std::int64_t classes = op.call().type(prefix + "weight").shape.at(0);
    const Value products = narrow(dot(input, 1, weight, 1), 1, 0, classes);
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
    const Value filled = pad(grad, 0, {0, 0}, {0, weight_.size(0) - grad.size(1)}, {0, 0});
    results.rows.push_back(
        op_.gives("grad_input") ? convert(dot(filled, 1, weight_, 0), input_.dtype()) : Value());
    results.sums = {op_.gives("grad_weight") ? dot(filled, 0, input_, 0) : Value(),
                    op_.gives("grad_bias") ? sum(wide(grad), {0}) : Value()};
  }

  /// With rows of zeros, if need be. A matrix unit is several times slower where the rows of the
  /// logits do not start at multiples of 16 bytes. Filling up a split weight would move its parts.
  static Value aligned(Value weight) {
    constexpr std::int64_t kFewestClasses = 1024;
    constexpr std::int64_t kMultiple = 64;
    const std::int64_t classes = weight.size(0);
    if (!is_half(weight.dtype()) || classes % 8 == 0 || classes < kFewestClasses ||
        weight.builder->mesh() != nullptr)
      return weight;
    return pad(weight, 0, {0, 0}, {kMultiple - classes % kMultiple, 0}, {0, 0});
  }

  /// The sum of the blocks' gradients, without those rows. It may be absent.
  static Value unaligned(Value gradient, Value weight) {
    return is_given(gradient) ? narrow(gradient, 0, 0, weight.size(0)) : gradient;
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

#include "ops/formulas/experts.h"

#include <string>

#include "ir/control.h"
#include "ops/formulas/activations.h"
#include "ops/formulas/blocks.h"
#include "ops/formulas/lookup.h"

namespace wholeop::ops {
namespace {

/// A slot is one choice of one token. A row is a slot in the order of the experts.
class Routing {
 public:
  explicit Routing(Context& op) : op_(op), slots_(op.raw("indices").shape()) {
    const Value given = as_vector(op.raw("indices"));
    const Value count = scalar_like(given, op.raw("up_weight").size(0));
    const Value places = places_along(given, 0);
    const Values sorted = ir::sort({select((given >= 0) & (given < count), given, count), places},
                                   0, [](const Values& a, const Values& b) { return a[0] < b[0]; });
    experts_ = sorted[0];
    order_ = sorted[1];
    is_routed_ = unsqueezed(experts_ < count, 1);
    rows_ = scatter(places, {0}, {order_}, places);
    const Value each = iota(op.builder(), {given.dtype(), {op.raw("up_weight").size(0), 1}}, 0);
    offsets = sum(convert(given <= each, DType::I32), {1});
  }

  [[nodiscard]] Value of_tokens(Value x) const {
    return gather(x, {0}, {order_ / scalar_like(order_, slots_[1])});
  }
  /// From [tokens, choices, ...] to rows.
  [[nodiscard]] Value of_slots(Value x) const {
    const std::int64_t count = order_.size(0);
    return gather(reshape(x, {count, x.elements() / count}), {0}, {order_});
  }
  /// The inverse, with zeros for a slot that has no expert.
  [[nodiscard]] Value to_slots(Value rows) const {
    return reshape(gather(select(is_routed_, rows, 0), {0}, {rows_}),
                   {slots_[0], slots_[1], rows.size(1)});
  }

  [[nodiscard]] Value bias(const char* name) const {
    return wide(gather(op_.raw(name), {0}, {experts_}));
  }
  [[nodiscard]] Value biased(Value rows, const char* name) const {
    return op_.has(name) ? wide(rows) + bias(name) : wide(rows);
  }
  /// The sum of each expert's rows.
  [[nodiscard]] Value sums(Value rows) const {
    const Value zeros =
        constant(op_.builder(), {rows.dtype(), {offsets.size(0), rows.size(1)}}, 0.0);
    return scatter(zeros, {0}, {experts_}, rows, "add");
  }

  Value offsets;

 private:
  Context& op_;
  Shape slots_;
  Value experts_;
  Value order_;
  Value rows_;
  Value is_routed_;
};

/// What lies between an expert's two products.
class Gate {
 public:
  Gate(Context& op, Value projected)
      : is_interleaved_(op.has("interleaved") && op.flag("interleaved")) {
    const std::int64_t width = op.raw("down_weight").size(2);
    Value halves = wide(projected);
    if (is_interleaved_) halves = regrouped(halves, width, 2);
    const auto limited = [&](const Activated& x, const char* name) -> Activated {
      if (!op.has(name)) return x;
      return {minimum(x.value, op.number(name)), select(x.value <= op.number(name), x.slope, 0)};
    };
    const Value gate = narrow(halves, 1, 0, width);
    const Activated given = limited({gate, scalar_like(gate, 1.0)}, "gate_limit");
    const bool is_sharp = op.has("sharpness");
    gate_ = activate(op.text("activation"),
                     is_sharp ? given.value * op.number("sharpness") : given.value);
    if (is_sharp) gate_.value = gate_.value / op.number("sharpness");
    if (op.has("gate_limit")) gate_.slope = gate_.slope * given.slope;
    gate_ = limited(gate_, "activation_limit");
    if (!op.flag("gated")) return;
    up_ = narrow(halves, 1, width, width);
    if (op.has("up_limit")) {
      const double limit = op.number("up_limit");
      is_up_free_ = abs(up_) <= limit;
      up_ = minimum(maximum(up_, -limit), limit);
    }
    if (op.has("up_offset")) up_ = up_ + op.number("up_offset");
  }

  [[nodiscard]] Value value() const { return is_given(up_) ? gate_.value * up_ : gate_.value; }
  [[nodiscard]] Value backward(Value grad) const {
    if (!is_given(up_)) return grad * gate_.slope;
    Value of_up = grad * gate_.value;
    if (is_given(is_up_free_)) of_up = select(is_up_free_, of_up, 0);
    const Value halves = ir::concatenate({grad * up_ * gate_.slope, of_up}, 1);
    return is_interleaved_ ? regrouped(halves, 2, grad.size(1)) : halves;
  }

 private:
  /// Transposes each row, seen as a matrix.
  static Value regrouped(Value rows, std::int64_t height, std::int64_t width) {
    return reshape(transpose(reshape(rows, {rows.size(0), height, width}), {0, 2, 1}),
                   rows.shape());
  }

  bool is_interleaved_;
  Activated gate_;
  Value up_;
  Value is_up_free_;
};

}  // namespace

Values experts(Context& op, const GroupedProducts& products) {
  const Routing routing(op);
  const DType dtype = op.raw("input").dtype();
  const auto linear = [&](Value rows, const std::string& name) {
    const Value weight = op.raw(name + "_weight");
    return routing.biased(products.by_rows(routing.offsets, rows, weight, true),
                          (name + "_bias").c_str());
  };
  const Value projected = convert(linear(routing.of_tokens(op.raw("input")), "up"), dtype);
  const Value each = routing.to_slots(linear(convert(Gate(op, projected).value(), dtype), "down"));
  return {sum(each * unsqueezed(op.tensor("weights"), 2), {1}), routing.to_slots(projected)};
}

Values experts_backward(Context& op, const GroupedProducts& products) {
  op.ignore({"up_bias"});
  const Routing routing(op);
  const Value offsets = routing.offsets;
  const DType dtype = op.raw("input").dtype();
  const Gate gate(op, routing.of_slots(op.raw("workspace")));
  const Value weights = routing.of_slots(op.tensor("weights"));
  const Value grad = routing.of_tokens(op.raw("grad_output"));
  const Value unweighted = wide(products.by_rows(offsets, grad, op.raw("down_weight"), false));
  Value grad_weights = sum(unweighted * gate.value(), {1}, true);
  if (op.has("down_bias"))
    grad_weights = grad_weights + sum(wide(grad) * routing.bias("down_bias"), {1}, true);
  const Value grad_up = convert(gate.backward(unweighted * weights), dtype);
  const Value grad_rows = products.by_rows(offsets, grad_up, op.raw("up_weight"), false);
  return {sum(routing.to_slots(wide(grad_rows)), {1}),
          routing.to_slots(grad_weights),
          products.by_terms(offsets, grad_up, routing.of_tokens(op.raw("input"))),
          routing.sums(wide(grad_up)),
          products.by_terms(offsets, grad, convert(gate.value() * weights, dtype)),
          routing.sums(wide(grad) * weights)};
}

}  // namespace wholeop::ops

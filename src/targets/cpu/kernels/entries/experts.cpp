// A mixture of experts. Each expert gathers its tokens and takes them through both of its layers
// while they are in the cache. A slot is one choice of one token.

#include <vector>

#include "targets/cpu/kernels/entries/expert_gate.h"
#include "targets/cpu/kernels/matrix/product.h"

namespace wholeop::kernels {
namespace {

using matrix::Matrix;
using matrix::Product;

struct Shapes {
  ir::Shape input;
  ir::Shape slots;
  ir::Shape up;
  ir::Shape down;

  [[nodiscard]] ir::Shape workspace() const { return {slots[0], slots[1], up[1]}; }
};

Shapes plan_operands(Plan& plan) {
  Shapes shapes{plan.floats("input"), plan.next_operand().shape, plan.next_operand(2).shape};
  require(shapes.input.size() == 2 && shapes.slots.size() == 2 && shapes.up.size() == 3 &&
              shapes.slots[0] == shapes.input[0] && shapes.up[2] == shapes.input[1],
          "the shapes are not those of a mixture of experts");
  const std::int64_t halves = plan.attribute("gated").as<bool>() ? 2 : 1;
  require(shapes.up[1] % halves == 0, "a gated expert needs two halves");
  shapes.down = {shapes.up[0], shapes.up[2], shapes.up[1] / halves};
  plan.operand("indices", {ir::DType::I64, shapes.slots});
  plan.floats("weights", shapes.slots);
  plan.strided_floats("up_weight", shapes.up, matrix::has_unit_stride);
  plan.optional_floats("up_bias", {shapes.up[0], shapes.up[1]});
  plan.strided_floats("down_weight", shapes.down, matrix::has_unit_stride);
  plan.optional_floats("down_bias", {shapes.down[0], shapes.down[1]});
  plan.set("sizes", ir::dense_array({shapes.slots[0], shapes.slots[1], shapes.up[0], shapes.up[2],
                                     shapes.up[1], shapes.down[2]}));
  ExpertGate::plan(plan);
  plan.reserve_scratch(ir::element_count(shapes.slots) * shapes.input[1]);
  return shapes;
}

void plan_forward(Plan& plan) {
  const Shapes shapes = plan_operands(plan);
  plan.float_result("output", shapes.input);
  plan.optional_float_result("workspace", shapes.workspace());
}

void plan_backward(Plan& plan) {
  const ir::Shape upstream = plan.floats("grad_output");
  const Shapes shapes = plan_operands(plan);
  require(upstream == shapes.input, "grad_output must have the shape of the input");
  plan.floats("workspace", shapes.workspace());
  plan.optional_float_result("grad_input", shapes.input);
  plan.optional_float_result("grad_weights", shapes.slots);
  plan.optional_float_result("grad_up_weight", shapes.up);
  plan.optional_float_result("grad_up_bias", {shapes.up[0], shapes.up[1]});
  plan.optional_float_result("grad_down_weight", shapes.down);
  plan.optional_float_result("grad_down_bias", {shapes.down[0], shapes.down[1]});
}

/// A row for each slot of one expert.
class Rows {
 public:
  Rows(std::int64_t count, std::int64_t width, bool is_half)
      : memory_(count * width), data_(memory_.data(), is_half), width_(width) {}

  Output operator[](std::int64_t row) const { return data_ + row * width_; }
  [[nodiscard]] Matrix matrix() const { return {data_, width_, 1}; }

 private:
  Buffer memory_;
  Output data_;
  std::int64_t width_;
};

struct Layer {
  Layer(const Call& call, const std::string& name)
      : weight(call.input(name + "_weight")),
        strides(call.integers(name + "_weight_strides")),
        bias(call.input(name + "_bias")),
        grad_weight(call.output("grad_" + name + "_weight")),
        grad_bias(call.output("grad_" + name + "_bias")) {}

  /// Outputs x inputs.
  [[nodiscard]] Matrix of(std::int64_t expert) const {
    return {weight + expert * strides[0], strides[1], strides[2]};
  }

  Input weight;
  std::span<const std::int64_t> strides;
  Input bias;
  Output grad_weight;
  Output grad_bias;
};

class Mixture {
 public:
  explicit Mixture(const Call& call)
      : call_(call),
        tokens_(call.integers("sizes")[0]),
        choices_(call.integers("sizes")[1]),
        width_(call.integers("sizes")[3]),
        projected_(call.integers("sizes")[4]),
        inner_(call.integers("sizes")[5]),
        input_(call.input("input")),
        weights_(call.input("weights")),
        indices_(call.operand<std::int64_t>("indices")),
        up_(call, "up"),
        down_(call, "down"),
        by_slot_(call.scratch()),
        slots_(call.integers("sizes")[2]) {
    for (std::int64_t slot = 0; slot < tokens_ * choices_; ++slot) {
      if (is_routed(slot)) slots_[indices_[slot]].push_back(slot);
    }
    for (const Slots& slots : slots_) counts_.push_back(std::ssize(slots));
  }

  void forward() const {
    const Output workspace = call_.output("workspace");
    matrix::for_each_group(call_, counts_, [&](const Threads& threads, std::int64_t expert) {
      if (counts_[expert] > 0) forward(threads, expert, workspace);
    });
    sum_slots(weights_, call_.output("output"));
  }

  void backward() const {
    const Gradients gradients{call_.input("grad_output"), call_.input("workspace"),
                              call_.output("grad_input"), call_.output("grad_weights")};
    if (gradients.weights) simd::fill(gradients.weights, tokens_ * choices_, 0);
    matrix::for_each_group(call_, counts_, [&](const Threads& threads, std::int64_t expert) {
      backward(threads, expert, gradients);
    });
    if (gradients.input) sum_slots({}, gradients.input);
  }

 private:
  using Slots = std::vector<std::int64_t>;

  struct Gradients {
    Input upstream;
    Input workspace;
    Output input;
    Output weights;
  };

  [[nodiscard]] bool is_routed(std::int64_t slot) const {
    return indices_[slot] >= 0 && indices_[slot] < std::ssize(slots_);
  }

  void multiply(const Threads& threads, Product product) const {
    product.may_round = call_.may_round();
    compute(threads, product);
  }

  void forward(const Threads& threads, std::int64_t expert, Output workspace) const {
    const Slots& slots = slots_[expert];
    const std::int64_t count = counts_[expert];
    const Rows tokens = gathered(threads, slots, input_);
    const Rows sums(count, projected_, false);
    multiply(threads, Product{tokens.matrix(), up_.of(expert).transposed(), count, width_,
                              projected_, sums[0]});
    const Rows inner(count, inner_, input_.is_half);
    const Input bias = up_.bias + expert * projected_;
    threads.parallel_for(count, grain_for(projected_), [&](auto begin, auto end) {
      const ExpertGate gate(call_, inner_);
      for (auto row = begin; row < end; ++row) {
        float* const values = sums[row].floats();
        const Output saved = workspace + slots[row] * projected_;
        simd::for_each(0, projected_, [&](auto at) {
          auto value = bias ? at.load(values) + at.load(bias) : at.load(values);
          if (input_.is_half) value = simd::rounded_to_half(value);
          at.store(values, value);
          if (saved) at.store(saved, value);
        });
        gate.forward(values, inner[row]);
      }
    });
    multiply_into_slots(threads, slots, inner, inner_, down_.of(expert).transposed(),
                        down_.bias + expert * width_);
  }

  void backward(const Threads& threads, std::int64_t expert, const Gradients& g) const {
    const Slots& slots = slots_[expert];
    const std::int64_t count = counts_[expert];
    const Rows upstream = gathered(threads, slots, g.upstream);
    const Rows unweighted(count, inner_, false);
    if (count > 0)
      multiply(threads,
               Product{upstream.matrix(), down_.of(expert), count, width_, inner_, unweighted[0]});
    const Rows weighted(count, inner_, input_.is_half);
    const Rows slopes(count, projected_, input_.is_half);
    const Input bias = down_.bias + expert * width_;
    threads.parallel_for(count, grain_for(projected_), [&](auto begin, auto end) {
      const ExpertGate gate(call_, inner_);
      for (auto row = begin; row < end; ++row) {
        const std::int64_t slot = slots[row];
        float total = gate.backward(g.workspace + slot * projected_, unweighted[row].floats(),
                                    weights_[slot], weighted[row], slopes[row]);
        if (bias) {
          total += simd::reduce<simd::Sum>(
              0, width_, [&](auto at) { return at.load(upstream[row]) * at.load(bias); });
        }
        if (g.weights) g.weights.set(slot, total);
      }
    });
    sum_products(threads, count, upstream, width_, weighted, inner_,
                 down_.grad_weight + expert * width_ * inner_);
    sum_rows(slots, upstream, width_, weights_, down_.grad_bias + expert * width_);
    sum_rows(slots, slopes, projected_, {}, up_.grad_bias + expert * projected_);
    if (up_.grad_weight) {
      sum_products(threads, count, slopes, projected_, gathered(threads, slots, input_), width_,
                   up_.grad_weight + expert * projected_ * width_);
    }
    if (g.input && count > 0)
      multiply_into_slots(threads, slots, slopes, projected_, up_.of(expert), {});
  }

  [[nodiscard]] Rows gathered(const Threads& threads, const Slots& slots, Input source) const {
    Rows rows(std::ssize(slots), width_, source.is_half);
    threads.parallel_for(std::ssize(slots), grain_for(width_), [&](auto begin, auto end) {
      for (auto row = begin; row < end; ++row)
        simd::copy(source + slots[row] / choices_ * width_, width_, rows[row]);
    });
    return rows;
  }

  void multiply_into_slots(const Threads& threads, const Slots& slots, const Rows& left,
                           std::int64_t depth, const Matrix& right, Input bias) const {
    const Rows sums(std::ssize(slots), width_, false);
    Product product{left.matrix(), right, std::ssize(slots), depth, width_, sums[0]};
    const auto finish = [&](const matrix::Segment& part) {
      float* const target = by_slot_ + slots[part.row] * width_ + part.column;
      simd::for_each(0, part.count, [&](auto at) {
        at.store(target,
                 bias ? at.load(part.sums) + at.load(bias + part.column) : at.load(part.sums));
      });
    };
    product.finish = std::cref(finish);
    multiply(threads, product);
  }

  void sum_products(const Threads& threads, std::int64_t count, const Rows& left,
                    std::int64_t height, const Rows& right, std::int64_t width,
                    Output result) const {
    if (!result) return;
    if (count == 0) return simd::fill(result, height * width, 0);
    multiply(threads,
             Product{left.matrix().transposed(), right.matrix(), height, count, width, result});
  }

  /// Each under its slot's weight, if there are any.
  static void sum_rows(const Slots& slots, const Rows& rows, std::int64_t width, Input weights,
                       Output result) {
    if (!result) return;
    simd::for_each(0, width, [&](auto at) {
      typename decltype(at)::Value total = 0.0F;
      for (std::int64_t row = 0; row < std::ssize(slots); ++row)
        total = multiply_add(at.load(rows[row]), weights ? weights[slots[row]] : 1.0F, total);
      at.store(result, total);
    });
  }

  /// Likewise, over each token's slots.
  void sum_slots(Input weights, Output result) const {
    call_.parallel_for(tokens_, grain_for(choices_ * width_), [&](auto begin, auto end) {
      for (auto token = begin; token < end; ++token) {
        simd::for_each(0, width_, [&](auto at) {
          typename decltype(at)::Value total = 0.0F;
          for (std::int64_t slot = token * choices_; slot < (token + 1) * choices_; ++slot) {
            total = multiply_add(is_routed(slot) ? at.load(by_slot_ + slot * width_) : 0.0F,
                                 weights ? weights[slot] : 1.0F, total);
          }
          at.store(result + token * width_, total);
        });
      }
    });
  }

  const Call& call_;
  std::int64_t tokens_;
  std::int64_t choices_;
  std::int64_t width_;
  /// The widths of an expert's first result, and of its activation.
  std::int64_t projected_;
  std::int64_t inner_;
  Input input_;
  Input weights_;
  const std::int64_t* indices_;
  Layer up_;
  Layer down_;
  /// What each slot adds to its token.
  float* by_slot_;
  /// For each expert.
  std::vector<Slots> slots_;
  std::vector<std::int64_t> counts_;
};

const Registration kForward("experts", {.version = 1,
                                        .plan = plan_forward,
                                        .run = [](const Call& call) { Mixture(call).forward(); }});
const Registration kBackward("experts_backward",
                             {.version = 1, .plan = plan_backward, .run = [](const Call& call) {
                                Mixture(call).backward();
                              }});

}  // namespace
}  // namespace wholeop::kernels

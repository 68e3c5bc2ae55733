#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <limits>
#include <string_view>
#include <utility>

#include "compiler/fuse/fuse.h"
#include "compiler/fuse/links.h"

namespace wholeop::compiler {
namespace {

using Node = Graph::Node;

/// The scalars that torch.optim works out in Python and passes to the chain.
struct Derived {
  double decay;           // 1 - lr * weight_decay
  double average_weight;  // 1 - beta1
  double beta2;
  double square_weight;    // 1 - beta2
  double root_correction;  // sqrt(1 - beta2^step)
  double eps;
  double signed_step_size;  // -lr / (1 - beta1^step)
};

/// Whether the chain is Adam with these settings. A rate that is a tensor has brought its own
/// rounding, which is lost in any parameter but a float64 one.
bool follows(const Derived& derived, const AdamSettings& given, bool is_decayed, ir::DType dtype) {
  const double tolerance = dtype == ir::DType::F64 ? 1e-12 : 0x1p-22;
  const auto close = [&](double a, double b) { return std::abs(a - b) <= tolerance * std::abs(b); };
  return close(is_decayed ? 1 - given.lr * given.weight_decay : 1, derived.decay) &&
         close(1 - given.beta1, derived.average_weight) && close(given.beta2, derived.beta2) &&
         close(1 - given.beta2, derived.square_weight) &&
         close(std::sqrt(1 - std::pow(given.beta2, given.step)), derived.root_correction) &&
         close(given.eps, derived.eps) &&
         close(-given.lr / (1 - std::pow(given.beta1, given.step)), derived.signed_step_size);
}

bool may_end_adam(const Node& node) { return is(&node, "addcdiv"); }
bool may_end_sgd(const Node& node) { return node.optimizer == Optimizer::Sgd && is(&node, "add"); }

using Named = std::vector<std::pair<const char*, size_t>>;

/// Each chain is found from its last op, the one that gives the new parameter.
class Fuser {
 public:
  explicit Fuser(Graph& graph) : graph_(graph), links_(graph) {}

  void run() {
    for (Node& node : graph_.nodes) {
      if (may_end_adam(node)) fuse_adam(node);
      if (may_end_sgd(node)) fuse_sgd(node);
    }
    std::erase_if(graph_.nodes, [](const Node& node) { return !node.call; });
  }

 private:
  /// How the gradient was turned into the direction of descent: `-grad`, then `+ param * decay`.
  struct Direction {
    size_t grad;
    Node* negated = nullptr;
    Node* penalized = nullptr;
  };

  /// `value` has `readers` readers within the chain.
  Direction direction_of(size_t value, size_t readers, size_t param, const ir::Type& type) {
    Direction direction{value};
    Node* sum = producer(value, "add", type, readers);
    if (sum != nullptr && sum->operands[1] == param && scalar(sum, 2) != 0 &&
        sum->optimizer != Optimizer::None) {
      direction = {.grad = sum->operands[0], .penalized = sum};
      readers = 1;
    }
    Node* negated = producer(direction.grad, "neg", type, readers);
    if (negated != nullptr && negated->optimizer != Optimizer::None) {
      direction.grad = negated->operands[0];
      direction.negated = negated;
    }
    return direction;
  }

  // addcdiv(param * decay, exp_avg', sqrt(exp_avg_sq') / root_correction + eps), where
  // exp_avg' = lerp(exp_avg, grad) and exp_avg_sq' = addcmul(exp_avg_sq * beta2, grad, grad).
  // AMSGrad takes the root of maximum(max_exp_avg_sq, exp_avg_sq').
  void fuse_adam(Node& update) {
    const ir::Type type = update.call->result();
    Node* average = link(&update, 1, "lerp", true);
    Node* shifted = link(&update, 2, "add");
    Node* corrected = link(shifted, 0, "div");
    Node* root = link(corrected, 0, "sqrt");
    Node* largest = link(root, 0, "maximum", true);
    // The foreach path spells that as a lower bound.
    if (Node* clamped = link(root, 0, "clamp", true);
        clamped != nullptr && !clamped->call->find("max"))
      largest = clamped;
    Node* square =
        largest != nullptr ? link(largest, 1, "addcmul", true) : link(root, 0, "addcmul", true);
    Node* faded = link(square, 0, "mul");
    if (average == nullptr || faded == nullptr || !is_uniform(update, type)) return;
    const size_t grad = average->operands[1];
    if (square->operands[1] != grad || square->operands[2] != grad) return;
    if (scalar(shifted, 2) != 1) return;

    Node* decayed = link(&update, 0, "mul");
    if (decayed != nullptr && std::isnan(factor(decayed))) decayed = nullptr;
    const Derived derived{decayed != nullptr ? factor(decayed) : 1,
                          scalar(average, 2),
                          factor(faded),
                          scalar(square, 3),
                          scalar(corrected, 1),
                          scalar(shifted, 1),
                          scalar(&update, 3)};
    if (average->adam == nullptr ||
        !follows(derived, *average->adam, decayed != nullptr, type.dtype))
      return;
    const size_t param = decayed != nullptr ? multiplicand(decayed) : update.operands[0];
    // A decayed parameter has one reader, so a penalty is never found beside a decay.
    const Direction direction = direction_of(grad, 3, update.operands[0], type);

    Named tensors{{"param", param},
                  {"grad", direction.grad},
                  {"exp_avg", average->operands[0]},
                  {"exp_avg_sq", multiplicand(faded)}};
    std::vector<size_t> results{update.results[0], average->results[0], square->results[0]};
    if (largest != nullptr) {
      tensors.emplace_back("max_exp_avg_sq", largest->operands[0]);
      results.push_back(largest->results[0]);
    }
    auto [lr, beta1, beta2, eps, weight_decay, step] = *average->adam;
    if (decayed == nullptr) weight_decay = 0;
    if (direction.penalized != nullptr) weight_decay = scalar(direction.penalized, 2);
    const bool is_decoupled = decayed != nullptr || (direction.penalized == nullptr &&
                                                     update.optimizer != Optimizer::Adam);
    const bool is_plain = is_decoupled && largest == nullptr && direction.negated == nullptr;
    const ir::Attributes form{{"decoupled_weight_decay", is_decoupled},
                              {"maximize", direction.negated != nullptr}};
    replace(update, is_plain ? "adamw" : "adam", is_plain ? ir::Attributes() : form, tensors,
            {{"lr", lr},
             {"beta1", beta1},
             {"beta2", beta2},
             {"eps", eps},
             {"weight_decay", weight_decay},
             {"step", step},
             {"one_minus_beta1", 1 - beta1},
             {"one_minus_beta2", 1 - beta2}},
            results,
            {average, shifted, corrected, root, largest, square, faded, decayed, direction.negated,
             direction.penalized});
  }

  // param - lr * step, where step is the direction, the new buffer, or with Nesterov's momentum
  // direction + momentum * buffer'. buffer' = buffer * momentum + (1 - dampening) * direction.
  void fuse_sgd(Node& update) {
    const ir::Type type = update.call->result();
    const Node* earlier = links_.producer(update.operands[0]);
    // The other sums of the step are read by a later op, or add to the step's own results.
    if (!links_.readers(update.results[0]).empty() || !is_uniform(update, type) ||
        (earlier != nullptr && earlier->optimizer == Optimizer::Sgd && !is(earlier, "read_view"))) {
      return;
    }
    Node* ahead = link(&update, 1, "add");
    Node* buffer = link(ahead, 1, "add", true);
    if (buffer == nullptr || buffer->operands[1] != ahead->operands[0]) {
      ahead = nullptr;
      buffer = link(&update, 1, "add", true);
    }
    Node* faded = link(buffer, 0, "mul");
    if (faded == nullptr || faded->optimizer != Optimizer::Sgd || std::isnan(factor(faded)) ||
        (ahead != nullptr && scalar(ahead, 2) != factor(faded))) {
      ahead = buffer = faded = nullptr;
    }
    const Direction direction = direction_of((buffer != nullptr ? buffer : &update)->operands[1],
                                             ahead != nullptr ? 2 : 1, update.operands[0], type);

    Named tensors{{"param", update.operands[0]}, {"grad", direction.grad}};
    std::vector<size_t> results = update.results;
    if (buffer != nullptr) {
      tensors.emplace_back("momentum_buffer", multiplicand(faded));
      results.push_back(buffer->results[0]);
    }
    replace(update, "sgd",
            {{"nesterov", ahead != nullptr},
             {"maximize", direction.negated != nullptr},
             {"is_first_step", false}},
            tensors,
            {{"lr", -scalar(&update, 2)},
             {"momentum", buffer != nullptr ? factor(faded) : 0},
             {"dampening", buffer != nullptr ? 1 - scalar(buffer, 2) : 0},
             {"weight_decay", direction.penalized != nullptr ? scalar(direction.penalized, 2) : 0},
             {"one_minus_dampening", buffer != nullptr ? scalar(buffer, 2) : 1}},
            results, {ahead, buffer, faded, direction.negated, direction.penalized});
  }

  /// Makes `update` the call of `entry`, and removes the nodes that were `used` to spell that out.
  void replace(Node& update, std::string_view entry, ir::Attributes attributes,
               const Named& tensors, std::initializer_list<std::pair<const char*, double>> scalars,
               std::vector<size_t> results, std::initializer_list<Node*> used) {
    if (std::ranges::any_of(tensors, [&](const auto& named) {
          return graph_.values[named.second].number.has_value();
        }))
      return;
    const ir::Type type = update.call->result();
    ops::Call call{.entry = &ops::entry(entry), .attributes = std::move(attributes)};
    call.has_optional_operands = !call.entry->traits.result_names.empty();
    for (const auto& [name, value] : tensors) call.operands.push_back({name, type});
    for (const auto& [name, number] : scalars)
      call.operands.push_back({name, {widened(type.dtype), {}}});
    for (size_t i = 0; i < results.size(); ++i) call.results.push_back({i, type});

    update.call = intern(std::move(call));
    update.results = std::move(results);
    update.operands.clear();
    for (const auto& [name, value] : tensors) update.operands.push_back(value);
    for (const auto& [name, number] : scalars) {
      update.operands.push_back(graph_.values.size());
      graph_.values.push_back({&update.call->type(name), number, true});
    }
    for (Node* node : used) {
      if (node != nullptr) node->call = nullptr;
    }
  }

  /// The node that gives `value`, if it is a `name` that only the chain reads. The fused op gives
  /// the optimizer's new state too, so that may be an output.
  Node* producer(size_t value, std::string_view name, const ir::Type& type, size_t readers,
                 bool is_state = false) {
    Node* node = links_.producer(value);
    if (!is(node, name) || links_.readers(value).size() != readers) return nullptr;
    return is_uniform(*node, type) && (is_state || !links_.is_output(value)) ? node : nullptr;
  }

  Node* link(const Node* reader, size_t operand, std::string_view name, bool is_state = false) {
    if (reader == nullptr) return nullptr;
    return producer(reader->operands[operand], name, reader->call->result(), 1, is_state);
  }

  /// Whether the result and all tensor operands have this type.
  static bool is_uniform(const Node& node, const ir::Type& type) {
    return is_float(type.dtype) && node.call->result() == type &&
           std::ranges::all_of(node.call->operands, [&](const ops::Operand& operand) {
             return operand.is_scalar || operand.type == type;
           });
  }

  /// NaN if the operand is a tensor.
  [[nodiscard]] double scalar(const Node* node, size_t operand) const {
    const auto& number = graph_.values[node->operands[operand]].number;
    return number ? ir::number_as<double>(*number) : std::numeric_limits<double>::quiet_NaN();
  }

  // PyTorch puts the scalar of a product on either side.
  static size_t side_of_factor(const Node* product) {
    return product->call->operands[0].is_scalar ? 0 : 1;
  }
  [[nodiscard]] double factor(const Node* product) const {
    return scalar(product, side_of_factor(product));
  }
  static size_t multiplicand(const Node* product) {
    return product->operands[1 - side_of_factor(product)];
  }

  Graph& graph_;
  Links links_;
};

}  // namespace

void fuse_optimizers(Graph& graph) {
  const auto has_a_part = [](const Node& node) {
    return node.adam != nullptr || may_end_sgd(node);
  };
  if (std::ranges::none_of(graph.nodes, has_a_part)) return;
  graph.is_fused_by_scalars = true;
  Fuser(graph).run();
}

}  // namespace wholeop::compiler

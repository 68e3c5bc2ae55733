#include "passes/fuse.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <string_view>

namespace wholeop::passes {
namespace {

using Node = Graph::Node;

constexpr std::size_t kNone = std::numeric_limits<std::size_t>::max();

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

/// lr, beta1, beta2, eps, weight_decay and step that give the derived scalars, if there are any.
/// Once beta2^step rounds away, the step cannot be told, and any large one serves.
std::optional<std::array<double, 6>> hyperparameters(const Derived& derived) {
  const auto close = [](double a, double b) { return std::abs(a - b) <= 1e-12 * std::abs(b); };
  const double beta1 = 1 - derived.average_weight;
  const double beta2 = derived.beta2;
  const double remainder = std::max(1 - derived.root_correction * derived.root_correction, 1e-17);
  const double step = std::max(std::round(std::log(remainder) / std::log(beta2)), 1.0);
  const double correction1 = 1 - std::pow(beta1, step);
  const double lr = -derived.signed_step_size * correction1;
  const double weight_decay = derived.decay == 1 ? 0 : (1 - derived.decay) / lr;
  const bool consistent = close(1 - beta1, derived.average_weight) &&
                          close(1 - beta2, derived.square_weight) &&
                          close(std::sqrt(1 - std::pow(beta2, step)), derived.root_correction) &&
                          close(-lr / correction1, derived.signed_step_size) &&
                          close(1 - lr * weight_decay, derived.decay);
  if (!consistent) return std::nullopt;
  return {{lr, beta1, beta2, derived.eps, weight_decay, step}};
}

class AdamwFuser {
 public:
  explicit AdamwFuser(Graph& graph)
      : graph_(graph),
        producers_(graph.values.size(), kNone),
        readers_(graph.values.size()),
        is_output_(graph.values.size()) {
    for (size_t i = 0; i < graph.nodes.size(); ++i) {
      for (const size_t value : graph.nodes[i].results) producers_[value] = i;
      for (const size_t value : graph.nodes[i].operands) ++readers_[value];
    }
    for (const size_t value : graph.outputs) is_output_[value] = true;
  }

  void run() {
    for (Node& node : graph_.nodes) {
      if (node.call && node.call->entry->name == "addcdiv") fuse_ending_at(node);
    }
    std::erase_if(graph_.nodes, [](const Node& node) { return !node.call; });
  }

 private:
  // addcdiv(param * decay, exp_avg', sqrt(exp_avg_sq') / root_correction + eps), where
  // exp_avg' = lerp(exp_avg, grad) and exp_avg_sq' = addcmul(exp_avg_sq * beta2, grad, grad).
  void fuse_ending_at(Node& update) {
    const ir::Type type = update.call->result();
    Node* average = link(&update, 1, "lerp", true);
    Node* shifted = link(&update, 2, "add");
    Node* corrected = link(shifted, 0, "div");
    Node* root = link(corrected, 0, "sqrt");
    Node* square = link(root, 0, "addcmul", true);
    Node* faded = link(square, 0, "mul");
    if (average == nullptr || faded == nullptr || !is_uniform(update, type)) return;
    const size_t grad = average->operands[1];
    if (square->operands[1] != grad || square->operands[2] != grad) return;
    if (scalar(shifted, 2) != 1) return;

    Node* decayed = link(&update, 0, "mul");
    if (decayed != nullptr && std::isnan(factor(decayed))) decayed = nullptr;
    const auto scalars = hyperparameters(
        {decayed != nullptr ? factor(decayed) : 1, scalar(average, 2), factor(faded),
         scalar(square, 3), scalar(corrected, 1), scalar(shifted, 1), scalar(&update, 3)});
    if (!scalars || std::isnan(scalar(shifted, 1))) return;

    const std::vector<size_t> tensors{
        decayed != nullptr ? multiplicand(decayed) : update.operands[0], grad, average->operands[0],
        multiplicand(faded)};
    const auto is_scalar = [&](size_t value) { return graph_.values[value].number.has_value(); };
    if (std::ranges::any_of(tensors, is_scalar)) return;

    update.operands = tensors;
    update.results = {update.results[0], average->results[0], square->results[0]};
    update.call = adamw_call(type);
    for (const double number : *scalars) {
      update.operands.push_back(graph_.values.size());
      graph_.values.push_back({&update.call->type("lr"), number, true});
    }
    for (Node* used : {average, shifted, corrected, root, square, faded, decayed}) {
      if (used != nullptr) used->call = nullptr;
    }
  }

  /// The node that gives an operand of `reader`, if it is a `name` that nothing else reads.
  /// The fused op gives the new moments too, so those may be outputs.
  Node* link(const Node* reader, size_t operand, std::string_view name, bool is_moment = false) {
    if (reader == nullptr) return nullptr;
    const size_t value = reader->operands[operand];
    if (producers_[value] == kNone || readers_[value] != 1) return nullptr;
    if (is_output_[value] && !is_moment) return nullptr;
    Node& node = graph_.nodes[producers_[value]];
    const bool matches =
        node.call && node.call->entry->name == name && is_uniform(node, reader->call->result());
    return matches ? &node : nullptr;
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
  std::vector<size_t> producers_;
  std::vector<int> readers_;
  std::vector<bool> is_output_;
};

}  // namespace

void fuse_adamw(Graph& graph) { AdamwFuser(graph).run(); }

ops::CallRef adamw_call(const ir::Type& parameter) {
  ops::Call call{.entry = &ops::entry("adamw"),
                 .results = {{0, parameter}, {1, parameter}, {2, parameter}}};
  for (const char* name : {"param", "grad", "exp_avg", "exp_avg_sq"}) {
    call.operands.push_back({name, parameter});
  }
  for (const char* name : {"lr", "beta1", "beta2", "eps", "weight_decay", "step"}) {
    call.operands.push_back({name, {ir::DType::F64, {}}});
  }
  return intern(std::move(call));
}

}  // namespace wholeop::passes

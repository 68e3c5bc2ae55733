#include <algorithm>
#include <array>
#include <iterator>
#include <map>
#include <utility>

#include "compiler/fuse/fuse.h"
#include "compiler/fuse/links.h"
#include "ops/layout.h"

namespace wholeop::compiler {
namespace {

using Node = Graph::Node;

/// Whether a view's attribute `name` lays a tensor of this type out as `expected` does.
bool has_strides(const Node& view, const char* name, const ir::Type& type,
                 const ir::Dims& expected) {
  const ir::Dims& strides = get(view.call->attributes, name).as<ir::DenseArray>().values;
  return ops::Layout{type, strides}.matches({type, expected});
}

/// Whether the node is a view of all of a row-major value.
bool reads_all(const Node* node) {
  if (!is(node, "read_view") || node->operands.size() != 1) return false;
  const ir::Type& base = node->call->type("base");
  return base.dtype == node->call->result().dtype &&
         base.elements() == node->call->result().elements() &&
         has_strides(*node, "base_strides", base, ir::row_major_strides(base.shape));
}

bool is_reshape(const Node* node) {
  if (!reads_all(node)) return false;
  const ir::Type& type = node->call->result();
  return has_strides(*node, "strides", type, ir::row_major_strides(type.shape));
}

bool is_transpose(const Node* node) {
  if (!reads_all(node)) return false;
  const ir::Type& type = node->call->result();
  return type.rank() == 2 && has_strides(*node, "strides", type, {1, type.shape[0]});
}

/// Between a half type and float32, as autocast does around the loss.
bool is_cast(const Node* node) {
  if (!is(node, "convert")) return false;
  const ir::Type& from = node->call->type("self");
  const ir::Type& to = node->call->result();
  return from.shape == to.shape && is_float(from.dtype) && widened(from.dtype) == widened(to.dtype);
}

/// A matrix, as the elements of `source` in row-major order, or as the transpose of such a matrix.
struct Matrix {
  size_t source;
  ir::Shape shape;
  bool is_transposed;

  [[nodiscard]] Matrix transposed() const { return {source, {shape[1], shape[0]}, !is_transposed}; }
  bool operator==(const Matrix&) const = default;
};

/// The places of linear_cross_entropy's results.
enum Result : std::uint8_t { kLoss, kGradInput, kGradWeight, kGradBias };

/// One cross entropy, and the nodes around it.
class Match {
 public:
  Match(Graph& graph, const Links& links, Node& loss) : graph_(graph), links_(links), loss_(loss) {}

  bool find() { return find_forward() && find_backward(); }
  /// After a `find` that failed: why, if the logits do come from a linear layer.
  [[nodiscard]] const char* obstacle() const { return obstacle_; }

  /// Removes the nodes, and gives those that take their place.
  std::vector<Node> replace() {
    const size_t weight = add_view(linear_->operands.back(), true, {classes(), width()});
    std::vector<std::pair<Result, size_t>> results;
    results.reserve(gradients_.size() + 1);
    for (const auto& [result, gradient] : gradients_)
      results.emplace_back(result, add_gradient(result, gradient));
    // An upstream gradient that needs the loss first cannot be an operand of the call that gives
    // it.
    if (backward_ != nullptr && depends_on_loss(backward_->operands[0])) {
      add_call(weight, {{kLoss, loss_.results[0]}}, false);
    } else {
      results.insert(results.begin(), {kLoss, loss_.results[0]});
    }
    add_call(weight, results, backward_ != nullptr);
    for (Node* node : used_) node->call = nullptr;
    return std::move(added_);
  }

 private:
  struct Gradient {
    size_t value;
    bool is_transposed;
  };

  [[nodiscard]] const ir::Type& type(size_t value) const { return *graph_.values[value].type; }
  [[nodiscard]] size_t input() const { return linear_->operands[linear_->operands.size() - 2]; }
  [[nodiscard]] std::int64_t width() const { return type(input()).shape[1]; }
  [[nodiscard]] std::int64_t classes() const { return linear_->call->result().shape[1]; }

  [[nodiscard]] Matrix matrix_of(size_t value) const {
    const Node* view = links_.producer(value);
    const ir::Shape& shape = type(value).shape;
    const bool is_transposed = is_transpose(view);
    if (is_transposed) value = view->operands[0];
    while (is_reshape(links_.producer(value))) value = links_.producer(value)->operands[0];
    return {value, shape, is_transposed};
  }

  /// A single row or column has the same elements either way.
  static bool are_same(Matrix a, const Matrix& b) {
    if (std::ranges::min(a.shape) == 1) a.is_transposed = b.is_transposed;
    return a == b;
  }

  /// Follows `value` through reshapes and casts to the other nodes that read it. False if anything
  /// outside the program holds it.
  bool follow(size_t value, std::vector<std::pair<Node*, size_t>>& ends) {
    if (links_.is_output(value)) {
      obstacle_ =
          "something still holds the logits, such as the model's output, or a backward pass that "
          "comes after the loss is read";
      return false;
    }
    for (Node* reader : links_.readers(value)) {
      // The fused op rounds to the linear layer's type, and to no other.
      const ir::DType dtype = reader->call->result().dtype;
      const bool is_kept = !is_half(dtype) || dtype == linear_->call->result().dtype;
      if (!is_reshape(reader) && !(is_cast(reader) && is_kept)) {
        ends.emplace_back(reader, value);
        continue;
      }
      used_.push_back(reader);
      if (!follow(reader->results[0], ends)) return false;
    }
    return true;
  }

  bool find_forward() {
    linear_ = links_.producer(loss_.operands[0]);
    while (is_reshape(linear_) || is_cast(linear_)) {
      // Only a widening leaves the logits as the linear layer gave them.
      if (is_cast(linear_) && is_half(linear_->call->result().dtype)) return false;
      linear_ = links_.producer(linear_->operands[0]);
    }
    if (!is(linear_, "mm") && !is(linear_, "addmm")) return false;
    const ir::Type& logits = linear_->call->result();
    if (logits.shape != type(loss_.operands[0]).shape || !is_float(logits.dtype) || width() == 0)
      return false;
    if (is(linear_, "addmm")) {
      const auto is_one = [&](const char* name) {
        return get(linear_->call->attributes, name).number() == 1;
      };
      if (type(linear_->operands[0]).shape != ir::Shape{classes()} || !is_one("alpha") ||
          !is_one("beta"))
        return false;
    }

    obstacle_ = "another op reads the logits or their gradient";
    std::vector<std::pair<Node*, size_t>> ends;
    if (!follow(linear_->results[0], ends)) return false;
    for (const auto& [node, value] : ends) {
      if (node == &loss_ && value == loss_.operands[0]) continue;
      if (backward_ != nullptr || !is_backward_of_loss(*node, value)) return false;
      backward_ = node;
    }
    used_.insert(used_.end(), {linear_, &loss_});
    return true;
  }

  [[nodiscard]] bool is_backward_of_loss(const Node& node, size_t logits) const {
    if (!is(&node, "cross_entropy_backward") || node.operands[1] != logits ||
        type(logits) != type(loss_.operands[0]))
      return false;
    const auto same_attribute = [&](const char* name) {
      return get(node.call->attributes, name).number() ==
             get(loss_.call->attributes, name).number();
    };
    return std::equal(node.operands.begin() + 2, node.operands.end(), loss_.operands.begin() + 1,
                      loss_.operands.end(),
                      [&](size_t a, size_t b) { return is_same_value(a, b); }) &&
           std::ranges::all_of(std::array{"reduction", "ignore_index", "label_smoothing"},
                               same_attribute);
  }

  /// A view that is read twice may be recorded twice.
  [[nodiscard]] bool is_same_value(size_t a, size_t b) const {
    if (a == b) return true;
    const Graph::Value& first = graph_.values[a];
    const Graph::Value& second = graph_.values[b];
    graph_.is_fused_by_scalars = graph_.is_fused_by_scalars || first.number;
    if (first.number) return first.number == second.number && !first.varies && !second.varies;
    const Node* x = links_.producer(a);
    const Node* y = links_.producer(b);
    return is(x, "read_view") && y != nullptr && x->call == y->call &&
           std::ranges::equal(x->operands, y->operands,
                              [&](size_t c, size_t d) { return is_same_value(c, d); });
  }

  bool find_backward() {
    if (backward_ == nullptr) return true;
    used_.push_back(backward_);
    std::vector<std::pair<Node*, size_t>> ends;
    if (!follow(backward_->results[0], ends)) return false;
    const auto accepts = [&](Node* node, size_t value, bool is_transposed) {
      const ir::Shape& logits = linear_->call->result().shape;
      const ir::Type expected{linear_->call->result().dtype,
                              is_transposed ? ir::Shape{logits[1], logits[0]} : logits};
      used_.push_back(node);
      return type(value) == expected && add_reader(*node, value, is_transposed);
    };
    return !ends.empty() && std::ranges::all_of(ends, [&](const auto& end) {
      const auto [node, value] = end;
      if (!is_transpose(node)) {
        // The transpose of a single row or column has passed for a reshape.
        const ir::Shape& logits = linear_->call->result().shape;
        return accepts(node, value, type(value).shape != logits && std::ranges::min(logits) == 1);
      }
      used_.push_back(node);
      const size_t transposed = node->results[0];
      return !links_.is_output(transposed) &&
             std::ranges::all_of(links_.readers(transposed),
                                 [&](Node* reader) { return accepts(reader, transposed, true); });
    });
  }

  /// Whether `node` turns the gradient of the logits into one of the linear layer's.
  bool add_reader(const Node& node, size_t value, bool is_transposed) {
    const auto gives = [&](Result result, bool flipped) {
      return gradients_.emplace(result, Gradient{node.results[0], flipped}).second;
    };
    if (is(&node, "sum")) {
      const ir::Attribute* dims = ir::find(node.call->attributes, "dim");
      return !is_transposed && dims != nullptr && dims->integers() == ir::Dims{0} &&
             node.call->result().dtype == type(value).dtype && gives(kGradBias, false);
    }
    if (!is(&node, "mm") || node.operands[0] == node.operands[1]) return false;
    // (a b)^T = b^T a^T, so the gradient can always be seen as the left operand.
    const bool is_flipped = node.operands[1] == value;
    const Matrix other =
        is_flipped ? matrix_of(node.operands[0]).transposed() : matrix_of(node.operands[1]);
    if (is_transposed != is_flipped)
      return are_same(other, matrix_of(input())) && gives(kGradWeight, is_flipped);
    return are_same(other, matrix_of(linear_->operands.back()).transposed()) &&
           gives(kGradInput, is_flipped);
  }

  [[nodiscard]] bool depends_on_loss(size_t value) const {
    std::vector<bool> depends(graph_.values.size());
    for (const Node& node : graph_.nodes) {
      if (&node != &loss_ &&
          std::ranges::none_of(node.operands, [&](size_t operand) { return depends[operand]; }))
        continue;
      for (const size_t result : node.results) depends[result] = true;
    }
    return depends[value];
  }

  size_t add_value(const ir::Type& type) {
    graph_.values.push_back({&type});
    return graph_.values.size() - 1;
  }

  [[nodiscard]] Node view_node(const ir::Type& base, bool is_transposed,
                               const ir::Shape& shape) const {
    const ir::Dims strides = is_transposed ? ir::Dims{1, shape[0]} : ir::row_major_strides(shape);
    return {.call = intern(ops::Call{
                .entry = &ops::entry("read_view"),
                .operands = {{"base", base}},
                .attributes = {{"base_strides", ir::dense_array(ir::row_major_strides(base.shape))},
                               {"strides", ir::dense_array(strides)}},
                .results = {{0, {base.dtype, shape}}}}),
            .options = loss_.options,
            .source = loss_.source};
  }

  size_t add_view(size_t base, bool is_transposed, const ir::Shape& shape) {
    Node& view = added_.emplace_back(view_node(type(base), is_transposed, shape));
    view.operands = {base};
    view.results = {add_value(view.call->result())};
    return view.results[0];
  }

  /// Gives the value that the call must have as this result.
  size_t add_gradient(Result result, const Gradient& gradient) {
    const ir::Type& wanted = type(gradient.value);
    ir::Type given = wanted;
    if (gradient.is_transposed) std::ranges::reverse(given.shape);
    if (result == kGradBias) given.shape = {classes()};
    if (given == wanted && !gradient.is_transposed) return gradient.value;
    Node& view = added_.emplace_back(view_node(given, gradient.is_transposed, wanted.shape));
    view.operands = {add_value(view.call->type("base"))};
    view.results = {gradient.value};
    return view.operands[0];
  }

  void add_call(size_t weight, const std::vector<std::pair<Result, size_t>>& results,
                bool has_upstream) {
    ops::Call call{.entry = &ops::entry("linear_cross_entropy"),
                   .attributes = loss_.call->attributes,
                   .precision = linear_->call->precision,
                   .has_optional_operands = true};
    Node node{.options = loss_.options, .checked_at = loss_.checked_at, .source = loss_.source};
    const auto add_operand = [&](const char* name, size_t value) {
      call.operands.push_back({name, type(value)});
      node.operands.push_back(value);
    };
    add_operand("input", input());
    add_operand("weight", weight);
    if (is(linear_, "addmm")) add_operand("bias", linear_->operands[0]);
    add_operand("target", loss_.operands[1]);
    if (loss_.operands.size() > 2) add_operand("class_weight", loss_.operands[2]);
    if (has_upstream) add_operand("grad_output", backward_->operands[0]);
    for (const auto& [index, value] : results) {
      call.results.push_back({index, type(value)});
      node.results.push_back(value);
    }
    node.call = intern(std::move(call));
    added_.push_back(std::move(node));
  }

  Graph& graph_;
  const Links& links_;
  Node& loss_;
  Node* linear_ = nullptr;
  Node* backward_ = nullptr;
  const char* obstacle_ = nullptr;
  std::map<Result, Gradient> gradients_;
  std::vector<Node*> used_;
  std::vector<Node> added_;
};

/// Puts each node after those that give its operands, and otherwise keeps their order.
void sort_nodes(Graph& graph) {
  const Links links(graph);
  std::vector<bool> is_placed(graph.nodes.size());
  const auto placed = [&](const Node* node) { return is_placed[node - graph.nodes.data()]; };
  std::vector<Node> sorted;
  sorted.reserve(graph.nodes.size());
  for (Node& next : graph.nodes) {
    for (std::vector<Node*> waiting{&next}; !placed(&next);) {
      Node* node = waiting.back();
      const auto missing = std::ranges::find_if(node->operands, [&](size_t operand) {
        return links.producer(operand) != nullptr && !placed(links.producer(operand));
      });
      if (missing != node->operands.end()) {
        waiting.push_back(links.producer(*missing));
        continue;
      }
      placed(node) = true;
      sorted.push_back(std::move(*node));
      waiting.pop_back();
    }
  }
  graph.nodes = std::move(sorted);
}

/// Gives whether it fused one.
bool fuse_one(Graph& graph, std::vector<Miss>& misses) {
  misses.clear();
  const auto is_loss = [](const Node& node) { return is(&node, "cross_entropy"); };
  if (std::ranges::none_of(graph.nodes, is_loss)) return false;
  const Links links(graph);
  for (Node& node : graph.nodes) {
    if (!is_loss(node)) continue;
    Match match(graph, links, node);
    if (!match.find()) {
      if (match.obstacle() != nullptr) misses.push_back({node.call, match.obstacle()});
      continue;
    }
    std::vector<Node> added = match.replace();
    std::erase_if(graph.nodes, [](const Node& old) { return !old.call; });
    std::ranges::move(added, std::back_inserter(graph.nodes));
    sort_nodes(graph);
    return true;
  }
  return false;
}

}  // namespace

std::vector<Miss> fuse_linear_cross_entropy(Graph& graph) {
  std::vector<Miss> misses;
  while (fuse_one(graph, misses)) {
  }
  return misses;
}

}  // namespace wholeop::compiler

// Fuses a linear layer with all that losses take from its logits, if nothing else needs those.
#include <algorithm>
#include <array>
#include <map>
#include <ranges>
#include <set>
#include <utility>

#include "compiler/fuse/fuse.h"
#include "compiler/fuse/heads.h"
#include "compiler/settled_numbers.h"

namespace wholeop::compiler {
namespace {

using Node = Graph::Node;

/// A matrix, as the elements of `source` in row-major order, or as the transpose of such a matrix.
struct Matrix {
  [[nodiscard]] Matrix transposed() const { return {source, {shape[1], shape[0]}, !is_transposed}; }
  /// A single row or column has the same elements either way.
  bool operator==(const Matrix& other) const {
    return source == other.source && shape == other.shape &&
           (is_transposed == other.is_transposed || std::ranges::min(shape) == 1);
  }

  size_t source;
  ir::Shape shape;
  bool is_transposed;
};

/// A node that turns the gradient of a layer's products into that of one of its operands.
struct End {
  const Node* node;
  HeadResult result;
  bool is_transposed;
};

/// What a graph does with one linear layer's logits.
struct Usage {
  std::vector<Statistic> statistics;
  std::vector<Term> terms;
  std::vector<End> ends;
};

std::set<std::int64_t> widths_of(const Graph& graph) {
  std::set<std::int64_t> widths;
  for (const Node& node : graph.nodes) {
    if (const std::int64_t classes = classes_of(*node.call); classes > 1) widths.insert(classes);
  }
  return widths;
}

bool has_settled_numbers(const Node& linear, const Usage& usage) {
  std::vector<double> numbers;
  const auto add = [&](const Statistic& each) {
    for (const Logits* side : {&each.logits, &each.teacher}) {
      if (side->linear == nullptr) continue;
      numbers.insert(numbers.end(),
                     {side->scale, side->softcap, static_cast<double>(side->rows[0])});
    }
    numbers.push_back(each.factor);
  };
  std::ranges::for_each(usage.statistics, add);
  std::ranges::for_each(usage.terms, add);
  const auto is_plain = [](double number) { return number == 0 || std::abs(number) == 1; };
  static auto& layers = *new SettledNumbers;
  return std::ranges::all_of(numbers, is_plain) ||
         layers.admits(linear.call->result().shape, numbers);
}

class Fusion {
 public:
  explicit Fusion(Graph& graph)
      : graph_(graph),
        reader_(graph),
        forms_(reader_, widths_of(graph)),
        gradients_(reader_, forms_, statistics_) {
    for (const Node& node : graph.nodes) {
      gradients_.add(node);
      if (!add_end(node)) forms_.add(node);
      if (std::optional<Statistic> found = statistic_of(node, forms_)) {
        statistics_.push_back(*found);
        usages_[found->logits.linear].statistics.push_back(std::move(*found));
      }
    }
  }

  /// Gives whether it fused a layer, after which it is of no more use.
  bool fuse_one(std::vector<Miss>& misses) {
    std::map<const Node*, const char*> obstacles;
    for (const auto& [linear, usage] : usages_) {
      const std::optional<std::vector<Head>> heads =
          heads_for(reader_, usage.statistics, usage.terms);
      const std::vector<bool> is_needed = needs_without(usage);
      const char* obstacle = nullptr;
      if (is_needed[linear->results[0]]) {
        obstacle = held_values(linear).empty()
                       ? "another op reads the logits or their gradient"
                       : "something still holds the logits, and reads them or exports them";
      } else if (std::ranges::any_of(usage.statistics, [&](const Statistic& each) {
                   return each.node->results.size() > 1 && is_needed[each.node->results[1]];
                 })) {
        obstacle = "nll_loss is read before its backward pass";
      } else if (!heads) {
        obstacle = "it takes rows of the logits that no single view shows";
      } else if (!has_settled_numbers(*linear, usage)) {
        obstacle = "a number between the two keeps changing";
      } else {
        replace(*linear, usage, *heads, is_needed);
        return true;
      }
      obstacles[linear] = obstacle;
    }
    misses = misses_for(std::move(obstacles));
    return false;
  }

  /// Whether the logits are larger than the layer's input.
  static bool is_wide(const Node& linear) {
    return linear.call->result().shape[1] > linear.call->operands.back().type.shape[0];
  }

  /// Logits that wait keep the layer's weight, which must not cost much more than they would.
  static bool is_worth_deferring(const Node& linear) {
    constexpr std::int64_t kSmallWeight = 1U << 18U;
    const ir::Type& weight = linear.call->operands.back().type;
    return is_wide(linear) && (2 * linear.call->result().shape[0] >= weight.shape[0] ||
                               weight.elements() <= kSmallWeight);
  }

  /// The outputs that are made of this layer's logits, or with no layer of any that may wait.
  [[nodiscard]] std::vector<size_t> held_values(const Node* linear = nullptr) const {
    std::vector<size_t> held;
    std::ranges::copy_if(graph_.outputs, std::back_inserter(held), [&](size_t output) {
      const Form* const form = forms_.of(output);
      return form != nullptr && (linear != nullptr ? form->own.linear == linear
                                                   : is_worth_deferring(*form->own.linear));
    });
    return held;
  }

  /// Adds the places of the nodes that make this form from a linear layer's operands.
  void add_makers(size_t value, std::set<size_t>& places) const {
    const Node& node = *reader_.links().producer(value);
    if (!places.insert(node.source).second) return;
    for (const size_t operand : node.operands) {
      // A view of the weight would be written out, if it were kept.
      if (forms_.of(operand) != nullptr || is(reader_.links().producer(operand), "read_view"))
        add_makers(operand, places);
    }
  }

 private:
  /// The linear layer that a value comes from, through a few ops on tensors at least as wide.
  [[nodiscard]] const Node* layer_behind(size_t value) const {
    constexpr int kMostOps = 12;
    const std::int64_t classes = reader_.type(value).shape.back();
    for (int ops = 0; ops < kMostOps; ++ops) {
      if (const Form* const form = forms_.of(value)) return form->own.linear;
      const Node* const node = reader_.links().producer(value);
      if (node == nullptr) return nullptr;
      if (is(node, "mm") || is(node, "addmm") || is(node, "baddbmm"))
        return node->call->result().rank() == 2 ? node : nullptr;
      const auto wide = std::ranges::find_if(node->operands, [&](size_t operand) {
        const ir::Type& type = reader_.type(operand);
        return is_float(type.dtype) && type.rank() > 1 && type.shape.back() >= classes;
      });
      if (wide == node->operands.end()) return nullptr;
      value = *wide;
    }
    return nullptr;
  }

  /// One for each layer, at the first op that normalizes its logits.
  [[nodiscard]] std::vector<Miss> misses_for(std::map<const Node*, const char*> obstacles) const {
    const auto is_backward = [](const Node& node) { return node.stage != Stage::Forward; };
    const bool may_be_unknown = obstacles.empty() && std::ranges::any_of(graph_.nodes, is_backward);
    std::vector<Miss> misses;
    std::set<const Node*> seen;
    for (const Node& node : graph_.nodes) {
      if (classes_of(*node.call) <= 1) continue;
      const Node* const linear = layer_behind(node.operands[node.call->index_of("self")]);
      const bool is_known = obstacles.contains(linear);
      if (linear == nullptr || !(is_known || may_be_unknown) ||
          !(is_wide(*linear) || (is_known && is(&node, "cross_entropy"))) ||
          !seen.insert(linear).second)
        continue;
      misses.push_back({node.call, is_known
                                       ? obstacles.at(linear)
                                       : "the logits go through an op that no fused loss has"});
    }
    return misses;
  }

  [[nodiscard]] Matrix matrix_of(size_t value) const {
    const Node* const view = reader_.links().producer(value);
    const bool is_transposed = is_transpose(view);
    return {reader_.source_of(is_transposed ? view->operands[0] : value), reader_.type(value).shape,
            is_transposed};
  }

  /// For a node that reads the gradient of the layer's products at this place.
  [[nodiscard]] std::optional<End> end_of(const Node& node, size_t place,
                                          const Node& linear) const {
    const ir::Type& products = linear.call->result();
    const ir::Type& given = reader_.type(node.operands[place]);
    const bool is_transposed = gradients_.of(node.operands[place])->is_transposed;
    if (given.dtype != products.dtype || node.call->result().dtype != products.dtype ||
        given.rank() != 2 || given.shape[is_transposed ? 0 : 1] != products.shape[1])
      return std::nullopt;
    if (is(&node, "sum")) {
      const ir::Attribute* dims = ir::find(node.call->attributes, "dim");
      const bool sums_rows = !is_transposed && dims != nullptr && dims->integers() == ir::Dims{0};
      return sums_rows ? std::optional(End{&node, kGradBias, false}) : std::nullopt;
    }
    // (a b)^T = b^T a^T, so the gradient can always be seen as the left operand.
    const bool is_flipped = place == 1;
    const Matrix other =
        is_flipped ? matrix_of(node.operands[0]).transposed() : matrix_of(node.operands[1]);
    const bool is_of_weight = is_transposed != is_flipped;
    const Matrix expected = is_of_weight ? matrix_of(linear.operands[linear.operands.size() - 2])
                                         : matrix_of(linear.operands.back()).transposed();
    if (other != expected) return std::nullopt;
    return End{&node, is_of_weight ? kGradWeight : kGradInput, is_flipped};
  }

  bool add_end(const Node& node) {
    if (!is(&node, "mm") && !is(&node, "sum")) return false;
    const size_t place = gradients_.of(node.operands[0]) != nullptr ? 0 : node.operands.size() - 1;
    const Gradient* const gradient = gradients_.of(node.operands[place]);
    std::optional<std::vector<Term>> terms =
        gradient != nullptr ? gradients_.of_products(*gradient) : std::nullopt;
    if (!terms) return false;
    const Node& linear = *terms->front().logits.linear;
    const std::optional<End> end = end_of(node, place, linear);
    if (!end) return false;
    Usage& usage = usages_[&linear];
    const auto are_same = [](const Term& a, const Term& b) {
      return a.node == b.node && a.kind == b.kind && a.factor == b.factor && a.logits == b.logits &&
             a.teacher == b.teacher;
    };
    if (!usage.ends.empty() && !std::ranges::equal(usage.terms, *terms, are_same)) return false;
    usage.terms = std::move(*terms);
    usage.ends.push_back(*end);
    return true;
  }

  [[nodiscard]] static std::set<const Node*> replaced_by(const Usage& usage) {
    std::set<const Node*> nodes;
    for (const Statistic& each : usage.statistics) nodes.insert(each.node);
    for (const End& end : usage.ends) nodes.insert(end.node);
    return nodes;
  }

  /// Whether the node can go if nothing reads it.
  [[nodiscard]] bool is_dispensable(const Node& node, const Usage& usage) const {
    if (node.checked_at != nullptr) return std::ranges::count(usage.terms, &node, &Term::node) > 0;
    return node.results.size() == 1 &&
           (forms_.of(node.results[0]) != nullptr || gradients_.of(node.results[0]) != nullptr ||
            is(&node, "read_view") || is(&node, "convert"));
  }

  /// For each value, whether the graph needs it once this usage is fused.
  [[nodiscard]] std::vector<bool> needs_without(const Usage& usage) const {
    std::vector<bool> is_needed(graph_.values.size());
    for (const size_t output : graph_.outputs) is_needed[output] = true;
    const auto need_narrow_operands = [&](const Node* node) {
      for (size_t i = 0; i < node->operands.size(); ++i) {
        if (!forms_.is_wide(reader_.type(node->operands[i])) &&
            node->call->operands[i].name != "total_weight")
          is_needed[node->operands[i]] = true;
      }
    };
    const auto need = [&](const Statistic& each) {
      need_narrow_operands(each.node);
      if (const auto weight = each.node->call->find("weight"))
        is_needed[each.node->operands[*weight]] = true;
      for (const Node* linear : {each.logits.linear, each.teacher.linear}) {
        for (const size_t operand : linear != nullptr ? linear->operands : std::vector<size_t>())
          is_needed[operand] = true;
      }
    };
    std::ranges::for_each(usage.statistics, need);
    for (const Term& term : usage.terms) {
      need(term);
      const bool is_spread = term.node->results[0] == term.upstream;
      is_needed[is_spread ? term.node->operands[0] : term.upstream] = true;
    }
    const std::set<const Node*> replaced = replaced_by(usage);
    for (const Node& node : std::views::reverse(graph_.nodes)) {
      if (replaced.contains(&node) || (is_dispensable(node, usage) && !is_needed[node.results[0]]))
        continue;
      for (const size_t operand : node.operands) is_needed[operand] = true;
    }
    return is_needed;
  }

  /// An upstream gradient that needs a statistic cannot be an operand of the call that gives it.
  [[nodiscard]] bool needs_statistics_first(const Usage& usage) const {
    std::vector<bool> depends(graph_.values.size());
    for (const Statistic& each : usage.statistics) depends[each.node->results[0]] = true;
    for (const Node& node : graph_.nodes) {
      if (std::ranges::none_of(node.operands, [&](size_t operand) { return depends[operand]; }))
        continue;
      for (const size_t result : node.results) depends[result] = true;
    }
    return std::ranges::any_of(usage.terms,
                               [&](const Term& term) -> bool { return depends[term.upstream]; });
  }

  void replace(const Node& linear, const Usage& usage, const std::vector<Head>& heads,
               const std::vector<bool>& is_needed) {
    const bool is_split = needs_statistics_first(usage);
    std::set<HeadResult> wanted;
    for (const End& end : usage.ends) wanted.insert(end.result);
    Additions added(graph_, usage.statistics.empty() ? linear : *usage.statistics[0].node);
    std::map<HeadResult, size_t> totals;
    for (const Head& head : heads) {
      for (const auto& [result, value] :
           add_head(added, reader_, head, {wanted.begin(), wanted.end()}, is_split))
        totals[result] = totals.contains(result) ? added.sum(totals[result], value) : value;
    }
    for (const auto& [node, result, is_transposed] : usage.ends) {
      const size_t value = is_transposed ? added.transposed(totals[result]) : totals[result];
      added.replace(node->results[0], added.reshaped(value, node->call->result().shape));
    }
    const std::set<const Node*> replaced = replaced_by(usage);
    for (Node& node : graph_.nodes) {
      if (replaced.contains(&node) || (is_dispensable(node, usage) && !is_needed[node.results[0]]))
        node.call = nullptr;
    }
    std::move(added).finish();
  }

  Graph& graph_;
  Reader reader_;
  Forms forms_;
  std::vector<Statistic> statistics_;
  Gradients gradients_;
  std::map<const Node*, Usage> usages_;
};

}  // namespace

std::int64_t classes_of(const ops::Call& call) {
  static const std::array kNormalizers{&ops::entry("cross_entropy"),
                                       &ops::entry("cross_entropy_backward"),
                                       &ops::entry("log_softmax"), &ops::entry("logsumexp")};
  if (std::ranges::count(kNormalizers, call.entry) == 0) return 0;
  const ir::Shape& shape = call.type("self").shape;
  return shape.empty() ? 0 : shape.back();
}

std::vector<Miss> fuse_losses(Graph& graph) {
  std::vector<Miss> misses;
  do {
    misses.clear();
  } while (!widths_of(graph).empty() && Fusion(graph).fuse_one(misses));
  return misses;
}

std::vector<size_t> makers_of_held_logits(Graph graph) {
  std::vector<std::set<size_t>> makers;
  {
    const Fusion fusion(graph);
    for (const size_t output : fusion.held_values()) {
      fusion.add_makers(output, makers.emplace_back());
      std::erase(graph.outputs, output);
    }
  }
  if (makers.empty()) return {};
  fuse_losses(graph);
  std::set<size_t> unfused;
  for (const Node& node : graph.nodes) {
    if (is(&node, "mm") || is(&node, "addmm")) unfused.insert(node.source);
  }
  std::set<size_t> all;
  for (const std::set<size_t>& places : makers) {
    if (std::ranges::none_of(places, [&](size_t place) { return unfused.contains(place); }))
      all.insert(places.begin(), places.end());
  }
  return {all.begin(), all.end()};
}

}  // namespace wholeop::compiler

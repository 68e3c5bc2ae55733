#include "device/raising/match.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>
#include <string>
#include <typeinfo>
#include <unordered_map>
#include <utility>

namespace wholeop::device::raising {
namespace {

using torch::autograd::Edge;
using torch::autograd::Node;

/// Each function of the search calls `next` for each way in which it matches, until one says true.
using Next = c10::function_ref<bool()>;
using NextWithCoefficient = c10::function_ref<bool(double)>;

/// Bounds the search down a long chain of constant factors or casts.
constexpr int kMostFactorSteps = 8;

const Edge kNoEdge;

/// An operand, with the edge that its gradient leaves by.
struct Term {
  const Snapshot* tensor;
  const Edge* edge;
  const ir::Shape* frame;
  std::optional<double> number;
  double coefficient = 1;
  bool is_inverted = false;
};

Term term_of(const Use& use, const Step& step, const Node* node) {
  const bool has_edge = node != nullptr && use.edge && *use.edge < node->num_outputs();
  return {&use.tensor,        has_edge ? &node->next_edge(*use.edge) : &kNoEdge,
          &step.type().shape, use.number,
          use.coefficient,    use.is_inverted};
}

bool is_named(const Node& node, std::initializer_list<std::string_view> names) {
  // Making the name takes longer than the rest of a match.
  static auto& known = *new std::unordered_map<const std::type_info*, std::string>;
  const auto [found, is_new] = known.try_emplace(&typeid(node));
  // Other kinds of node take their names from the user, or from another node.
  if (is_new && std::string_view(typeid(node).name()).find("generated") != std::string_view::npos)
    found->second = node.name();
  return std::ranges::count(names, found->second) > 0;
}

/// Whether the node's op only rearranges, so that the layout of its result tells all that it did.
bool is_view(const Node& node) {
  return is_named(
      node, {"ViewBackward0", "UnsafeViewBackward0", "ReshapeAliasBackward0", "ExpandBackward0",
             "AliasBackward0", "CloneBackward0", "PermuteBackward0", "TransposeBackward0",
             "UnsqueezeBackward0", "SqueezeBackward0", "SqueezeBackward1", "SqueezeBackward2"});
}

c10::SymIntArrayRef shape_at(const Edge& edge) {
  return edge.function->input_metadata(edge.input_nr).shape_as_dim_vector();
}

/// The tensor that `part` would be that part of.
std::optional<Snapshot> whole_of(Snapshot part, Part which) {
  ops::Layout view{part.view.type(), part.view.strides(), part.view.offset()};
  if (view.strides.empty() || view.strides.back() <= 0) return std::nullopt;
  std::int64_t& stride = view.strides.back();
  std::int64_t& width = view.type.shape.back();
  if (which == Part::Even || which == Part::Odd) {
    if (stride % 2 != 0) return std::nullopt;
    stride /= 2;
  }
  if (which == Part::SecondHalf) view.offset -= width * stride;
  if (which == Part::Odd) view.offset -= stride;
  width *= 2;
  part.view = {view.type.dtype, view.type.shape, view.strides, view.offset};
  return part;
}

/// Whether the tensor shows a number for each row as a column, or as whole rows.
bool is_column_of(const Snapshot& tensor, const Step& step) {
  if ((step.ancestry & (bit_of(Op::Mean) | bit_of(Op::Norm))) == 0) return false;
  ir::Shape shape = tensor.type().shape;
  if (shape.empty() || (shape.back() != 1 && tensor.view.strides().back() != 0)) return false;
  shape.back() = 1;
  Snapshot column = tensor;
  column.view = {tensor.type().dtype, shape, tensor.view.strides(), tensor.view.offset()};
  if (shape != step.type().shape) shape.pop_back();
  return shape == step.type().shape && column.is_reshape();
}

class Search {
 public:
  Search(Leniency leniency, ir::DType dtype)
      : leniency_(leniency),
        // Models write out sqrt(2 / pi) to eight digits or more.
        tolerance_(leniency.rough_constants  ? 1e-2
                   : dtype == ir::DType::F64 ? 1e-15
                                             : 1e-7) {}

  bool match(const Pattern& pattern, const Term& term, Next next) {
    if (pattern->kind == Kind::Either) {
      return std::ranges::any_of(pattern->children,
                                 [&](const Pattern& choice) { return match(choice, term, next); });
    }
    const bool is_product = pattern->kind == Kind::Product;
    const std::span<const Pattern> all = is_product ? pattern->children : std::span(&pattern, 1);
    return product({all, (1U << all.size()) - 1}, term, kMostFactorSteps, [&](double coefficient) {
      return is_product ? std::isfinite(coefficient) && number(pattern, coefficient, next)
                        : is_near(coefficient, 1) && next();
    });
  }

  Match found;

 private:
  struct Factors {
    std::span<const Pattern> all;
    unsigned chosen;

    [[nodiscard]] const Pattern& first() const { return all[std::countr_zero(chosen)]; }
    [[nodiscard]] bool is_power(double exponent) const {
      if (chosen == 0 || std::popcount(chosen) != exponent) return false;
      for (size_t i = 0; i < all.size(); ++i) {
        if ((chosen >> i & 1U) != 0 && all[i] != first()) return false;
      }
      return true;
    }
  };

  [[nodiscard]] bool is_near(double given, double expected) const {
    return std::abs(given - expected) <= tolerance_ * std::abs(expected);
  }

  bool number(const Pattern& pattern, double given, Next next) {
    const std::optional<Number> name = pattern->free;
    if (!name) return is_near(given, pattern->number) && next();
    std::optional<double>& slot = found.numbers.at(*name);
    if (slot) return *slot == given && next();
    slot = given;
    if (next()) return true;
    slot.reset();
    return false;
  }

  /// Matches the term as these factors and any constant, which `next` gets.
  bool product(const Factors& factors, const Term& term, int steps, NextWithCoefficient next) {
    if (factors.chosen == 0) {
      return term.number &&
             next(term.coefficient * (term.is_inverted ? 1 / *term.number : *term.number));
    }
    const auto finish = [&] { return next(term.coefficient); };
    if (std::has_single_bit(factors.chosen) && factor(factors.first(), term, finish)) return true;
    return steps > 0 && inside(term, [&](const Step& step, const Node* node) {
             Term left = term_of(step.operands[0], step, node);
             const auto rest = [&](double found) { return next(term.coefficient * found); };
             const bool is_same =
                 step.op == Op::Cast ||
                 (step.op == Op::Add && step.operands[1].number == 0 && left.coefficient == 1);
             if (is_same || (step.op == Op::Power && step.number == -1)) {
               left.is_inverted = term.is_inverted == is_same;
               return product(factors, left, steps - 1, rest);
             }
             if (term.is_inverted) return false;
             if (step.op == Op::Power)
               return factors.is_power(step.number) && match(factors.first(), left, finish);
             return step.op == Op::Multiply &&
                    split(factors, left, term_of(step.operands[1], step, node), steps - 1, rest);
           });
  }

  bool split(const Factors& factors, const Term& left, const Term& right, int steps,
             NextWithCoefficient next) {
    for (unsigned taken = factors.chosen;; taken = (taken - 1) & factors.chosen) {
      // A side that takes no factor has to be a number.
      const bool may_match = taken != factors.chosen || right.number;
      const bool matches =
          may_match && product({factors.all, taken}, left, steps, [&](double first) {
            return product({factors.all, factors.chosen ^ taken}, right, steps,
                           [&](double second) { return next(first * second); });
          });
      if (matches || taken == 0) return matches;
    }
  }

  /// The term's coefficient is the caller's to check.
  bool factor(const Pattern& pattern, Term term, Next next) {
    term.coefficient = 1;
    if (pattern->kind == Kind::Either) return match(pattern, term, next);
    if (pattern->kind == Kind::Operation) return operation(pattern, term, next);
    if (term.is_inverted || term.tensor->id == 0) return false;
    return pattern->part == Part::All ? variable(pattern->name, term, next)
                                      : part(pattern, term, next);
  }

  bool operation(const Pattern& pattern, const Term& term, Next next) {
    if (term.is_inverted && pattern->op != Op::Power) return false;
    if (term.is_inverted && pattern->number == -1) {
      Term divisor = term;
      divisor.is_inverted = false;
      return match(pattern->children[0], divisor, next);
    }
    if (pattern->op == Op::DropLast) return before_last(pattern->children[0], term, next);
    return inside(term, [&](const Step& step, const Node* node) {
      if (step.op != pattern->op || step.operands.size() != pattern->children.size()) return false;
      return number(pattern, term.is_inverted ? -step.number : step.number, [&] {
        return operands(pattern, step, node, 0, false, next) ||
               (step.op == Op::Add && operands(pattern, step, node, 0, true, next));
      });
    });
  }

  /// Matches the tensor that the term is all but the last column of.
  bool before_last(const Pattern& pattern, Term term, Next next) {
    Snapshot whole = *term.tensor;
    ir::Shape shape = whole.type().shape;
    if (shape.empty()) return false;
    ++shape.back();
    whole.view = {whole.type().dtype, shape, whole.view.strides(), whole.view.offset()};
    if (!whole.is_reshape()) return false;
    term.tensor = &whole;
    const size_t nodes = found.nodes.size();
    const auto is_passed = [](const Node& node) {
      return is_view(node) || is_named(node, {"SliceBackward0"});
    };
    for (; term.edge->is_valid() && is_passed(*term.edge->function);
         term.edge = &term.edge->function->next_edge(0))
      found.nodes.push_back(term.edge->function.get());
    if (match(pattern, term, next)) return true;
    found.nodes.resize(nodes);
    return false;
  }

  bool operands(const Pattern& pattern, const Step& step, const Node* node, size_t index,
                bool is_swapped, Next next) {
    if (index == step.operands.size()) return next();
    return match(pattern->children[index],
                 term_of(step.operands[is_swapped ? 1 - index : index], step, node),
                 [&] { return operands(pattern, step, node, index + 1, is_swapped, next); });
  }

  /// A half tensor and its copy in float32 are the same variable.
  bool variable(Tensor name, Term term, Next next) {
    const size_t nodes = found.nodes.size();
    term.edge = past_aliases(term.edge);
    bool is_widened = false;
    const auto unwidened = [&](const Step& step, const Node* node) {
      is_widened = step.op == Op::Cast && step.type() == term.tensor->type() &&
                   step.type().dtype == ir::DType::F32 &&
                   is_half(step.operands[0].tensor.type().dtype);
      if (!is_widened) return false;
      Term source = term_of(step.operands[0], step, node);
      source.frame = term.frame;
      return variable(name, source, next);
    };
    if (inside(term, unwidened) || (!is_widened && bind(name, term, next))) return true;
    found.nodes.resize(nodes);
    return false;
  }

  bool bind(Tensor name, const Term& term, Next next) {
    std::optional<Bound>& slot = found.tensors.at(name);
    if (slot)
      return slot->tensor.equals(*term.tensor) &&
             (leniency_.across_graphs || slot->edge == *term.edge) && next();
    slot = {*term.tensor, *term.edge, *term.frame};
    if (next()) return true;
    slot.reset();
    return false;
  }

  /// Only a pattern that names both parts shows that the whole is a tensor of the model's.
  bool part(const Pattern& pattern, Term term, Next next) {
    const std::optional<Snapshot> whole = whole_of(*term.tensor, pattern->part);
    if (!whole) return false;
    term.tensor = &*whole;
    const size_t nodes = found.nodes.size();
    bool is_slice = true;
    if (Node* node = past_aliases(term.edge)->function.get()) {
      found.nodes.push_back(node);
      is_slice = is_named(*node, {"SliceBackward0", "SplitBackward0", "SplitWithSizesBackward0"});
      // Neighbours may also be picked from a view that has them in pairs.
      if (is_named(*node, {"SelectBackward0", "UnbindBackward0"}) &&
          node->next_edge(0).is_valid()) {
        node = found.nodes.emplace_back(past_aliases(&node->next_edge(0))->function.get());
        is_slice =
            is_named(*node, {"ViewBackward0", "UnsafeViewBackward0", "ReshapeAliasBackward0"});
      }
      is_slice =
          is_slice && shape_at(node->next_edge(0)) == c10::fromIntArrayRefSlow(whole->type().shape);
      if (is_slice) term.edge = &node->next_edge(0);
    }
    if (is_slice && variable(pattern->name, term, next)) return true;
    found.nodes.resize(nodes);
    return false;
  }

  /// `x[:, :]` is x.
  const Edge* past_aliases(const Edge* edge) {
    while (edge->is_valid() && is_named(*edge->function, {"AliasBackward0", "SliceBackward0"}) &&
           shape_at(*edge) == shape_at(edge->function->next_edge(0))) {
      found.nodes.push_back(edge->function.get());
      edge = &edge->function->next_edge(0);
    }
    return edge;
  }

  /// Visits the step that gave the term, with that step's autograd node.
  bool inside(const Term& term, c10::function_ref<bool(const Step&, const Node*)> visit) {
    const Step* const step = step_of(term.tensor->id);
    if (step == nullptr || (!found.steps.empty() && !leniency_.across_graphs &&
                            step->scope != found.steps.front()->scope))
      return false;
    const bool is_same = term.tensor->type() == step->type() && term.tensor->is_whole();
    const bool may_reshape = leniency_.through_reshapes || step->op == Op::Stack;
    if (!is_same && (!may_reshape || !term.tensor->is_reshape()) &&
        !is_column_of(*term.tensor, *step))
      return false;

    const size_t nodes = found.nodes.size();
    found.steps.push_back(step);
    Node* node = term.edge->function.get();
    while (node != nullptr && node != step->node && is_view(*node)) {
      found.nodes.push_back(node);
      node = node->next_edge(0).function.get();
    }
    if (node == step->node && (node == nullptr || node->sequence_nr() == step->node_number)) {
      if (node != nullptr) found.nodes.push_back(node);
      if (node != nullptr && step->is_raised) {
        node = node->next_edges().back().function.get();
        found.nodes.push_back(node);
      }
      if (visit(*step, node)) return true;
    } else if (leniency_.across_graphs && visit(*step, nullptr)) {
      return true;
    }
    found.steps.pop_back();
    found.nodes.resize(nodes);
    return false;
  }

  Leniency leniency_;
  double tolerance_;
};

}  // namespace

const Bound& Match::operator[](Tensor name) const {
  const std::optional<Bound>& bound = tensors.at(name);
  if (!bound) throw std::logic_error("a spelling lacks a tensor that its composite needs");
  return *bound;
}

std::optional<Match> find_match(const Pattern& pattern, Leniency leniency, const Use& result,
                                const Edge& edge, c10::function_ref<bool(const Match&)> accepts) {
  const ir::Type& type = result.tensor.type();
  Search search(leniency, type.dtype);
  const bool matches = search.match(pattern, {&result.tensor, &edge, &type.shape},
                                    [&] { return accepts(search.found); });
  return matches ? std::optional(std::move(search.found)) : std::nullopt;
}

}  // namespace wholeop::device::raising

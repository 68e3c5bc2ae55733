#include "compiler/fuse/statistics.h"

#include <algorithm>
#include <cmath>

namespace wholeop::compiler {
namespace {

using Node = Graph::Node;
using Kind = Statistic::Kind;
using Progress = Term::Progress;

ir::Shape one_for_each_row(ir::Shape shape) {
  shape.back() = 1;
  return shape;
}

bool reduces_rows(const Node& node) {
  const ir::Attribute* const dim = ir::find(node.call->attributes, "dim");
  const ir::Dims dims = dim != nullptr ? dim->integers() : ir::Dims();
  const std::int64_t last = node.call->operands[0].type.rank() - 1;
  return dims.empty() || std::ranges::count(dims, last) + std::ranges::count(dims, -1) > 0;
}

Term term_of(Statistic statistic, size_t upstream) {
  ir::Shape shape = one_for_each_row(statistic.node->call->result().shape);
  Term term{std::move(statistic), upstream, std::move(shape)};
  term.places = all_rows(ir::element_count(term.shape));
  return term;
}

/// From the rows of the wide gradient to the statistic's, each of which it must have once.
bool assign(const Term& term, const Logits& given, Logits& own) {
  own = given;
  own.rows.assign(ir::element_count(term.shape), kNoRow);
  for (size_t row = 0; row < term.places.size(); ++row) {
    const std::int64_t place = term.places[row];
    if (place != kNoRow && std::exchange(own.rows[place], given.rows[row]) != kNoRow) return false;
  }
  return std::ranges::count(own.rows, kNoRow) == 0;
}

bool pass_log_softmax(Term& term, const Form& output) {
  if (term.progress != Progress::Open || !assign(term, output.own, term.logits)) return false;
  term.progress = Progress::Logits;
  if (term.kind == Kind::Logit) term.kind = Kind::LogProbability;
  // The gradient of q * (log q - log p) is -q.
  if (term.kind == Kind::Divergence) term.factor = -term.factor;
  return true;
}

bool pass_tanh(Term& term, const Logits& output) {
  const Logits& own = term.logits;
  Logits squashed;
  // The cap has multiplied both numbers, and may have rounded them.
  return std::exchange(term.progress, Progress::Uncapped) == Progress::Logits &&
         output.softcap == 1 && own.softcap != 0 && assign(term, output, squashed) &&
         squashed.rows == own.rows && output.linear == own.linear &&
         std::abs(own.scale / own.softcap / output.scale - 1) < 1e-12;
}

}  // namespace

std::optional<Statistic> statistic_of(const Node& node, const Forms& forms) {
  const Form* const form = node.operands.empty() ? nullptr : forms.of(node.operands[0]);
  if (form == nullptr || !is_float(node.call->result().dtype)) return std::nullopt;
  const ir::Type& wide = node.call->operands[0].type;
  if (widened(wide.dtype) != widened(node.call->result().dtype)) return std::nullopt;
  const bool is_raw = form->kind == Form::Kind::Raw;
  const bool is_normalized = form->kind == Form::Kind::LogProbabilities;
  const auto taken = [&](Kind kind, size_t target = 0) {
    return Statistic{kind, &node, form->own, form->teacher, form->factor, target};
  };
  if (is(&node, "cross_entropy") && is_raw) return taken(Kind::CrossEntropy, node.operands[1]);
  if (is(&node, "nll_loss") && is_normalized && form->factor == 1 && wide.rank() == 2)
    return taken(Kind::CrossEntropy, node.operands[1]);
  if (is(&node, "logsumexp") && is_raw && is_along_rows(node)) return taken(Kind::Logsumexp);
  if (is(&node, "gather") && (is_raw || is_normalized) && is_along_rows(node) &&
      node.call->type("index") == ir::Type{ir::DType::I64, one_for_each_row(wide.shape)})
    return taken(is_raw ? Kind::Logit : Kind::LogProbability, node.operands[1]);
  if ((!is(&node, "sum") && !is(&node, "mean")) || !reduces_rows(node)) return std::nullopt;
  Statistic found = taken(is_normalized ? Kind::LogProbabilitySum : Kind::Divergence);
  if (form->kind == Form::Kind::CrossTerms) {
    found.kind = form->own == form->teacher ? Kind::Entropy : Kind::CrossTerms;
    if (found.kind == Kind::Entropy) found.teacher = {};
  } else if (!is_normalized && form->kind != Form::Kind::Divergence) {
    return std::nullopt;
  }
  if (is(&node, "mean")) found.factor /= static_cast<double>(wide.shape.back());
  return found;
}

void Gradients::add(const Node& node) {
  if (node.results.size() != 1 || node.operands.empty()) return;
  const size_t place = of(node.operands[0]) == nullptr && is(&node, "mul") ? 1 : 0;
  const Gradient* const given = of(node.operands[place]);
  if (given != nullptr && given->is_transposed) return;
  if (given != nullptr && is_transpose(&node) &&
      node.call->result().shape[0] == reader_.type(node.operands[0]).shape.back()) {
    gradients_.emplace(node.results[0], Gradient{given->terms, true});
    return;
  }
  if (!forms_.is_wide(node.call->result())) return;
  Terms terms = start(node);
  if (!terms) terms = weighted(node);
  if (!terms) terms = joined(node);
  if (!terms && given != nullptr) terms = carried(node, place, given->terms);
  if (terms) gradients_.emplace(node.results[0], Gradient{std::move(*terms)});
}

const Gradient* Gradients::of(size_t value) const {
  const auto found = gradients_.find(value);
  return found != gradients_.end() ? &found->second : nullptr;
}

Gradients::Terms Gradients::start(const Node& node) {
  const ir::Shape narrow = one_for_each_row(node.call->result().shape);
  if (is(&node, "cross_entropy_backward")) {
    const Form* const form = forms_.of(node.operands[1], Form::Kind::Raw);
    if (form == nullptr) return std::nullopt;
    Term term =
        term_of({Kind::CrossEntropy, &node, form->own, {}, 1, node.operands[2]}, node.operands[0]);
    term.progress = Progress::Logits;
    return std::vector{term};
  }
  if (is(&node, "nll_loss_backward") && narrow.size() == 2) {
    return std::vector{term_of(
        {.kind = Kind::CrossEntropy, .node = &node, .target = node.operands[2]}, node.operands[0])};
  }
  if (is(&node, "scatter_add") && is_along_rows(node) &&
      node.call->type("index") == ir::Type{ir::DType::I64, narrow} &&
      node.call->type("src").shape == narrow) {
    const Node* const base = reader_.links().producer(node.operands[0]);
    if (!is(base, "convert") || reader_.number(base->operands[0]) != 0) return std::nullopt;
    return std::vector{term_of({.kind = Kind::Logit, .node = &node, .target = node.operands[1]},
                               node.operands[2])};
  }
  if (is(&node, "read_view") && strides_of(node).back() == 0)
    return std::vector{term_of({Kind::LogProbabilitySum, &node}, node.results[0])};
  return std::nullopt;
}

/// Probabilities times a number for each row are the gradient of a logsumexp or of a divergence.
Gradients::Terms Gradients::weighted(const Node& node) {
  if (!is(&node, "mul")) return std::nullopt;
  const size_t place = forms_.of(node.operands[0], Form::Kind::Probabilities) != nullptr ? 0 : 1;
  const Form* const weights = forms_.of(node.operands[place], Form::Kind::Probabilities);
  const ir::Shape& shape = node.call->result().shape;
  if (weights == nullptr || reader_.type(node.operands[place]).shape != shape) return std::nullopt;
  const size_t other = node.operands[1 - place];
  const ir::Shape& given = reader_.type(other).shape;
  Term term = term_of({.node = &node}, other);
  if (const Gradient* const spread = of(other); spread != nullptr) {
    term = spread->terms[0];
    if (spread->terms.size() > 1 || spread->is_transposed || given != shape ||
        term.kind != Kind::LogProbabilitySum || term.progress != Progress::Open)
      return std::nullopt;
  } else if (!given.empty() && given.back() != 1) {
    return std::nullopt;
  }
  term.kind = Kind::Divergence;
  return assign(term, weights->own, term.teacher) ? Terms({term}) : std::nullopt;
}

Gradients::Terms Gradients::joined(const Node& node) {
  const ir::Shape& shape = node.call->result().shape;
  const bool is_sum = is(&node, "add");
  if (!is_sum && !is(&node, "cat")) return std::nullopt;
  const std::vector<size_t> parts(node.operands.begin(),
                                  is_sum ? node.operands.begin() + 2 : node.operands.end());
  const auto is_part = [&](size_t value) {
    return of(value) != nullptr && !of(value)->is_transposed &&
           (is_sum ? reader_.type(value).shape == shape
                   : reader_.type(value).shape.back() == shape.back());
  };
  if (!std::ranges::all_of(parts, is_part) || (is_sum && !is_plain_sum(reader_, node, "add")))
    return std::nullopt;
  const std::int64_t dim =
      is_sum
          ? 0
          : ops::wrap_dim(get(node.call->attributes, "dim").as<std::int64_t>(), std::ssize(shape));
  const std::int64_t outer = ir::element_count({shape.begin(), shape.begin() + dim});
  const std::int64_t rows = ir::element_count(shape) / shape.back();
  std::vector<Term> terms;
  std::int64_t first = 0;
  for (const size_t part : parts) {
    const std::int64_t inner = reader_.type(part).elements() / shape.back() / outer;
    Rows picks(rows, kNoRow);
    for (std::int64_t row = 0; row < outer * inner; ++row)
      picks[row / inner * (rows / outer) + first + row % inner] = row;
    for (const Term& term : of(part)->terms)
      terms.emplace_back(term).places = picked(term.places, picks);
    if (!is_sum) first += inner;
  }
  return terms;
}

Gradients::Terms Gradients::carried(const Node& node, size_t place, std::vector<Term> terms) {
  const auto each = [&](const auto& change) {
    return std::ranges::all_of(terms, change) ? Terms(std::move(terms)) : std::nullopt;
  };
  if (const std::optional<Rows> picks = reader_.rows_moved_by(node)) {
    for (Term& term : terms) term.places = picked(term.places, *picks);
    return terms;
  }
  const ir::Shape& shape = node.call->result().shape;
  if (reader_.type(node.operands[place]).shape != shape) return std::nullopt;
  if (const std::optional<double> factor = factor_of(reader_, node, place)) {
    for (Term& term : terms) term.factor *= *factor;
    return terms;
  }
  if (const std::optional<ir::DType> rounding = rounding_of(node)) {
    return each([&](Term& term) {
      const ir::DType earlier =
          is_half(*rounding) ? std::exchange(term.rounding, *rounding) : *rounding;
      return !is_half(earlier) || earlier == *rounding;
    });
  }
  const Form* const output = node.operands.size() == 2 ? forms_.of(node.operands[1]) : nullptr;
  if (output == nullptr || reader_.type(node.operands[1]).shape != shape) return std::nullopt;
  if (is(&node, "log_softmax_backward") && is_along_rows(node) &&
      output->kind == Form::Kind::LogProbabilities && output->factor == 1)
    return each([&](Term& term) { return pass_log_softmax(term, *output); });
  if (is(&node, "tanh_backward") && output->kind == Form::Kind::Raw)
    return each([&](Term& term) { return close(term) && pass_tanh(term, output->own); });
  return std::nullopt;
}

bool Gradients::close(Term& term) {
  if (term.progress != Progress::Open) return true;
  term.progress = Progress::Logits;
  if (term.kind == Kind::Divergence) {
    term.kind = Kind::Logsumexp;
    term.logits = std::exchange(term.teacher, {});
    return true;
  }
  // Any logits would give this gradient, and those that were gathered have a head already.
  const auto gathered = std::ranges::find_if(taken_, [&](const Statistic& each) {
    return each.kind == Kind::Logit && reader_.are_same(each.target, term.target);
  });
  if (term.kind != Kind::Logit || gathered == taken_.end()) return false;
  term.logits = gathered->logits;
  return true;
}

std::optional<std::vector<Term>> Gradients::of_products(const Gradient& gradient) {
  std::vector<Term> terms = gradient.terms;
  for (Term& term : terms) {
    if (!close(term)) return std::nullopt;
    const Logits& own = term.logits;
    const ir::Type& products = own.linear->call->result();
    Logits reached;
    if (own.linear != terms[0].logits.linear || std::ssize(term.places) != products.shape[0] ||
        (term.progress == Progress::Uncapped) != (own.softcap != 0) ||
        (is_half(term.rounding) && term.rounding != products.dtype) ||
        !assign(term, {.rows = all_rows(products.shape[0])}, reached) || reached.rows != own.rows)
      return std::nullopt;
    // A fused op multiplies by the scale itself.
    term.factor /= own.scale;
  }
  return terms;
}

}  // namespace wholeop::compiler

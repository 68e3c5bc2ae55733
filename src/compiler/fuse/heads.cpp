#include "compiler/fuse/heads.h"

#include <algorithm>
#include <array>
#include <limits>

namespace wholeop::compiler {
namespace {

using Node = Graph::Node;
using Kind = Statistic::Kind;

constexpr size_t kLogsumexp = 4;
constexpr size_t kLogProbabilitySum = 5;
constexpr size_t kEntropy = 6;
constexpr size_t kTeacherEntropy = 4;

bool is_gathered(const Statistic& each) {
  return each.kind == Kind::LogProbability || each.kind == Kind::Logit;
}
bool decides_loss(const Statistic& each) {
  return each.kind != Kind::Logsumexp && each.kind != Kind::LogProbabilitySum &&
         each.kind != Kind::Entropy;
}

/// Where each of `rows` is among `all`, or kNoRow.
Rows places_in(const Rows& all, const Rows& rows) {
  Rows places(std::max(std::ranges::max(all), std::ranges::max(rows)) + 1, kNoRow);
  for (size_t i = 0; i < all.size(); ++i) places[all[i]] = static_cast<std::int64_t>(i);
  return picked(places, rows);
}

/// The operand after the target.
std::optional<size_t> class_weight_of(const Statistic& each) {
  const auto place =
      each.kind == Kind::CrossEntropy ? each.node->call->find("weight") : std::nullopt;
  return place ? std::optional(each.node->operands[*place]) : std::nullopt;
}

/// Of a cross_entropy or an nll_loss, or of its gradient.
ir::Attributes settings_of(const Statistic& each) {
  ir::Attributes attributes = each.node->call->attributes;
  if (ir::find(attributes, "label_smoothing") == nullptr)
    attributes.push_back({"label_smoothing", 0.0});
  return attributes;
}

bool have_one_loss(Reader& reader, const Statistic& a, const Statistic& b) {
  if (a.logits.rows != b.logits.rows) return false;
  if (a.teacher.linear != nullptr) return a.teacher == b.teacher;
  if (is_gathered(a)) return is_gathered(b) && reader.are_same(a.target, b.target);
  const auto is_shared = [&](const char* name) {
    return to_string(get(settings_of(a), name)) == to_string(get(settings_of(b), name));
  };
  const auto first = class_weight_of(a);
  const auto second = class_weight_of(b);
  return b.kind == a.kind && reader.are_same(a.target, b.target) &&
         (first && second ? reader.are_same(*first, *second) : first == second) &&
         std::ranges::all_of(std::array{"reduction", "ignore_index", "label_smoothing"}, is_shared);
}

bool takes(Reader& reader, const Head& head, const Statistic& each) {
  if (!head.logits.is_like(each.logits)) return false;
  if (decides_loss(each))
    return head.leader != nullptr && have_one_loss(reader, *head.leader, each);
  return head.teacher.linear == nullptr &&
         RowLayout::of(places_in(head.logits.rows, each.logits.rows));
}

class HeadBuilder {
 public:
  HeadBuilder(Additions& added, const Reader& reader, const Head& head)
      : added_(added),
        reader_(reader),
        head_(head),
        linear_(*head.logits.linear),
        is_entropy_(head.leader != nullptr && head.leader->kind == Kind::CrossEntropy),
        by_row_{widened(linear_.call->result().dtype), {std::ssize(head.logits.rows)}} {
    if (head.teacher.linear == nullptr) attributes_ = loss_attributes();
    add_layer(head.logits, "");
    if (head.teacher.linear != nullptr) {
      add_layer(head.teacher, "teacher_");
      return;
    }
    operands_.emplace_back("target", head.leader != nullptr
                                         ? added.reshaped(head.leader->target, by_row_.shape)
                                         : added.zeros({ir::DType::I64, by_row_.shape}));
    if (const auto weight = head.leader != nullptr ? class_weight_of(*head.leader) : std::nullopt)
      operands_.emplace_back("class_weight", *weight);
  }

  /// Gives the results by their places.
  std::map<size_t, size_t> call(bool gives_statistics, const std::vector<HeadResult>& wanted) {
    std::map<size_t, ir::Type> types;
    for (const Statistic* each : head_.statistics) {
      for (const auto& [place, sign] : gives_statistics ? parts_of(*each) : Parts())
        types[place] = each->kind == Kind::CrossEntropy ? each->node->call->result() : by_row_;
    }
    const ir::Type& input = added_.type(operands_[0].second);
    const ir::Type& weight = added_.type(operands_[1].second);
    for (const HeadResult result : wanted) {
      types[result] = result == kGradInput    ? input
                      : result == kGradWeight ? weight
                                              : ir::Type{input.dtype, {weight.shape[0]}};
    }
    if (types.empty()) return {};
    Additions::Operands operands = operands_;
    if (!wanted.empty()) add_upstreams(operands);
    ops::Call call{.entry = &ops::entry(head_.teacher.linear != nullptr ? "linear_kl_div"
                                                                        : "linear_cross_entropy"),
                   .attributes = attributes_,
                   .precision = linear_.call->precision,
                   .has_optional_operands = true};
    for (const auto& [place, type] : types) call.results.push_back({place, type});
    Node& node = added_.add(std::move(call), operands);
    if (head_.leader != nullptr) {
      node.checked_at = head_.leader->node->checked_at;
      node.source = head_.leader->node->source;
    }
    std::map<size_t, size_t> results;
    for (const ops::Result& result : node.call->results)
      results.emplace(result.index, node.results[results.size()]);
    return results;
  }

  void replace(const Statistic& statistic, const std::map<size_t, size_t>& results) {
    const Node& node = *statistic.node;
    const ir::Type& wanted = node.call->result();
    if (statistic.kind == Kind::CrossEntropy)
      return added_.replace(node.results[0], results.at(kLoss));
    std::optional<size_t> total;
    for (const auto& [place, sign] : parts_of(statistic))
      add_to(total, added_.scaled(results.at(place), sign * statistic.factor));
    size_t value = added_.taken(total.value_or(0), rows_of(statistic));
    if (is(&node, "sum") || is(&node, "mean")) {
      ir::Shape shape = node.call->operands[0].type.shape;
      shape.back() = 1;
      ops::Call reduction = *node.call;
      reduction.original = nullptr;
      value =
          added_.add(std::move(reduction), {{"self", added_.reshaped(value, shape)}}).results[0];
    }
    added_.replace(node.results[0], added_.converted(added_.reshaped(value, wanted.shape), wanted));
  }

 private:
  /// The results that add up to a statistic, each with its sign.
  using Parts = std::vector<std::pair<size_t, double>>;

  static Parts parts_of(const Statistic& each) {
    if (each.kind == Kind::LogProbability) return {{kLoss, -1}};
    if (each.kind == Kind::Logit) return {{kLoss, -1}, {kLogsumexp, 1}};
    if (each.kind == Kind::Logsumexp) return {{kLogsumexp, 1}};
    if (each.kind == Kind::Entropy) return {{kEntropy, -1}};
    if (each.kind == Kind::CrossTerms) return {{kLoss, -1}, {kTeacherEntropy, -1}};
    return {{each.kind == Kind::LogProbabilitySum ? kLogProbabilitySum : size_t{kLoss}, 1}};
  }

  [[nodiscard]] Rows rows_of(const Statistic& each) const {
    return places_in(head_.logits.rows, each.logits.rows);
  }

  void add_to(std::optional<size_t>& total, size_t value) {
    total = total ? added_.sum(*total, value) : value;
  }

  [[nodiscard]] ir::Attributes loss_attributes() const {
    if (is_entropy_) return settings_of(*head_.leader);
    return {{"reduction", std::string("none")},
            {"ignore_index", std::numeric_limits<std::int64_t>::min()},
            {"label_smoothing", 0.0}};
  }

  void add_layer(const Logits& logits, const std::string& prefix) {
    const std::vector<size_t>& given = logits.linear->operands;
    operands_.emplace_back(prefix + "input", added_.taken(given[given.size() - 2], logits.rows));
    operands_.emplace_back(prefix + "weight", added_.transposed(given.back()));
    if (given.size() > 2) operands_.emplace_back(prefix + "bias", given[0]);
    if (logits.scale != 1) attributes_.push_back({prefix + "scale", logits.scale});
    if (logits.softcap != 0) attributes_.push_back({prefix + "softcap", logits.softcap});
  }

  /// With a number for each row of the head.
  size_t upstream_of(const Term& term) {
    size_t value = term.upstream;
    if (const Node* const view = reader_.links().producer(value);
        !added_.type(value).shape.empty() && added_.type(value).shape.back() > 1) {
      ops::Call narrow = *view->call;
      narrow.results[0].type.shape = term.shape;
      Additions::Operands operands{{"base", view->operands[0]}};
      if (view->operands.size() > 1) operands.emplace_back("offset", view->operands[1]);
      value = added_.add(std::move(narrow), operands).results[0];
    }
    value = added_.reshaped(added_.converted(value, {by_row_.dtype, term.shape}),
                            {ir::element_count(term.shape)});
    const Rows rows = rows_of(term);
    return rows == all_rows(by_row_.shape[0]) ? value
                                              : added_.put(added_.zeros(by_row_), value, rows);
  }

  void add_upstreams(Additions::Operands& operands) {
    std::map<size_t, std::optional<size_t>> totals;
    for (const Term* term : head_.terms) {
      const size_t upstream =
          term->kind == Kind::CrossEntropy ? term->upstream : upstream_of(*term);
      for (const auto& [place, sign] : parts_of(*term))
        add_to(totals[place], added_.scaled(upstream, sign * term->factor));
    }
    for (const auto& [place, total] : totals) {
      operands.emplace_back(place == kLoss        ? "grad_output"
                            : place == kLogsumexp ? "grad_logsumexp"
                                                  : "grad_log_prob_sum",
                            total.value_or(0));
    }
  }

  Additions& added_;
  const Reader& reader_;
  const Head& head_;
  const Node& linear_;
  bool is_entropy_;
  ir::Type by_row_;
  Additions::Operands operands_;
  ir::Attributes attributes_;
};

}  // namespace

std::optional<std::vector<Head>> heads_for(Reader& reader, const std::vector<Statistic>& statistics,
                                           const std::vector<Term>& terms) {
  std::vector<Head> heads;
  const auto head_of = [&](const Statistic& each) -> Head& {
    const auto found =
        std::ranges::find_if(heads, [&](const Head& head) { return takes(reader, head, each); });
    if (found != heads.end()) return *found;
    return heads.emplace_back(each.logits, each.teacher, decides_loss(each) ? &each : nullptr);
  };
  // The others join a head that has their rows.
  for (const bool leads : {true, false}) {
    for (const Statistic& each : statistics) {
      if (decides_loss(each) == leads) head_of(each).statistics.push_back(&each);
    }
    for (const Term& each : terms) {
      if (decides_loss(each) == leads) head_of(each).terms.push_back(&each);
    }
  }
  const auto has_views = [](const Head& head) {
    return RowLayout::of(head.logits.rows) &&
           (head.teacher.linear == nullptr || RowLayout::of(head.teacher.rows));
  };
  return std::ranges::all_of(heads, has_views) ? std::optional(std::move(heads)) : std::nullopt;
}

std::map<HeadResult, size_t> add_head(Additions& added, const Reader& reader, const Head& head,
                                      const std::vector<HeadResult>& wanted, bool is_split) {
  HeadBuilder builder(added, reader, head);
  const std::vector<HeadResult> own = head.terms.empty() ? std::vector<HeadResult>() : wanted;
  std::map<size_t, size_t> results = builder.call(true, is_split ? std::vector<HeadResult>() : own);
  for (const Statistic* each : head.statistics) builder.replace(*each, results);
  if (is_split) results = builder.call(false, own);

  std::map<HeadResult, size_t> gradients;
  for (const HeadResult result : own) gradients[result] = results.at(result);
  const std::vector<size_t>& operands = head.logits.linear->operands;
  const ir::Type& input = added.type(operands[operands.size() - 2]);
  if (gradients.contains(kGradInput) && head.logits.rows != all_rows(input.shape[0]))
    gradients[kGradInput] = added.put(added.zeros(input), gradients[kGradInput], head.logits.rows);
  return gradients;
}

}  // namespace wholeop::compiler

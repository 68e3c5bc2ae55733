#include "compiler/fuse/logits.h"

#include <cmath>

namespace wholeop::compiler {
namespace {

using Node = Graph::Node;
using enum Form::Kind;

bool is_linear(const Node& node) {
  if (!is(&node, "mm") && !is(&node, "addmm")) return false;
  const auto& operands = node.call->operands;
  if (node.call->result().rank() != 2 || operands.back().type.elements() == 0) return false;
  const auto is_one = [&](const char* name) {
    return get(node.call->attributes, name).number() == 1;
  };
  return is(&node, "mm") || (operands[0].type.shape == ir::Shape{node.call->result().shape[1]} &&
                             is_one("alpha") && is_one("beta"));
}

std::optional<Form> scaled(Form form, double factor) {
  if (form.kind == LogProbabilities) {
    form.factor *= factor;
    return form;
  }
  if (form.kind != Raw) return std::nullopt;
  form.own.scale *= factor;
  form.own.softcap *= factor;
  return form;
}

}  // namespace

void Forms::add(const Node& node) {
  if (node.results.size() != 1 || node.operands.empty() || !is_wide(node.call->result())) return;
  if (std::optional<Form> form = form_of(node)) forms_.emplace(node.results[0], std::move(*form));
}

const Form* Forms::of(size_t value, std::optional<Form::Kind> kind) const {
  const auto found = forms_.find(value);
  return found != forms_.end() && kind.value_or(found->second.kind) == found->second.kind
             ? &found->second
             : nullptr;
}

std::optional<Form> Forms::form_of(const Node& node) {
  if (is_linear(node))
    return Form{.own = {.linear = &node, .rows = all_rows(node.call->result().shape[0])}};
  const size_t place = of(node.operands[0]) == nullptr && is(&node, "mul") ? 1 : 0;
  const Form* const given = of(node.operands[place]);
  if (given == nullptr) return std::nullopt;
  if (is(&node, "read_view")) {
    const std::optional<Rows> picks = reader_.rows_moved_by(node);
    if (!picks) return std::nullopt;
    Form form = *given;
    form.own.rows = picked(form.own.rows, *picks);
    if (form.teacher.linear != nullptr) form.teacher.rows = picked(form.teacher.rows, *picks);
    return form;
  }
  if (reader_.type(node.operands[place]).shape != node.call->result().shape) return std::nullopt;
  if (const auto factor = factor_of(reader_, node, place)) return scaled(*given, *factor);
  return node.operands.size() == 1 ? of_one(node, *given) : of_two(node, *given);
}

std::optional<Form> Forms::of_one(const Node& node, Form form) {
  // A fused op rounds to the linear layer's type, and to no other.
  if (const std::optional<ir::DType> rounding = rounding_of(node)) {
    const bool is_kept = !is_half(*rounding) || *rounding == form.own.linear->call->result().dtype;
    return is_kept ? std::optional(form) : std::nullopt;
  }
  if (form.kind == Raw && is(&node, "tanh") && form.own.softcap == 0) {
    form.own.softcap = 1;
  } else if (form.kind == Raw && is(&node, "log_softmax") && is_along_rows(node)) {
    form.kind = LogProbabilities;
  } else if ((form.kind == Raw && is(&node, "softmax") && is_along_rows(node)) ||
             (form.kind == LogProbabilities && form.factor == 1 && is(&node, "exp"))) {
    form.kind = Probabilities;
  } else {
    return std::nullopt;
  }
  return form;
}

std::optional<Form> Forms::of_two(const Node& node, const Form& left) {
  const size_t second = node.operands[1];
  const Form* const right = of(second);
  ir::Shape shape = node.call->result().shape;
  if (right == nullptr) {
    const Node* const total = reader_.links().producer(reader_.source_of(second));
    const Form* const summed = is(total, "logsumexp") ? of(total->operands[0], Raw) : nullptr;
    shape.back() = 1;
    if (left.kind != Raw || summed == nullptr || summed->own != left.own ||
        !is_along_rows(*total) || reader_.type(second).shape != shape ||
        !is_plain_sum(reader_, node, "sub"))
      return std::nullopt;
    return Form{LogProbabilities, left.own};
  }
  if (reader_.type(second).shape != shape || left.factor != 1 || right->factor != 1)
    return std::nullopt;
  const auto are = [&](Form::Kind a, Form::Kind b) { return left.kind == a && right->kind == b; };
  if (is(&node, "xlogy") && are(Probabilities, Probabilities))
    return Form{CrossTerms, right->own, left.own};
  if (is_plain_sum(reader_, node, "sub")) {
    if (are(LogProbabilities, LogProbabilities)) return Form{LogRatio, right->own, left.own};
    if (are(CrossTerms, CrossTerms) && left.own == left.teacher && left.own == right->teacher)
      return Form{Divergence, right->own, left.own};
  }
  const auto [weights, terms] =
      left.kind == Probabilities ? std::pair(&left, right) : std::pair(right, &left);
  if (!is(&node, "mul") || weights->kind != Probabilities) return std::nullopt;
  if (terms->kind == LogProbabilities) return Form{CrossTerms, terms->own, weights->own};
  if (terms->kind == LogRatio && terms->teacher == weights->own)
    return Form{Divergence, terms->own, weights->own};
  return std::nullopt;
}

bool is_along_rows(const Node& node) {
  const ir::Attribute* const dim = ir::find(node.call->attributes, "dim");
  if (dim == nullptr) return false;
  const ir::Dims dims =
      dim->as_if<ir::List>() != nullptr ? dim->integers() : ir::Dims{dim->as<std::int64_t>()};
  const std::int64_t rank = node.call->operands[0].type.rank();
  return dims.size() == 1 && ops::wrap_dim(dims[0], rank) == rank - 1;
}

std::optional<ir::DType> rounding_of(const Node& node) {
  if (!is(&node, "convert")) return std::nullopt;
  const ir::Type& from = node.call->type("self");
  const ir::Type& to = node.call->result();
  if (from.shape != to.shape || widened(from.dtype) != widened(to.dtype)) return std::nullopt;
  return is_half(to.dtype) ? to.dtype : ir::DType::F32;
}

std::optional<double> factor_of(Reader& reader, const Node& node, size_t place) {
  if (is(&node, "neg")) return -1;
  if (!is(&node, "mul") && (!is(&node, "div") || place != 0)) return std::nullopt;
  const std::optional<double> number = reader.number(node.operands[1 - place]);
  if (!number || !std::isnormal(static_cast<float>(*number))) return std::nullopt;
  return is(&node, "mul") ? *number : 1 / *number;
}

bool is_plain_sum(Reader& reader, const Node& node, std::string_view name) {
  return is(&node, name) && reader.number(node.operands[node.call->index_of("alpha")]) == 1;
}

}  // namespace wholeop::compiler

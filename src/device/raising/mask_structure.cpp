#include "device/raising/mask_structure.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <string_view>
#include <tuple>
#include <utility>

#include "ops/catalogue.h"

namespace wholeop::device::raising {
namespace {

using enum Spread::Axis;

/// Bounds the search, which would visit a value that is read twice as often.
constexpr int kMostVisits = 256;
/// Sums of numbers under this cannot overflow an int32.
constexpr double kLargestIndex = 0x1p28;

std::string_view op_of(const Spread& x) {
  return x.value->node ? std::string_view(x.value->node->call->entry->name) : "";
}

bool follows(const Spread& x, Spread::Axis axis) { return std::ranges::count(x.axes, axis) > 0; }

Spread broadcast(const trace::ValueRef& value, const std::vector<Spread::Axis>& axes) {
  Spread found{value, {axes.end() - value->type.rank(), axes.end()}};
  for (size_t dim = 0; dim < found.axes.size(); ++dim) {
    if (value->type.shape[dim] == 1) found.axes[dim] = kNone;
  }
  return found;
}

Spread operand_of(const Spread& x, std::string_view name) {
  const trace::Node& node = *x.value->node;
  return broadcast(node.operands[node.call->index_of(name)], x.axes);
}

/// For a view that only broadcasts and transposes.
std::optional<Spread> base_of(const Spread& view) {
  const trace::Node& node = *view.value->node;
  const trace::ValueRef& base = node.operands[0];
  if (node.operands.size() > 1 || base->type.dtype != view.value->type.dtype) return std::nullopt;
  const ir::Dims& strides = get(node.call->attributes, "strides").as<ir::DenseArray>().values;
  const ir::Dims& stored = get(node.call->attributes, "base_strides").as<ir::DenseArray>().values;
  Spread found{base, std::vector(stored.size(), kNone)};
  std::int64_t elements = 1;
  for (size_t dim = 0; dim < strides.size(); ++dim) {
    const std::int64_t size = view.value->type.shape[dim];
    if (size == 1 || strides[dim] == 0) continue;
    size_t own = 0;
    while (own < stored.size() && (stored[own] != strides[dim] || base->type.shape[own] != size))
      ++own;
    if (own == stored.size() || found.axes[own] != kNone) return std::nullopt;
    found.axes[own] = view.axes[dim];
    elements *= size;
  }
  return elements == base->type.elements() ? std::optional(found) : std::nullopt;
}

/// Past the views and copies that change no number.
Spread bare(Spread x) {
  while (true) {
    std::optional<Spread> next;
    if (op_of(x) == "read_view") next = base_of(x);
    if (op_of(x) == "convert") {
      const ir::Type& from = x.value->node->operands[0]->type;
      const ir::Type& to = x.value->type;
      const bool widens = from.dtype == ir::DType::I32 && to.dtype == ir::DType::I64;
      if ((from.dtype == to.dtype || widens) && from.rank() <= to.rank() &&
          (from.shape == to.shape || from.elements() < to.elements()))
        next = operand_of(x, "self");
    }
    if (!next) return x;
    x = std::move(*next);
  }
}

std::optional<double> constant_of(const trace::ValueRef& value) {
  if (value->number) return ir::number_as<double>(*value->number);
  if (value->known) return value->known;
  const std::string_view op = op_of({value});
  if (op != "convert" && op != "read_view") return std::nullopt;
  const trace::ValueRef& given = value->node->operands[0];
  const auto number =
      op == "convert" || given->type.dtype == value->type.dtype ? constant_of(given) : std::nullopt;
  return number ? std::optional(rounded(*number, value->type.dtype)) : std::nullopt;
}

/// `query * q + key * k + constant`, for the positions `q` and `k` of a query and a key.
struct Affine {
  [[nodiscard]] Affine plus(const Affine& other, double factor) const {
    return {query + factor * other.query, key + factor * other.key,
            constant + factor * other.constant};
  }

  double query = 0;
  double key = 0;
  double constant = 0;
};

class Analysis {
 public:
  /// For a mask that is added to the scores.
  bool add_floats(const Spread& given, ir::DType narrowest) {
    const Spread x = bare(given);
    const std::string_view op = op_of(x);
    const ir::DType dtype = x.value->type.dtype;
    if (!is_float(dtype) || ++visits_ > kMostVisits) return false;
    if (byte_width(dtype) < byte_width(narrowest) || dtype == ir::DType::F16) narrowest = dtype;
    if (op == "convert")
      return x.value->node->operands[0]->type.shape == x.value->type.shape &&
             add_floats(operand_of(x, "self"), narrowest);
    if (op != "where" && op != "masked_fill") return false;
    const auto on_true = constant_of(operand_of(x, op == "where" ? "self" : "value").value);
    const auto on_false = constant_of(operand_of(x, op == "where" ? "other" : "self").value);
    if (!on_true || !on_false || (*on_true != 0 && *on_false != 0)) return false;
    found.hidden = rounded(rounded(*on_true + *on_false, dtype), narrowest);
    return require(operand_of(x, op == "where" ? "condition" : "mask"), *on_true != 0);
  }

  MaskStructure found;

 private:
  /// Notes that a key is visible only where `given` is true, or with `is_negated` false.
  bool require(const Spread& given, bool is_negated) {
    const Spread x = bare(given);
    const std::string_view op = op_of(x);
    if (x.value->type.dtype != ir::DType::Bool || ++visits_ > kMostVisits) return false;
    if (const auto constant = constant_of(x.value)) return (*constant == 0) == is_negated;
    if (!follows(x, kQueryAxis) && !follows(x, kHeadAxis)) {
      found.key_masks.push_back({x, is_negated});
      return true;
    }
    if (op == "bitwise_not" || op == "logical_not")
      return require(operand_of(x, "self"), !is_negated);
    const bool is_joined = is_negated ? op == "bitwise_or" || op == "logical_or"
                                      : op == "bitwise_and" || op == "logical_and" || op == "mul";
    if (is_joined)
      return require(operand_of(x, "self"), is_negated) &&
             require(operand_of(x, "other"), is_negated);
    if (op == "tril" || op == "triu") return require_triangle(x, is_negated);
    if (op == (is_negated ? "ne" : "eq"))
      return require_equal(bare(operand_of(x, "self")), bare(operand_of(x, "other")));
    if (op != "lt" && op != "le" && op != "gt" && op != "ge") return false;
    const bool is_less = op.starts_with('l') != is_negated;
    return require_at_most(operand_of(x, is_less ? "self" : "other"),
                           operand_of(x, is_less ? "other" : "self"),
                           op.ends_with('t') != is_negated ? 1 : 0);
  }

  bool require_triangle(const Spread& x, bool is_negated) {
    if (x.axes.back() != kKeyAxis || x.axes[x.axes.size() - 2] != kQueryAxis) return false;
    const double diagonal = get(x.value->node->call->attributes, "diagonal").number();
    const double sign = (op_of(x) == "tril") != is_negated ? 1 : -1;
    const Spread kept = operand_of(x, "self");
    return measure(kQueryAxis, std::nullopt) && measure(kKeyAxis, std::nullopt) &&
           (is_negated ? constant_of(kept.value) == 1 : require(kept, false)) &&
           require_not_positive({-sign, sign, -sign * diagonal + (is_negated ? 1 : 0)});
  }

  bool require_equal(Spread a, Spread b) {
    if (follows(a, kKeyAxis)) std::swap(a, b);
    const auto is_segment = [](const Spread& x, Spread::Axis other) {
      const ir::DType dtype = x.value->type.dtype;
      return (is_integer(dtype) || dtype == ir::DType::Bool) && !x.value->number &&
             !follows(x, kHeadAxis) && !follows(x, other);
    };
    if (!found.segments.empty() || !is_segment(a, kKeyAxis) || !is_segment(b, kQueryAxis) ||
        a.value->type.dtype != b.value->type.dtype)
      return false;
    found.segments = {a, b};
    return true;
  }

  /// `low + margin <= high`
  bool require_at_most(const Spread& low, const Spread& high, double margin) {
    const std::optional<Affine> limit = affine_of(high);
    const bool is_distance = op_of(bare(low)) == "abs";
    const std::optional<Affine> x = affine_of(is_distance ? operand_of(bare(low), "self") : low);
    if (!limit || !x) return false;
    const Affine rest = Affine{.constant = margin}.plus(*limit, -1);
    return require_not_positive(rest.plus(*x, 1)) &&
           (!is_distance || require_not_positive(rest.plus(*x, -1)));
  }

  bool require_not_positive(const Affine& x) {
    const bool are_numbers = !found.positions[0] && !found.positions[1];
    if (are_numbers && x.query <= 0 && x.key <= 0 && x.constant <= 0) return true;
    if (std::abs(x.key) != 1 || x.query != -x.key || std::abs(x.constant) > kLargestIndex)
      return false;
    std::optional<std::int64_t>& side = x.key > 0 ? found.right : found.left;
    const auto distance = static_cast<std::int64_t>(-x.constant);
    side = std::min(side.value_or(distance), distance);
    return true;
  }

  /// All conditions must measure an axis in the same positions.
  bool measure(Spread::Axis axis, const std::optional<Spread>& positions) {
    std::optional<Spread>& own = found.positions.at(axis - kQueryAxis);
    if (!std::exchange(is_measured_.at(axis - kQueryAxis), true)) own = positions;
    return own && positions ? own->value == positions->value && own->axes == positions->axes
                            : !own && !positions;
  }

  std::optional<Affine> affine_of(const Spread& given) {
    const Spread x = bare(given);
    const std::string_view op = op_of(x);
    const ir::DType dtype = x.value->type.dtype;
    if ((dtype != ir::DType::I64 && dtype != ir::DType::I32) || ++visits_ > kMostVisits)
      return std::nullopt;
    const auto number = [&](std::string_view name) {
      return constant_of(operand_of(x, name).value);
    };
    const auto before = std::pair(found.positions, is_measured_);
    std::optional<Affine> sum;
    if (const auto constant = constant_of(x.value)) {
      sum = {.constant = *constant};
    } else if (op == "arange" && x.axes.size() == 1 && x.axes[0] >= kQueryAxis &&
               number("step") == 1 && (x.axes[0] == kNone || measure(x.axes[0], std::nullopt))) {
      sum = {x.axes[0] == kQueryAxis ? 1.0 : 0.0, x.axes[0] == kKeyAxis ? 1.0 : 0.0,
             number("start").value_or(NAN)};
    } else if ((op == "add" || op == "sub") && number("alpha") == 1) {
      const auto a = affine_of(operand_of(x, "self"));
      const auto b = affine_of(operand_of(x, "other"));
      if (a && b) sum = a->plus(*b, op == "add" ? 1 : -1);
    }
    const auto is_small = [](const Affine& each) {
      return std::abs(each.constant) < kLargestIndex &&
             std::abs(each.query) + std::abs(each.key) <= 2;
    };
    if (sum && is_small(*sum)) return sum;
    std::tie(found.positions, is_measured_) = before;
    const bool is_query = follows(x, kQueryAxis);
    if (is_query == follows(x, kKeyAxis) || follows(x, kHeadAxis) ||
        !measure(is_query ? kQueryAxis : kKeyAxis, x))
      return std::nullopt;
    return Affine{is_query ? 1.0 : 0.0, is_query ? 0.0 : 1.0};
  }

  int visits_ = 0;
  std::array<bool, 2> is_measured_{};
};

}  // namespace

double rounded(double number, ir::DType dtype) {
  if (dtype == ir::DType::Bool) return number != 0 ? 1 : 0;
  if (is_integer(dtype)) return std::trunc(number);
  const auto single = static_cast<float>(number);
  if (dtype == ir::DType::F16) return c10::Half(single);
  if (dtype == ir::DType::BF16) return c10::BFloat16(single);
  return dtype == ir::DType::F32 ? single : number;
}

std::optional<MaskStructure> structure_of(const trace::ValueRef& mask, const ir::Shape& scores) {
  Analysis analysis;
  if (mask->type.rank() > 4 ||
      !analysis.add_floats(broadcast(mask, {kBatchAxis, kHeadAxis, kQueryAxis, kKeyAxis}),
                           mask->type.dtype))
    return std::nullopt;
  MaskStructure& found = analysis.found;
  if (found.positions[0] || found.positions[1]) return std::move(found);
  if (found.left >= scores[kQueryAxis] - 1) found.left.reset();
  if (found.right >= scores[kKeyAxis] - 1) found.right.reset();
  return std::move(found);
}

}  // namespace wholeop::device::raising

#include "device/raising/raise.h"

#include <torch/csrc/autograd/functions/utils.h>

#include <algorithm>
#include <map>
#include <ranges>
#include <set>
#include <utility>

#include "device/autograd/make_node.h"
#include "device/autograd/saved_tensor_hooks.h"
#include "device/backend/tensor.h"
#include "device/raising/raised_node.h"
#include "device/raising/spellings.h"
#include "device/record/pacing.h"
#include "trace/record.h"
#include "trace/sink.h"

namespace wholeop::device::raising {
namespace {

/// The operands of arithmetic, as against masks and the generator's state.
constexpr std::array kData{kInput, kGradient, kWeight, kBias, kUp, kCos, kSin, kKey, kValue};

ir::DType dtype_of(const Match& match, Tensor name) { return match[name].tensor.type().dtype; }

/// The composite rounds once, so a cast to less precision than it keeps anyway is part of the
/// model.
bool has_fitting_dtypes(const Match& match) {
  for (const Tensor name : {kMask, kSecondMask}) {
    if (match.has(name) && !is_float(dtype_of(match, name))) return false;
  }
  const auto is_unfit = [&](Tensor name) {
    return match.has(name) && !is_float(dtype_of(match, name));
  };
  const ir::DType input = dtype_of(match, kInput);
  return std::ranges::none_of(kData, is_unfit) &&
         std::ranges::all_of(match.steps, [&](const Step* step) {
           const ir::DType dtype = step->type().dtype;
           return dtype == input || dtype == match.result().dtype ||
                  (is_float(dtype) && dtype >= widened(input));
         });
}

/// A composite's numbers are attributes, so one that changed with each step would cost a compile
/// for each. Small ops take it as an argument.
bool has_settled_numbers(const Whole& whole, const Match& match) {
  if (trace::is_exporting()) return true;
  constexpr int kMostChanges = 16;
  constexpr size_t kMostPlaces = 4096;
  struct Seen {
    std::set<decltype(Match::numbers)> numbers;
    int changes = 0;
    std::uint64_t runs = 0;
  };
  static auto& places = *new std::map<std::pair<const Whole*, ir::Shape>, Seen>;
  if (places.size() >= kMostPlaces) places.clear();
  Seen& seen = places[{&whole, match.result().shape}];
  if (seen.numbers.contains(match.numbers)) return true;
  if (seen.runs != trace::recording().runs) ++seen.changes;
  seen.runs = trace::recording().runs;
  if (seen.changes > kMostChanges) return false;
  seen.numbers.insert(match.numbers);
  return true;
}

/// A sync in the middle of an idiom can free its operands.
bool has_values(const Match& match) {
  return std::ranges::all_of(match.tensors, [](const std::optional<Bound>& bound) {
    const trace::ValueRef value = bound ? bound->tensor.value.lock() : nullptr;
    return !bound || (value && !value->error && !value->is_spent);
  });
}

/// The nodes that the small ops recorded.
std::vector<std::shared_ptr<trace::Node>> nodes_of(const Match& match) {
  std::vector<std::shared_ptr<trace::Node>> nodes;
  for (const Step* step : match.steps) {
    std::vector<trace::ValueRef> values{step->result.lock()};
    while (!values.empty()) {
      const trace::ValueRef value = std::move(values.back());
      values.pop_back();
      if (!value || !value->node || value->id < step->first_id) continue;
      nodes.push_back(value->node);
      values.insert(values.end(), value->node->operands.begin(), value->node->operands.end());
    }
  }
  return nodes;
}

struct Found {
  const Whole* whole;
  Match match;
  Tensors operands;
  /// If not, the operands are placeholders.
  bool is_real;
};

std::optional<Found> find(const at::Tensor& result) {
  const Use use{.tensor = Snapshot(result)};
  const Step* const last = step_of(use.tensor.id);
  const auto may_end = [&](const Spelling& each) {
    return each.signs == 0 || (each.signs & last->ancestry) != 0;
  };
  if (last == nullptr || std::ranges::none_of(spellings(), may_end)) return std::nullopt;
  const auto& chosen = trace::recording().options->raising;
  const torch::autograd::Edge edge(result.grad_fn(), result.output_nr());
  // Checkpointing needs its two runs to save the same tensors, whatever else changes between them.
  const bool must_save = edge.is_valid() && has_saved_tensor_hooks();
  for (const Spelling& spelling : spellings() | std::views::filter(may_end)) {
    const Whole* const whole = spelling.whole;
    const bool is_chosen = chosen.contains(whole->idiom);
    if (!is_chosen && !must_save) continue;
    std::optional<Match> match = find_match(
        spelling.pattern, whole->allows_reshapes, use, edge, [whole](const Match& candidate) {
          return has_fitting_dtypes(candidate) && whole->fits(candidate);
        });
    if (!match) continue;
    const bool is_real = is_chosen && has_values(*match) && has_settled_numbers(*whole, *match);
    if (is_chosen && !is_real && runtime::loss_reader()) {
      runtime::loss_reader()(runtime::Loss::Fusion,
                             std::string(whole->idiom) + " stays in small ops, since " +
                                 (has_values(*match) ? "one of its numbers keeps changing."
                                                     : "a read or a sync comes between them."),
                             runtime::host().user_line());
    }
    if (!is_real && !must_save) return std::nullopt;
    Found found{whole, std::move(*match), {}, is_real};
    for (size_t i = 0; i < kTensorCount; ++i) {
      if (const auto& bound = found.match.tensors.at(i))
        found.operands.at(i) = bound->tensor.restored(is_real);
    }
    return found;
  }
  return std::nullopt;
}

Recorded record(Found& found, const at::Tensor& result) {
  at::ScalarType dtype = result.scalar_type();
  for (const Tensor name : kData) {
    const at::Tensor& operand = found.operands.at(name);
    if (operand.defined()) dtype = c10::promoteTypes(dtype, operand.scalar_type());
  }
  for (const Tensor name : kData) {
    at::Tensor& operand = found.operands.at(name);
    if (operand.defined()) operand = operand.to(dtype);
  }
  return found.whole->record(found.match, found.operands);
}

}  // namespace

at::Tensor raise(const at::Tensor& result) {
  std::optional<Found> found = locked([&] { return find(result); });
  if (!found) return result;
  // The gradient is then whatever the small ops make of what the hooks give back.
  if (result.grad_fn() && hooks_may_change_tensors()) return result;
  // Hooks run the user's code, which may make the remembered steps move.
  Step step = *found->match.steps.front();
  RaisedNode::Premises premises{.is_real = found->is_real};
  for (const Step* each : found->match.steps)
    premises.kept.insert(premises.kept.end(), each->kept.begin(), each->kept.end());
  const auto small_ops = locked([&] { return nodes_of(found->match); });
  Recorded recorded;
  at::Tensor raised;
  {
    const BelowAutograd below;
    const Unwatched unwatched;
    recorded = record(*found, result);
    raised = empty_strided(result.sizes(), result.strides(), result.scalar_type());
    if (raised.sizes() == recorded.output.sizes()) {
      locked([&] { write(raised, read(recorded.output)); });
    } else if (raised.is_contiguous()) {
      // The storage keeps the composite's own shape, so that a kernel sees how it is read.
      raised.view(recorded.output.sizes()).copy_(recorded.output);
    } else {
      raised.copy_(recorded.output.reshape(raised.sizes()));
    }
  }
  std::shared_ptr<const void> token;
  if (result.grad_fn()) {
    auto saved = RaisedNode::save(recorded.saved, premises);
    if (!found->is_real) return result;
    const auto node = make_node<RaisedNode>(
        *found->whole, found->match, torch::autograd::Edge(result.grad_fn(), result.output_nr()),
        recorded, std::move(premises), std::move(saved));
    torch::autograd::set_history(raised, node);
    token = node->token();
  }
  locked([&] {
    // Autograd holds their results, but only the small ops' own gradients would read those.
    for (const auto& node : small_ops) {
      if (token) node->shelved_by = token;
    }
    step.is_raised = true;
    step.set_result(raised);
    remember(std::move(step));
  });
  return raised;
}

}  // namespace wholeop::device::raising

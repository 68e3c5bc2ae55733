#include "device/raising/raise.h"

#include <ATen/ops/view_as_real.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <algorithm>
#include <map>
#include <ranges>
#include <set>
#include <utility>

#include "device/autograd/make_node.h"
#include "device/autograd/saved_tensor_hooks.h"
#include "device/backend/tensor.h"
#include "device/raising/near_misses.h"
#include "device/raising/raised_node.h"
#include "device/raising/spellings.h"
#include "device/record/pacing.h"
#include "trace/record.h"
#include "trace/sink.h"

namespace wholeop::device::raising {
namespace {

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
  const auto may_end = [&](const Spelling& each) { return each.may_end(last->ancestry); };
  if (last == nullptr) return std::nullopt;
  const auto& chosen = trace::recording().options->raising;
  // Without gradients, an op in place leaves its tensor with an earlier op's node.
  const auto edge = at::GradMode::is_enabled()
                        ? torch::autograd::Edge(result.grad_fn(), result.output_nr())
                        : torch::autograd::Edge();
  // Checkpointing needs its two runs to save the same tensors, whatever else changes between them.
  const bool must_save = edge.is_valid() && has_saved_tensor_hooks();
  for (const Spelling& spelling : spellings() | std::views::filter(may_end)) {
    const Whole* const whole = spelling.whole;
    const bool is_chosen = chosen.contains(whole->idiom);
    if (!is_chosen && !must_save) continue;
    std::optional<Match> match = find_match(
        spelling.pattern, {whole->allows_reshapes}, use, edge, [&](const Match& candidate) {
          return spelling.holds(candidate) && objection_to(*whole, candidate) == nullptr;
        });
    if (!match) continue;
    const bool is_real = is_chosen && has_values(*match) && has_settled_numbers(*whole, *match);
    if (!is_real) {
      report_miss(*whole, has_values(*match) ? "one of its numbers keeps changing"
                                             : "a read or a sync comes between its ops");
    }
    if (!is_real && !must_save) return std::nullopt;
    Found found{whole, std::move(*match), {}, is_real};
    for (size_t i = 0; i < kTensorCount; ++i) {
      if (const auto& bound = found.match.tensors.at(i))
        found.operands.at(i) = bound->tensor.restored(is_real);
    }
    return found;
  }
  if (runtime::loss_reader()) look_for_near_miss(use, edge);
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

at::Tensor raise(const at::Tensor& result, bool is_in_place) {
  std::optional<Found> found = locked([&] { return find(result); });
  if (!found) return result;
  // The gradient is then whatever the small ops make of what the hooks give back.
  const bool is_tracked = at::GradMode::is_enabled() && result.grad_fn();
  if (is_tracked && hooks_may_change_tensors()) {
    locked([&] { report_miss(*found->whole, "hooks may change the tensors that it saves"); });
    return result;
  }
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
    if (raised.is_complex()) {
      // The storage keeps floats, which is how it will be read.
      at::view_as_real(raised).copy_(at::view_as_real(recorded.output));
    } else if (raised.sizes() == recorded.output.sizes()) {
      locked([&] { write(raised, read(recorded.output)); });
    } else if (raised.is_contiguous()) {
      // The storage keeps the composite's own shape, so that a kernel sees how it is read.
      raised.view(recorded.output.sizes()).copy_(recorded.output);
    } else {
      raised.copy_(recorded.output.reshape(raised.sizes()));
    }
  }
  std::shared_ptr<const void> token;
  if (is_tracked) {
    auto saved = RaisedNode::save(recorded.saved, premises);
    if (!found->is_real) return result;
    const auto node = make_node<RaisedNode>(
        *found->whole, found->match, torch::autograd::Edge(result.grad_fn(), result.output_nr()),
        recorded, std::move(premises), std::move(saved));
    if (is_in_place) {
      torch::autograd::impl::rebase_history(result, {node, node->add_input_metadata(result)});
    } else {
      torch::autograd::set_history(raised, node);
    }
    token = node->token();
  }
  locked([&] {
    if (is_in_place) write(result, read(std::exchange(raised, result)));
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

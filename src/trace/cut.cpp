#include "trace/cut.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <set>
#include <span>
#include <unordered_map>
#include <utility>

#include "compiler/fuse/fuse.h"
#include "ir/byte_key.h"
#include "runtime/families.h"
#include "runtime/findings.h"
#include "trace/record.h"

namespace wholeop::trace {
namespace {

bool has_error(const ValueRef& value) { return value->error != nullptr; }

/// Gives whether there were any.
bool spread_errors(const Nodes& nodes) {
  bool any = false;
  for (const auto& node : nodes) {
    const auto failed = std::ranges::find_if(node->operands, has_error);
    if (failed == node->operands.end()) continue;
    any = true;
    for (const auto& weak : node->results) {
      if (const ValueRef result = weak.lock()) {
        result->error = (*failed)->error;
        result->node.reset();
      }
    }
  }
  return any;
}

/// Fusing must not take an op away from a kernel, unless the result has one that counts as much. A
/// user's counts for more than a built-in one, and a gradient's counts for its op.
bool is_worth_fusing(std::string_view part, std::string_view whole) {
  const std::string& platform = runtime::engine().platform();
  int of_part = 0;
  int of_whole = 0;
  for (const ir::Kernel& kernel : runtime::engine().kernels()) {
    if (kernel.platform != platform) continue;
    const int rank = kernel.is_users ? 2 : 1;
    if (kernel.composite.starts_with(part)) of_part = std::max(of_part, rank);
    if (kernel.composite.starts_with(whole)) of_whole = std::max(of_whole, rank);
  }
  return of_part <= of_whole;
}

compiler::Stage stage_of(const Node& node) {
  using enum compiler::Stage;
  if (node.is_recomputed) return Recomputation;
  return node.is_backward ? Backward : Forward;
}

bool has_collectives(const Nodes& nodes) {
  return std::ranges::any_of(nodes,
                             [](const auto& node) { return node->call->entry->traits.collective; });
}

/// A program with collectives, or one that compares kernels, takes its tensors whole.
const ir::Mesh* mesh_for(const compiler::Graph& graph, const Nodes& nodes) {
  const auto split =
      std::ranges::find_if(graph.values, ir::is_split, &compiler::Graph::Value::sharding);
  if (split == graph.values.end() || runtime::findings_reader() != nullptr) return nullptr;
  return has_collectives(nodes) ? nullptr : &split->sharding->mesh;
}

void fuse_and_report_losses(compiler::Graph& graph) {
  for (const auto& [call, reason] : fuse_losses(graph)) {
    if (!runtime::loss_reader()) return;
    runtime::loss_reader()(
        runtime::Loss::Fusion,
        std::string("The loss is not fused with its linear layer, since ") + reason + '.',
        runtime::origin_of(call));
  }
}

void decide_treatments(compiler::Graph& graph) {
  std::unordered_map<const ops::Entry*, compiler::Treatment> usual;
  for (compiler::Graph::Node& node : graph.nodes) {
    const ops::Entry& entry = *node.call->entry;
    if (!entry.is_selectable()) continue;
    const bool is_usual = node.options == graph.options;
    const auto found = is_usual ? usual.find(&entry) : usual.end();
    node.treatment =
        found != usual.end() ? found->second : treatment(entry, *node.options, *graph.options);
    if (is_usual && found == usual.end()) usual.emplace(&entry, node.treatment);
  }
}

struct Found {
  Time sequence;
  const std::shared_ptr<Node>* node;
};

/// Ops are recorded at an even pace, so sorting them into bins first leaves few to compare.
void sort_by_sequence(std::vector<Found>& all) {
  if (all.size() < 64) return void(std::ranges::sort(all, {}, &Found::sequence));
  const auto [first, last] = std::ranges::minmax(all, {}, &Found::sequence);
  const auto shift = std::bit_width((last.sequence - first.sequence) / all.size());
  const auto bin_of = [&, start = first.sequence](const Found& each) {
    return (each.sequence - start) >> shift;
  };
  std::vector<std::uint32_t> ends(bin_of(last) + 2);
  for (const Found& each : all) ++ends[bin_of(each) + 1];
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  std::vector<Found> sorted(all.size());
  for (const Found& each : all) sorted[ends[bin_of(each)]++] = each;
  for (std::uint32_t begin = 0; const std::uint32_t end : ends) {
    if (end - begin > 1)
      std::ranges::sort(std::span(sorted).subspan(begin, end - begin), {}, &Found::sequence);
    begin = end;
  }
  all = std::move(sorted);
}

/// As `ancestors`. It shows `see` each root and each operand.
Nodes search(const std::vector<ValueRef>& roots, const Nodes& more, const auto& see) {
  std::vector<Found> found;
  found.reserve(32);
  const auto add = [&, visit = take_id()](const std::shared_ptr<Node>& node) {
    if (!node || std::exchange(node->visit, visit) == visit) return;
    found.push_back({node->sequence, &node});
    __builtin_prefetch(node->operands.data());
  };
  const auto visit = [&](const ValueRef& value) {
    see(*value);
    add(value->node);
  };
  std::ranges::for_each(more, add);
  std::ranges::for_each(roots, visit);
  // NOLINTNEXTLINE(modernize-loop-convert): visiting appends to `found`.
  for (size_t i = 0; i < found.size(); ++i)
    std::ranges::for_each((*found[i].node)->operands, visit);
  sort_by_sequence(found);
  Nodes nodes;
  nodes.reserve(found.size());
  for (const Found& each : found) nodes.push_back(*each.node);
  return nodes;
}

/// A long program's nodes have left the cache, and each leads to its values in two more steps.
void fetch_ahead(const Nodes& nodes, size_t place) {
  constexpr size_t kStep = 4;
  if (place + 3 * kStep >= nodes.size()) return;
  __builtin_prefetch(nodes[place + 3 * kStep].get());
  __builtin_prefetch(nodes[place + 2 * kStep]->operands.data());
  __builtin_prefetch(nodes[place + 2 * kStep]->results.data());
  for (const ValueRef& operand : nodes[place + kStep]->operands) {
    __builtin_prefetch(reinterpret_cast<const char*>(operand.get()) - sizeof(void*), 1);
    __builtin_prefetch(&operand->is_spent, 1);
  }
}

class CutBuilder {
 public:
  CutBuilder(const std::vector<ValueRef>& roots, Nodes more,
             const std::vector<ValueRef>& inputs = {}) {
    // Another thread may have run some while this one waited for the engine.
    std::erase_if(more, [](const auto& node) { return node->has_run; });
    bool has_errors = false;
    cut_.nodes = search(roots, more, [&](const Value& value) { has_errors |= !!value.error; });
    if (has_errors && spread_errors(cut_.nodes)) {
      std::erase_if(
          more, [](const auto& node) { return std::ranges::any_of(node->operands, has_error); });
      cut_.nodes = ancestors(roots, more);
    }
    cut_.options = recording().options;
    cut_.values.reserve(3 * cut_.nodes.size());
    readers_.reserve(3 * cut_.nodes.size());
    cut_.links.reserve(5 * cut_.nodes.size());
    for (const ValueRef& input : inputs) add_value(input);
    for (size_t i = 0; i < cut_.nodes.size(); ++i) {
      fetch_ahead(cut_.nodes, i);
      add_node(*cut_.nodes[i]);
    }
  }

  std::uint32_t index_of(const ValueRef& value) {
    if (value->cut == number_) return value->place_in_cut;
    if (!value->buffer && !value->number) {
      throw Error("a tensor that autograd saved inside a composite has no value outside it");
    }
    return add_value(value);
  }

  void add_output(size_t index) { cut_.outputs.push_back(index); }

  void discount_superseded(Journal& journal) {
    const auto is_run = [&](const Value& value) { return value.cut == number_; };
    for (const Value* const old : journal.superseded(is_run)) {
      if (is_run(*old)) ++readers_[old->place_in_cut];
    }
  }

  void keep_held_and_donate_the_rest() {
    std::vector<std::pair<std::uint64_t, size_t>> donors;
    for (size_t i = 0; i < cut_.values.size(); ++i) {
      const ValueRef& value = cut_.values[i];
      if (!value) continue;
      // The cut itself holds one reference.
      const bool is_held = value.use_count() > readers_[i] + 1;
      if (value->node && is_held) add_output(i);
      if (value->buffer && !is_held) donors.emplace_back(value->id, i);
      value->is_spent = !is_held && !value->number;
    }
    // Another process can end it half way.
    if (donors.empty() || has_collectives(cut_.nodes)) return;
    std::ranges::sort(donors);
    std::vector<bool> is_taken(donors.size());
    for (size_t i = 0; i < cut_.outputs.size(); ++i) {
      const Value& output = *cut_.values[cut_.outputs[i]];
      const size_t place =
          std::ranges::lower_bound(donors, std::pair(output.replaces, size_t{0})) - donors.begin();
      if (place == donors.size() || is_taken[place]) continue;
      const auto [id, input] = donors[place];
      if (id != output.replaces || cut_.values[input]->type != output.type) continue;
      is_taken[place] = true;
      cut_.donations.emplace_back(input, i);
    }
  }

  Cut finish() && { return std::move(cut_); }

 private:
  void add_node(const Node& node) {
    for (const ValueRef& operand : node.operands) {
      cut_.links.push_back(index_of(operand));
      ++readers_[cut_.links.back()];
    }
    for (const auto& result : node.results) cut_.links.push_back(add_value(result.lock()));
  }

  std::uint32_t add_value(ValueRef value) {
    const auto index = static_cast<std::uint32_t>(cut_.values.size());
    if (value) {
      value->cut = number_;
      value->place_in_cut = index;
    }
    cut_.values.push_back(std::move(value));
    readers_.push_back(0);
    return index;
  }

  Cut cut_;
  std::uint64_t number_ = take_id();
  std::vector<int> readers_;
};

}  // namespace

compiler::Graph Cut::graph() const {
  compiler::Graph graph = unfused_graph();
  fuse_optimizers(graph);
  if (fuses_losses()) fuse_and_report_losses(graph);
  decide_treatments(graph);
  return graph;
}

bool Cut::fuses_losses() const {
  std::set<std::string> parts;
  for (const auto& node : nodes) {
    if (compiler::classes_of(*node->call) > 0) parts.insert(node->call->entry->composite_name());
  }
  return !parts.empty() && std::ranges::all_of(parts, [](const std::string& part) {
    return is_worth_fusing(part, "composite.linear_cross_entropy");
  });
}

compiler::Graph Cut::unfused_graph() const {
  compiler::Graph graph{.outputs = outputs,
                        .donations = {donations.begin(), donations.end()},
                        .options = options.get(),
                        .stays_on_host = stays_on_host};
  graph.values.reserve(values.size());
  for (const ValueRef& value : values) {
    graph.values.push_back(
        value ? compiler::Graph::Value{&value->type, value->number, value->varies, value->sharding}
              : compiler::Graph::Value());
  }
  graph.nodes.reserve(nodes.size());
  auto link = links.begin();
  const auto next = [&](const auto& list) {
    const auto first = std::exchange(link, link + std::ssize(list));
    return std::vector<size_t>(first, link);
  };
  for (const auto& node : nodes) {
    graph.nodes.push_back({.call = node->call,
                           .operands = next(node->operands),
                           .results = next(node->results),
                           .options = node->options.get(),
                           .checked_at = node->checked_at.get(),
                           .stage = stage_of(*node),
                           .optimizer = node->optimizer,
                           .adam = node->adam.get(),
                           .source = graph.nodes.size()});
    const std::vector<size_t>& results = graph.nodes.back().results;
    for (size_t i = 0; i < results.size(); ++i)
      graph.values[results[i]].type = &node->call->results[i].type;
  }
  graph.mesh = mesh_for(graph, nodes);
  return graph;
}

runtime::Trace Cut::trace() const {
  ir::ByteKey key;
  key.add_range(runtime::current_settings());
  key.add(runtime::interpreting(), stays_on_host, options.get(), nodes.size());
  for (const auto& node : nodes) {
    key.add(node->call.get(), node->options.get(), stage_of(*node), node->optimizer,
            node->adam != nullptr, node->checked_at != nullptr);
  }
  key.add_range(links);
  for (const ValueRef& value : values) {
    const bool has_sharding = value && value->sharding != nullptr;
    key.add(static_cast<std::uint8_t>(has_sharding ? 2 : int{value && value->number}));
    if (has_sharding) key.add(value->sharding);
  }
  key.add_range(outputs);
  key.add_range(donations);
  const auto referents = [this] {
    std::set<std::shared_ptr<const void>> all{options};
    for (const auto& node : nodes) all.insert({node->call, node->options});
    return std::vector(all.begin(), all.end());
  };
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the key says which values are numbers.
  return {key.str(), referents,
          [this](size_t index) -> const ir::Number& { return *values[index]->number; }};
}

void Cut::spare() const {
  for (const ValueRef& value : values) {
    if (value) value->is_spent = false;
  }
}

Nodes ancestors(const std::vector<ValueRef>& roots, const Nodes& more) {
  return search(roots, more, [](const Value&) {});
}

Cut cut_to_run(const std::vector<ValueRef>& roots, const Nodes& more, Journal& journal) {
  CutBuilder builder(roots, more);
  builder.discount_superseded(journal);
  builder.keep_held_and_donate_the_rest();
  return std::move(builder).finish();
}

Cut cut_to_show(const std::vector<ValueRef>& roots, const Nodes& more,
                const std::vector<ValueRef>& inputs) {
  CutBuilder builder(roots, more, inputs);
  for (const ValueRef& root : roots) {
    if (root->error) throw Error(*root->error);
    builder.add_output(builder.index_of(root));
  }
  return std::move(builder).finish();
}

}  // namespace wholeop::trace

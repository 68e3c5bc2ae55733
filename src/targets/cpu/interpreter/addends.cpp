#include "targets/cpu/interpreter/addends.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "ops/catalogue.h"

namespace wholeop::interpreter {
namespace {

using Node = compiler::Graph::Node;

using Shared = std::shared_ptr<Prepared>;

/// Its operands are the kernel's, the addend and the sum's `alpha`, which may differ in each run.
Shared join(const Shared& first, const Shared& sum, std::size_t side) {
  const ir::Type& type = sum->call->result();
  const auto adding = std::make_shared<ops::Call>(*first->call);
  adding->operands.push_back({kAddend, type});
  const auto call = std::make_shared<ops::Call>(*adding);
  call->operands.push_back(sum->call->operands[2]);
  call->results[0].type = type;
  Step step = kernel_step(*adding);
  step.run = [adding, first, sum, side, at_once = step.run](Arrays& operands, Arrays& results,
                                                            const Wishes& wishes) {
    const Array alpha = operands.pop_back_val();
    if (ir::number_as<double>(*alpha.number) == 1 && operands.back().strides.empty())
      return at_once(operands, results, {});
    Arrays terms{operands.pop_back_val(), alpha};
    first->step.run(operands, results, {});
    terms.insert(terms.begin() + side, results.pop_back_val());
    sum->step.run(terms, results, wishes);
  };
  return std::make_shared<Prepared>(call, std::move(step), std::nullopt,
                                    first->bytes + sum->bytes / 3);
}

/// Layers repeat, and so do these.
Shared joined(const Shared& first, const Shared& sum, std::size_t side) {
  constexpr std::size_t kMostPairs = 1024;
  static auto& known = *new std::map<std::tuple<Shared, Shared, std::size_t>, Shared>;
  if (known.size() >= kMostPairs) known.clear();
  Shared& both = known[{first, sum, side}];
  if (!both) both = join(first, sum, side);
  return both;
}

bool takes_addend(const Node& node) {
  static const ops::Entry* const kTable = &ops::entry("embedding_backward");
  if (node.checked_at != nullptr || node.results.size() != 1) return false;
  if (node.call->entry == kTable) return true;
  // Only float32 rounds the same either way. A small sum costs less than looking for it.
  constexpr std::int64_t kFewestElements = 1U << 15U;
  const ir::Type& type = node.call->result();
  const std::string& name = node.call->entry->name;
  return type.dtype == ir::DType::F32 && type.elements() >= kFewestElements &&
         (name == "mm" || name == "addmm");
}

bool is_reshape(const ops::Call& call) {
  if (call.entry->name != "read_view" || call.operands.size() > 1) return false;
  const auto is_row_major = [&](const ir::Type& type, const char* strides) {
    return simplified(type.shape, get(call.attributes, strides).as<ir::DenseArray>().values)
        .empty();
  };
  const ir::Type& base = call.operands[0].type;
  return base.dtype == call.result().dtype && base.elements() == call.result().elements() &&
         is_row_major(base, "base_strides") && is_row_major(call.result(), "strides");
}

bool is_plain_sum(const compiler::Graph& graph, const Node& node) {
  const ops::Call& call = *node.call;
  return call.entry->name == "add" && call.operands.size() == 3 &&
         graph.values[node.operands[2]].number && call.operands[0].type == call.result() &&
         call.operands[1].type == call.result();
}

}  // namespace

std::optional<Joined> join_addends(const compiler::Graph& graph, const Preparer& prepare) {
  const std::vector<Node>& nodes = graph.nodes;
  if (std::ranges::none_of(nodes, takes_addend)) return std::nullopt;
  const std::size_t nobody = nodes.size();
  const std::size_t several = nobody + 1;
  std::vector<std::size_t> readers(graph.values.size(), nobody);
  for (std::size_t place = 0; place < nodes.size(); ++place) {
    for (const std::size_t operand : nodes[place].operands)
      readers[operand] = readers[operand] == nobody ? place : several;
  }
  for (const std::size_t output : graph.outputs) readers[output] = several;

  Joined made;
  /// By the sum's place: the node that replaces it, and the kernel's place.
  std::map<std::size_t, std::pair<Node, std::size_t>> replaced;
  std::vector<bool> is_dropped(nodes.size());
  // From the last, so that of two kernels that meet in a sum, the earlier stays where it is.
  for (std::size_t place = nodes.size(); place-- > 0;) {
    if (!takes_addend(nodes[place])) continue;
    std::size_t last = place;
    if (const std::size_t next = readers[nodes[place].results[0]];
        next < nobody && is_reshape(*nodes[next].call))
      last = next;
    const std::size_t value = nodes[last].results[0];
    if (readers[value] >= nobody || replaced.contains(readers[value])) continue;
    const Node& sum = nodes[readers[value]];
    if (!is_plain_sum(graph, sum) || prepare(nodes[place])->step.kind != Step::Kind::Kernel ||
        !prepare(sum)->step.run)
      continue;

    const std::size_t side = sum.operands[0] == value ? 0 : 1;
    const Shared prepared = joined(prepare(nodes[place]), prepare(sum), side);
    Node both = nodes[place];
    both.call = prepared->call;
    both.operands.insert(both.operands.end(), {sum.operands[1 - side], sum.operands[2]});
    both.results = sum.results;
    made.prepared[both.call.get()] = prepared;
    replaced.try_emplace(readers[value], std::move(both), place);
    is_dropped[place] = is_dropped[last] = true;
  }
  if (replaced.empty()) return std::nullopt;

  made.graph = graph;
  std::vector<Node> all = std::exchange(made.graph.nodes, {});
  for (std::size_t place = 0; place < all.size(); ++place) {
    if (is_dropped[place]) continue;
    const auto found = replaced.find(place);
    made.graph.nodes.push_back(
        std::move(found != replaced.end() ? found->second.first : all[place]));
    made.sources.push_back(found != replaced.end() ? found->second.second : place);
  }
  return made;
}

}  // namespace wholeop::interpreter

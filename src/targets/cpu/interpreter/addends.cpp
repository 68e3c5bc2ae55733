#include "targets/cpu/interpreter/addends.h"

#include <algorithm>
#include <utility>

#include "ops/catalogue.h"

namespace wholeop::interpreter {
namespace {

using Node = compiler::Graph::Node;

/// Its operands are the table's, the addend and the sum's `alpha`, which may differ in each run.
std::shared_ptr<Prepared> joined(const std::shared_ptr<Prepared>& table,
                                 const std::shared_ptr<Prepared>& sum, std::size_t side) {
  const auto adding = std::make_shared<ops::Call>(*table->call);
  adding->operands.push_back({kAddend, adding->result()});
  const auto call = std::make_shared<ops::Call>(*adding);
  call->operands.push_back(sum->call->operands[2]);
  Step step = kernel_step(*adding);
  step.run = [adding, table, sum, side, at_once = step.run](Arrays& operands, Arrays& results,
                                                            const Wishes& wishes) {
    const Array alpha = operands.pop_back_val();
    if (ir::number_as<double>(*alpha.number) == 1) return at_once(operands, results, wishes);
    Arrays terms{operands.pop_back_val(), alpha};
    table->step.run(operands, results, {});
    terms.insert(terms.begin() + side, results.pop_back_val());
    sum->step.run(terms, results, wishes);
  };
  return std::make_shared<Prepared>(call, std::move(step), std::nullopt,
                                    table->bytes + sum->bytes / 3);
}

bool is_plain_sum(const compiler::Graph& graph, const Node& node) {
  const ops::Call& call = *node.call;
  return call.entry->name == "add" && call.operands.size() == 3 &&
         graph.values[node.operands[2]].number && call.operands[0].type == call.result() &&
         call.operands[1].type == call.result();
}

}  // namespace

std::optional<Joined> join_addends(const compiler::Graph& graph, const Preparer& prepare) {
  static const ops::Entry* const kTable = &ops::entry("embedding_backward");
  std::optional<Joined> made;
  // From the last, so that removing a node moves none that is still to come.
  for (std::size_t place = graph.nodes.size(); place-- > 0;) {
    const Node& table = graph.nodes[place];
    if (table.call->entry != kTable || prepare(table)->step.kind != Step::Kind::Kernel) continue;
    const std::size_t value = table.results[0];
    const auto reads = [&](const Node& node) { return std::ranges::count(node.operands, value); };
    const std::vector<Node>& nodes = made ? made->graph.nodes : graph.nodes;
    const auto sum = std::ranges::find_if(nodes, reads);
    if (sum == nodes.end() || !is_plain_sum(graph, *sum) || reads(*sum) > 1 ||
        std::any_of(sum + 1, nodes.end(), reads) || std::ranges::count(graph.outputs, value) > 0 ||
        table.checked_at != nullptr || !prepare(*sum)->step.run)
      continue;

    const std::size_t side = sum->operands[0] == value ? 0 : 1;
    const std::shared_ptr<Prepared> prepared = joined(prepare(table), prepare(*sum), side);
    Node both = table;
    both.call = prepared->call;
    both.operands.insert(both.operands.end(), {sum->operands[1 - side], sum->operands[2]});
    both.results = sum->results;
    const auto later = sum - nodes.begin();
    if (!made) {
      made.emplace(graph);
      for (std::size_t i = 0; i < graph.nodes.size(); ++i) made->sources.push_back(i);
    }
    made->prepared[both.call.get()] = prepared;
    made->graph.nodes[later] = std::move(both);
    made->graph.nodes.erase(made->graph.nodes.begin() + static_cast<std::ptrdiff_t>(place));
    made->sources.erase(made->sources.begin() + static_cast<std::ptrdiff_t>(place));
  }
  return made;
}

}  // namespace wholeop::interpreter

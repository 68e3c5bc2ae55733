#include "targets/cpu/interpreter/pairs.h"

#include <algorithm>
#include <iterator>

#include "ops/catalogue.h"

namespace wholeop::interpreter {
namespace {

using Node = compiler::Graph::Node;

void append_others(auto& list, const auto& operands, std::size_t side) {
  for (std::size_t i = 0; i < operands.size(); ++i) {
    if (i != side) list.push_back(operands[i]);
  }
}

/// Layers repeat, and so do these.
std::shared_ptr<Prepared> joined(const Pairing& pairing, const Pair& pair) {
  constexpr std::size_t kMostPairs = 1024;
  static auto& known = *new std::map<Pair, std::shared_ptr<Prepared>>;
  if (known.size() >= kMostPairs) known.clear();
  std::shared_ptr<Prepared>& both = known[pair];
  if (both) return both;
  const auto call = std::make_shared<ops::Call>(*pair.first->call);
  append_others(call->operands, pair.reader->call->operands, pair.side);
  call->results[0].type = pair.reader->call->result();
  const auto unstored = static_cast<double>(bytes_of(pair.first->call->result()));
  both = std::make_shared<Prepared>(call, pairing.join(pair), std::nullopt,
                                    pair.first->bytes + pair.reader->bytes - 2 * unstored);
  both->step.declined = pair.first->step.declined;
  // Run apart, the two do store it.
  both->step.working_bytes += unstored;
  return both;
}

bool is_plain(const Node& node) { return node.checked_at == nullptr && node.results.size() == 1; }

const Pairing* pairing_from(const Node& node) {
  for (const Pairing* each : {&kAddends, &kMessages, &kSliceSums, &kWidenedProducts}) {
    if (is_plain(node) && each->starts(*node.call)) return each;
  }
  return nullptr;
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

}  // namespace

bool is_plain_sum(const ops::Call& /*first*/, const ops::Call& reader, std::size_t side) {
  return reader.entry->name == "add" && reader.operands.size() == 3 && side < 2 &&
         reader.operands[0].type == reader.result() && reader.operands[1].type == reader.result();
}

bool adds_plainly(const Arrays& operands) {
  const ir::Number* const alpha = operands.back().number;
  return alpha != nullptr && ir::number_as<double>(*alpha) == 1 &&
         operands[operands.size() - 2].strides.empty();
}

void Pair::run_apart(Arrays& operands, Arrays& results, const Wishes& wishes) const {
  const std::size_t own = first->call->operands.size();
  Arrays others(std::make_move_iterator(operands.begin() + own),
                std::make_move_iterator(operands.end()));
  operands.resize(own);
  first->step.run(operands, results, {});
  operands.clear();
  // The reader may see it in another shape.
  arrange(results[0], first->call->result());
  others.insert(others.begin() + side, results.pop_back_val());
  reader->step.run(others, results, wishes);
}

std::optional<Joined> join_pairs(const compiler::Graph& graph, const Preparer& prepare) {
  const std::vector<Node>& nodes = graph.nodes;
  if (std::ranges::none_of(nodes, pairing_from)) return std::nullopt;
  const std::size_t nobody = nodes.size();
  const std::size_t several = nobody + 1;
  std::vector<std::size_t> readers(graph.values.size(), nobody);
  for (std::size_t place = 0; place < nodes.size(); ++place) {
    for (const std::size_t operand : nodes[place].operands)
      readers[operand] = readers[operand] == nobody ? place : several;
  }
  for (const std::size_t output : graph.outputs) readers[output] = several;

  Joined made;
  /// By the reader's place: the node that replaces it, and the first call's place.
  std::map<std::size_t, std::pair<Node, std::size_t>> replaced;
  std::vector<bool> is_dropped(nodes.size());
  // From the last, so that of two calls that meet in a reader, the earlier stays where it is.
  for (std::size_t place = nodes.size(); place-- > 0;) {
    const Node& first = nodes[place];
    const Pairing* const pairing = pairing_from(first);
    if (pairing == nullptr) continue;
    std::size_t last = place;
    if (const std::size_t next = readers[first.results[0]];
        next < nobody && is_reshape(*nodes[next].call))
      last = next;
    const std::size_t value = nodes[last].results[0];
    if (readers[value] >= nobody || replaced.contains(readers[value])) continue;
    const Node& reader = nodes[readers[value]];
    const std::size_t side = std::ranges::find(reader.operands, value) - reader.operands.begin();
    if (!is_plain(reader) || !pairing->ends(*first.call, *reader.call, side)) continue;
    const Pair pair{prepare(first), prepare(reader), side};
    if (!pair.first->step.run || !pair.reader->step.run) continue;
    const std::shared_ptr<Prepared> prepared = joined(*pairing, pair);
    if (!prepared->step.run) continue;

    Node both = first;
    both.call = prepared->call;
    append_others(both.operands, reader.operands, side);
    both.results = reader.results;
    made.prepared[both.call.get()] = prepared;
    made.readers.push_back(readers[value]);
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

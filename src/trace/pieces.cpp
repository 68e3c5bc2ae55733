#include "trace/pieces.h"

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>

#include "ops/catalogue.h"
#include "runtime/program_cache.h"

namespace wholeop::trace {
namespace {

using Ops = std::span<const compiler::Graph::Node>;

/// In ops before the update.
constexpr std::size_t kLongestWhole = 6000;
constexpr std::size_t kShortestPiece = 512;

/// For each place, a hash of the ops just before it. It is the same in every process.
std::vector<std::uint64_t> marks_of(Ops nodes) {
  std::vector<std::uint64_t> marks{0};
  for (const auto& node : nodes) {
    // An op's share is shifted out after 64 more.
    marks.push_back(2 * marks.back() + std::hash<std::string>()(node.call->entry->name));
  }
  return marks;
}

/// The piece of each node. A piece ends at the lowest mark within reach, and so at the same point
/// of each turn, however many ops came before.
std::vector<std::size_t> divide(Ops nodes) {
  const std::vector<std::uint64_t> marks = marks_of(nodes);
  std::vector<std::size_t> pieces;
  for (std::size_t piece = 0; pieces.size() < nodes.size(); ++piece) {
    const std::size_t first = pieces.size() + kShortestPiece;
    if (first + kShortestPiece > nodes.size()) {
      pieces.resize(nodes.size(), piece);
    } else {
      const std::span reach = std::span(marks).subspan(first, kShortestPiece);
      pieces.resize(first + (std::ranges::min_element(reach) - reach.begin()), piece);
    }
  }
  return pieces;
}

}  // namespace

std::vector<std::vector<ValueRef>> pieces_of(const Cut& cut, const compiler::Graph& graph) {
  const Ops nodes(graph.nodes.begin(), std::ranges::find_if(graph.nodes, [](const auto& node) {
                    return node.optimizer != compiler::Optimizer::None;
                  }));
  // Work that other processes share, or that a check may refuse, stands or falls whole.
  const auto is_tied = [](const auto& node) {
    return node.call->entry->traits.collective || node.checked_at != nullptr;
  };
  if (nodes.size() <= kLongestWhole || graph.mesh != nullptr || runtime::may_interpret_all() ||
      std::ranges::any_of(graph.nodes, is_tied))
    return {};

  std::vector<std::size_t> pieces = divide(nodes);
  const std::size_t count = pieces.back() + 1;
  pieces.resize(graph.nodes.size(), count);
  std::vector<std::size_t> last_readers(graph.values.size());
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    for (const std::size_t operand : graph.nodes[i].operands) last_readers[operand] = pieces[i];
  }
  for (const std::size_t output : graph.outputs) last_readers[output] = count;

  std::vector<std::vector<ValueRef>> roots(count);
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    for (const std::size_t result : nodes[i].results) {
      // One that fusing has made is made again in the piece that reads it.
      if (last_readers[result] > pieces[i] && result < cut.values.size() && cut.values[result])
        roots[pieces[i]].push_back(cut.values[result]);
    }
  }
  return roots;
}

}  // namespace wholeop::trace

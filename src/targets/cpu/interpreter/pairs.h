// Runs a call and the only reader of its result as one step, so that the result is never stored.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "compiler/graph.h"
#include "targets/cpu/interpreter/program.h"

namespace wholeop::interpreter {

struct Pair {
  std::shared_ptr<Prepared> first;
  std::shared_ptr<Prepared> reader;
  /// Which of the reader's operands the first call gives.
  std::size_t side = 0;

  auto operator<=>(const Pair&) const = default;

  /// For operands that the joined step cannot take.
  void run_apart(Arrays& operands, Arrays& results, const Wishes& wishes) const;
};

/// One kind of pair. Neither call has a check, and each has one result.
struct Pairing {
  bool (*starts)(const ops::Call& first);
  bool (*ends)(const ops::Call& first, const ops::Call& reader, std::size_t side);
  /// Its operands are the first call's, and then the reader's others. It may be empty.
  Step (*join)(const Pair& pair);
};

extern const Pairing kAddends;
extern const Pairing kMessages;
extern const Pairing kSliceSums;
extern const Pairing kWidenedProducts;

/// Ends a pair with a sum of two tensors of one type.
bool is_plain_sum(const ops::Call& first, const ops::Call& reader, std::size_t side);
/// For such a pair's operands: whether the other tensor is row-major, and `alpha` is 1 in this run.
bool adds_plainly(const Arrays& operands);

struct Joined {
  compiler::Graph graph;
  /// For each node, its place in the given graph.
  std::vector<std::size_t> sources;
  /// For the calls that stand for two. Each has the name of its first.
  std::map<const ops::Call*, std::shared_ptr<Prepared>> prepared;
  /// The places of their readers in the given graph.
  std::vector<std::size_t> readers;
};

using Preparer = std::function<std::shared_ptr<Prepared>(const compiler::Graph::Node&)>;

/// Absent if the graph has no pair.
std::optional<Joined> join_pairs(const compiler::Graph& graph, const Preparer& prepare);

}  // namespace wholeop::interpreter

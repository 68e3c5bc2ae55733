// Programs that differ only in shapes, attributes or scalars are variants of one family. One whose
// variants keep being compiled is reported. The caller holds the EngineLock.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "compiler/graph.h"

namespace wholeop::runtime {

/// A scalar that the cached program has as a constant with another value.
struct ScalarChange {
  std::size_t value;
  ir::Number before;
};

class Family {
 public:
  enum class Fate : std::uint8_t { Compiled, Interpreted, Divided };

  static std::shared_ptr<Family> of(const compiler::Graph& graph);

  /// For a graph that has no program of its own. If it is to be compiled, this may warn, and the
  /// warning may be raised.
  void add(const compiler::Graph& graph, const std::optional<ScalarChange>& change, Fate fate);
  [[nodiscard]] std::int64_t variants() const { return variants_; }
  /// For each node, whether its call is another than in the last variant. Empty if there is none.
  [[nodiscard]] std::vector<bool> changed_nodes(const compiler::Graph& graph) const;

 private:
  struct Cause {
    std::string text;
    /// Where the op that changed was recorded, if that is known.
    std::string line;
  };

  [[nodiscard]] Cause cause_of(const compiler::Graph& graph,
                               const std::optional<ScalarChange>& change) const;
  void count_compile(const compiler::Graph& graph, const std::optional<ScalarChange>& change);

  std::int64_t variants_ = 0;
  /// By the user's line that ran them.
  std::map<std::string, std::int64_t> compiles_at_;
  /// Each counts once, though it costs a program for each shape.
  std::set<std::size_t> changed_scalars_;
  /// Of the last variant.
  std::vector<ops::CallRef> calls_;
  std::string line_;
  std::uint64_t added_at_ = 0;
};

/// New programs start new families, as in a new process.
void forget_variants();

/// Notes the user's line for a call that has just been planned, so that a message can name it.
/// These two need no lock.
void note_new_call(const ops::CallRef& call);
/// That line, or else nothing.
std::string origin_of(const ops::CallRef& call);

}  // namespace wholeop::runtime

// Programs that differ only in shapes, attributes or scalars are variants of one family. One with
// many variants is reported, and its new ones are interpreted. The caller holds the EngineLock.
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

/// `Always` is for tests.
enum class Interpreting : std::uint8_t { Never, WhenVarying, Always };

Interpreting& interpreting();

/// A scalar that the cached program has as a constant with another value.
struct ScalarChange {
  std::size_t value;
  ir::Number before;
};

/// Its choices follow from the order of the programs alone, and not from the clock or the disk,
/// since an interpreted program may differ from a compiled one in the last bits.
class Family {
 public:
  static std::shared_ptr<Family> of(const compiler::Graph& graph);

  /// For a graph that has no program. It may warn, and the warning may be raised.
  void add(const compiler::Graph& graph, const std::optional<ScalarChange>& change);
  [[nodiscard]] bool prefers_interpreting() const;
  /// Gives whether that program, which has now run so often, is worth compiling.
  bool note_run(std::uint64_t program, std::int64_t runs);

 private:
  void report(const compiler::Graph& graph, const std::optional<ScalarChange>& change,
              const std::string& line) const;

  std::int64_t variants_ = 0;
  /// By the user's line that ran them.
  std::map<std::string, std::int64_t> variants_at_;
  /// Each counts once, though it costs a program for each shape.
  std::set<std::size_t> changed_scalars_;
  /// Of the last variant.
  std::vector<ops::CallRef> calls_;
  std::string line_;
  std::uint64_t added_at_ = 0;

  std::uint64_t last_run_ = 0;
  std::int64_t runs_in_a_row_ = 0;
  bool has_repeated_ = false;
};

/// New programs start new families, as in a new process.
void forget_variants();

/// Notes the user's line for a call that has just been planned, so that a warning can name it.
/// These two need no lock.
void note_new_call(const ops::CallRef& call);
/// That line, or else nothing.
std::string origin_of(const ops::CallRef& call);

}  // namespace wholeop::runtime

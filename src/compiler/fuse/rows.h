// Follows the rows of a wide matrix through views. A row is all of a tensor's last dimension, and
// rows are numbered in row-major order.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "compiler/fuse/links.h"

namespace wholeop::compiler {

/// For each row of one tensor, the row of another that it is, or kNoRow.
using Rows = std::vector<std::int64_t>;
inline constexpr std::int64_t kNoRow = -1;

Rows all_rows(std::int64_t count);
/// `rows[picks[0]], rows[picks[1]], ...`
Rows picked(const Rows& rows, const Rows& picks);

/// Distinct rows that one view can show.
struct RowLayout {
  static std::optional<RowLayout> of(const Rows& rows);

  std::int64_t first = 0;
  /// Both have two numbers.
  ir::Shape shape;
  ir::Dims steps;
};

/// Reads a graph, and notes the scalars whose values that took.
class Reader {
 public:
  explicit Reader(Graph& graph) : graph_(graph), links_(graph) {}

  [[nodiscard]] const Graph& graph() const { return graph_; }
  [[nodiscard]] const Links& links() const { return links_; }
  [[nodiscard]] const ir::Type& type(std::size_t value) const { return *graph_.values[value].type; }

  /// Nothing for a tensor.
  std::optional<double> number(std::size_t value);
  /// The value that this one is a reshape of.
  [[nodiscard]] std::size_t source_of(std::size_t value) const;
  /// Whether they have the same elements. A view that is read twice may be recorded twice.
  bool are_same(std::size_t a, std::size_t b);
  /// For a view, or the gradient of one, that moves whole rows of its first operand.
  std::optional<Rows> rows_moved_by(const Graph::Node& node);

 private:
  std::optional<Rows> rows_of_view(const Graph::Node& node);

  Graph& graph_;
  Links links_;
};

/// Whether the node is a view of all of a row-major value, as a matrix in column-major order.
bool is_transpose(const Graph::Node* node);
const ir::Dims& strides_of(const Graph::Node& view, const char* name = "strides");

}  // namespace wholeop::compiler

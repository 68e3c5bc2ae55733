// Builds the nodes that a pass adds to a graph.
#pragma once

#include <map>
#include <string_view>
#include <utility>
#include <vector>

#include "compiler/fuse/rows.h"

namespace wholeop::compiler {

/// Values go by their indices. What would change nothing is not added.
class Additions {
 public:
  using Operands = std::vector<std::pair<std::string, std::size_t>>;

  /// The nodes take their options and their source from `model`.
  Additions(Graph& graph, const Graph::Node& model)
      : graph_(graph), model_{.options = model.options, .source = model.source} {}

  [[nodiscard]] const ir::Type& type(std::size_t value) const { return *graph_.values[value].type; }

  /// The call has all but its operands. The node is valid until the next is added.
  Graph::Node& add(ops::Call call, const Operands& operands);
  std::size_t add(std::string_view entry, const Operands& operands, const ir::Type& result,
                  ir::Attributes attributes = {});

  std::size_t converted(std::size_t value, const ir::Type& to);
  std::size_t reshaped(std::size_t value, const ir::Shape& shape);
  std::size_t transposed(std::size_t matrix);
  std::size_t scaled(std::size_t value, double factor);
  std::size_t sum(std::size_t a, std::size_t b);

  /// These rows of a matrix, or elements of a vector. A RowLayout must describe them.
  std::size_t taken(std::size_t value, const Rows& rows);
  /// The inverse: `whole` with `value` in those rows.
  std::size_t put(std::size_t whole, std::size_t value, const Rows& rows);
  std::size_t zeros(const ir::Type& of);

  /// Makes an added value take the place of an old one, whose node goes.
  void replace(std::size_t old, std::size_t value);
  /// Moves the nodes into the graph, less those whose calls are cleared, and sorts them all.
  void finish() &&;

 private:
  std::size_t literal(ir::DType dtype, const ir::Number& number);
  std::size_t view(Operands operands, const Rows& rows, const ir::Type& result);

  Graph& graph_;
  Graph::Node model_;
  std::vector<Graph::Node> nodes_;
  std::map<std::size_t, std::size_t> names_;
  std::size_t first_value_ = graph_.values.size();
};

}  // namespace wholeop::compiler

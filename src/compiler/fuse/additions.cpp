#include "compiler/fuse/additions.h"

#include <algorithm>
#include <cmath>
#include <iterator>

#include "compiler/lower/lower.h"

namespace wholeop::compiler {
namespace {

using Node = Graph::Node;

ir::Attributes layouts(const ir::Type& base, ir::Dims strides) {
  return {{"base_strides", ir::dense_array(ir::row_major_strides(base.shape))},
          {"strides", ir::dense_array(std::move(strides))}};
}

/// A row of a vector is one element.
std::int64_t width_of(const ir::Type& type) { return type.elements() / type.shape[0]; }

ir::Shape in_two_levels(const Rows& rows, std::int64_t width) {
  ir::Shape shape = RowLayout::of(rows).value_or(RowLayout()).shape;
  shape.push_back(width);
  return shape;
}

/// Puts each node after those that give its operands, and otherwise keeps their order.
void sort_nodes(Graph& graph) {
  const Links links(graph);
  std::vector<bool> is_placed(graph.nodes.size());
  const auto placed = [&](const Node* node) { return is_placed[node - graph.nodes.data()]; };
  std::vector<Node> sorted;
  sorted.reserve(graph.nodes.size());
  for (Node& next : graph.nodes) {
    for (std::vector<Node*> waiting{&next}; !placed(&next);) {
      Node* node = waiting.back();
      const auto missing = std::ranges::find_if(node->operands, [&](size_t operand) {
        return links.producer(operand) != nullptr && !placed(links.producer(operand));
      });
      if (missing != node->operands.end()) {
        waiting.push_back(links.producer(*missing));
        continue;
      }
      placed(node) = true;
      sorted.push_back(std::move(*node));
      waiting.pop_back();
    }
  }
  graph.nodes = std::move(sorted);
}

}  // namespace

Node& Additions::add(ops::Call call, const Operands& operands) {
  Node& node = nodes_.emplace_back(model_);
  call.operands.clear();
  for (const auto& [name, value] : operands) {
    call.operands.push_back(
        {.name = name, .type = type(value), .is_scalar = graph_.values[value].number.has_value()});
    node.operands.push_back(value);
  }
  node.call = intern(std::move(call));
  for (const ops::Result& result : node.call->results) {
    node.results.push_back(graph_.values.size());
    graph_.values.push_back({&result.type});
  }
  return node;
}

size_t Additions::add(std::string_view entry, const Operands& operands, const ir::Type& result,
                      ir::Attributes attributes) {
  return add({.entry = &ops::entry(entry),
              .attributes = std::move(attributes),
              .results = {{0, result}}},
             operands)
      .results[0];
}

size_t Additions::converted(size_t value, const ir::Type& to) {
  return type(value) == to && !graph_.values[value].number ? value
                                                           : add("convert", {{"self", value}}, to);
}

size_t Additions::reshaped(size_t value, const ir::Shape& shape) {
  if (type(value).shape == shape) return value;
  return add("read_view", {{"base", value}}, {type(value).dtype, shape},
             layouts(type(value), ir::row_major_strides(shape)));
}

size_t Additions::transposed(size_t matrix) {
  const ir::Type& given = type(matrix);
  return add("read_view", {{"base", matrix}}, {given.dtype, {given.shape[1], given.shape[0]}},
             layouts(given, {1, given.shape[1]}));
}

size_t Additions::scaled(size_t value, double factor) {
  // It may be a quotient of equal numbers that were rounded on the way.
  if (std::abs(std::abs(factor) - 1) < 1e-15)
    return factor > 0 ? value : add("neg", {{"self", value}}, type(value));
  return add("mul", {{"self", value}, {"other", literal(widened(type(value).dtype), factor)}},
             type(value));
}

size_t Additions::sum(size_t a, size_t b) {
  return add("add", {{"self", a}, {"other", b}, {"alpha", literal(widened(type(a).dtype), 1.0)}},
             type(a));
}

size_t Additions::taken(size_t value, const Rows& rows) {
  const ir::Type& whole = type(value);
  if (rows == all_rows(whole.shape[0])) return value;
  ir::Shape shape = whole.shape;
  shape[0] = std::ssize(rows);
  return reshaped(
      view({{"base", value}}, rows, {whole.dtype, in_two_levels(rows, width_of(whole))}), shape);
}

size_t Additions::put(size_t whole, size_t value, const Rows& rows) {
  if (rows == all_rows(type(whole).shape[0])) return value;
  const size_t update = reshaped(value, in_two_levels(rows, width_of(type(whole))));
  return view({{"base", whole}, {"update", update}}, rows, type(whole));
}

size_t Additions::zeros(const ir::Type& of) {
  return converted(literal(ir::DType::Bool, false), of);
}

void Additions::replace(size_t old, size_t value) {
  if (value < first_value_ || names_.contains(value))
    value = add("convert", {{"self", value}}, type(old));
  names_.emplace(value, old);
}

void Additions::finish() && {
  const auto rename = [&](size_t& value) {
    if (const auto found = names_.find(value); found != names_.end()) value = found->second;
  };
  for (Node& node : nodes_) {
    std::ranges::for_each(node.operands, rename);
    std::ranges::for_each(node.results, rename);
  }
  std::erase_if(graph_.nodes, [](const Node& old) { return !old.call; });
  std::ranges::move(nodes_, std::back_inserter(graph_.nodes));
  sort_nodes(graph_);
}

size_t Additions::literal(ir::DType dtype, const ir::Number& number) {
  const std::uint64_t bits = bits_of(number, dtype);
  return add("literal", {}, {dtype, {}},
             {{"bytes", std::string(reinterpret_cast<const char*>(&bits), byte_width(dtype))}});
}

size_t Additions::view(Operands operands, const Rows& rows, const ir::Type& result) {
  const ir::Type& whole = type(operands[0].second);
  const std::int64_t width = width_of(whole);
  const auto [first, shape, steps] = RowLayout::of(rows).value_or(RowLayout());
  const char* const entry = operands.size() > 1 ? "write_view" : "read_view";
  if (first > 0) operands.emplace_back("offset", literal(ir::DType::I64, first * width));
  return add(entry, operands, result,
             layouts(whole, {steps.at(0) * width, steps.at(1) * width, 1}));
}

}  // namespace wholeop::compiler

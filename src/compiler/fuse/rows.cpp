#include "compiler/fuse/rows.h"

#include <algorithm>
#include <numeric>

#include "ops/layout.h"

namespace wholeop::compiler {
namespace {

using Node = Graph::Node;

bool has_strides(const Node& view, const char* name, const ir::Type& type,
                 const ir::Dims& expected) {
  return ops::Layout{type, strides_of(view, name)}.matches({type, expected});
}

bool has_row_major_base(const Node& view) {
  const ir::Type& base = view.call->type("base");
  return has_strides(view, "base_strides", base, ir::row_major_strides(base.shape));
}

/// Whether the node is a view of all of a row-major value.
bool reads_all(const Node* node) {
  if (!is(node, "read_view") || node->operands.size() != 1) return false;
  const ir::Type& base = node->call->type("base");
  return base.dtype == node->call->result().dtype &&
         base.elements() == node->call->result().elements() && has_row_major_base(*node);
}

bool is_reshape(const Node* node) {
  if (!reads_all(node)) return false;
  const ir::Type& type = node->call->result();
  return has_strides(*node, "strides", type, ir::row_major_strides(type.shape));
}

/// Where each row starts, in elements.
Rows starts_of(const ir::Shape& shape, const ir::Dims& strides, std::int64_t offset) {
  Rows starts{offset};
  for (size_t dim = 0; dim + 1 < shape.size(); ++dim) {
    Rows finer;
    finer.reserve(starts.size() * shape[dim]);
    for (const std::int64_t start : starts) {
      for (std::int64_t i = 0; i < shape[dim]; ++i) finer.push_back(start + i * strides[dim]);
    }
    starts = std::move(finer);
  }
  return starts;
}

/// The gradient of a slice along `dim`, which has `count` places from `first` on.
std::optional<Rows> spread_rows(const ir::Shape& whole, std::int64_t dim, std::int64_t first,
                                std::int64_t count, std::int64_t step) {
  if (dim + 1 == std::ssize(whole) && count != whole.back()) return std::nullopt;
  ir::Dims strides = ir::row_major_strides(whole);
  ir::Shape part = whole;
  part[dim] = count;
  const std::int64_t offset = first * std::exchange(strides[dim], strides[dim] * step);
  Rows rows(ir::element_count(whole) / whole.back(), kNoRow);
  std::int64_t next = 0;
  for (const std::int64_t start : starts_of(part, strides, offset))
    rows.at(start / whole.back()) = next++;
  return rows;
}

}  // namespace

Rows all_rows(std::int64_t count) {
  Rows rows(count);
  std::iota(rows.begin(), rows.end(), 0);
  return rows;
}

Rows picked(const Rows& rows, const Rows& picks) {
  Rows found(picks.size());
  std::ranges::transform(picks, found.begin(),
                         [&](std::int64_t pick) { return pick == kNoRow ? kNoRow : rows[pick]; });
  return found;
}

std::optional<RowLayout> RowLayout::of(const Rows& rows) {
  const std::int64_t count = std::ssize(rows);
  const std::int64_t step = count > 1 ? rows[1] - rows[0] : 1;
  std::int64_t run = 1;
  while (run < count && rows[run] - rows[run - 1] == step) ++run;
  const std::int64_t leap = run < count ? rows[run] - rows[0] : run * step;
  const bool are_distinct = leap > (run - 1) * step || step > (count / run - 1) * leap;
  if (rows[0] < 0 || step <= 0 || leap <= 0 || !are_distinct ||
      rows != starts_of({count / run, run, 1}, {leap, step}, rows[0]))
    return std::nullopt;
  return RowLayout{rows[0], {count / run, run}, {leap, step}};
}

std::optional<double> Reader::number(size_t value) {
  const std::optional<ir::Number>& given = graph_.values[value].number;
  if (!given) return std::nullopt;
  graph_.pinned_scalars.push_back(value);
  return ir::number_as<double>(*given);
}

size_t Reader::source_of(size_t value) const {
  while (is_reshape(links_.producer(value))) value = links_.producer(value)->operands[0];
  return value;
}

bool Reader::are_same(size_t a, size_t b) {
  a = source_of(a);
  b = source_of(b);
  if (a == b) return true;
  if (const std::optional<double> first = number(a)) return first == number(b);
  const Node* x = links_.producer(a);
  const Node* y = links_.producer(b);
  return is(x, "read_view") && y != nullptr && x->call == y->call &&
         std::ranges::equal(x->operands, y->operands,
                            [&](size_t c, size_t d) { return are_same(c, d); });
}

std::optional<Rows> Reader::rows_moved_by(const Node& node) {
  const ir::Type& from = type(node.operands[0]);
  const ir::Type& to = node.call->result();
  if (to.rank() == 0 || to.elements() == 0 || to.dtype != from.dtype ||
      to.shape.back() != from.shape.back())
    return std::nullopt;
  if (is(&node, "read_view")) return rows_of_view(node);
  if (!is(&node, "slice_backward") && !is(&node, "select_backward")) return std::nullopt;
  const auto integer = [&](const char* name) {
    return get(node.call->attributes, name).as<std::int64_t>();
  };
  const std::int64_t dim = ops::wrap_dim(integer("dim"), to.rank());
  if (is(&node, "select_backward"))
    return spread_rows(to.shape, dim, ops::wrap_dim(integer("index"), to.shape[dim]), 1, 1);
  const std::int64_t first = ops::wrap_dim(integer("start"), to.shape[dim]);
  return spread_rows(to.shape, dim, std::max<std::int64_t>(first, 0), from.shape[dim],
                     std::min(integer("step"), to.shape[dim]));
}

std::optional<Rows> Reader::rows_of_view(const Node& node) {
  const ir::Shape& base = type(node.operands[0]).shape;
  const std::int64_t width = base.back();
  const auto offset = node.operands.size() > 1 ? number(node.operands[1]) : 0;
  if (!offset || strides_of(node).back() != 1 || strides_of(node, "base_strides").back() != 1)
    return std::nullopt;
  // A loop may take a view of each row, so the usual base is not walked for each.
  const bool is_row_major = has_row_major_base(node);
  const Rows stored = is_row_major ? Rows() : starts_of(base, strides_of(node, "base_strides"), 0);
  Rows by_place(stored.size());
  for (size_t row = 0; row < stored.size(); ++row)
    by_place.at(stored[row] / width) = static_cast<std::int64_t>(row);
  Rows rows =
      starts_of(node.call->result().shape, strides_of(node), static_cast<std::int64_t>(*offset));
  const std::int64_t elements = ir::element_count(base);
  for (std::int64_t& row : rows) {
    if (row % width != 0 || row >= elements) return std::nullopt;
    row = is_row_major ? row / width : by_place[row / width];
  }
  return rows;
}

bool is_transpose(const Node* node) {
  if (!reads_all(node)) return false;
  const ir::Type& type = node->call->result();
  return type.rank() == 2 && has_strides(*node, "strides", type, {1, type.shape[0]});
}

const ir::Dims& strides_of(const Node& view, const char* name) {
  return get(view.call->attributes, name).as<ir::DenseArray>().values;
}

}  // namespace wholeop::compiler

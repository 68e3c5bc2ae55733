#include "ops/formulas/grouped_products.h"

#include <algorithm>
#include <functional>

#include "ir/control.h"

namespace wholeop::ops {
namespace {

/// A tile of rows, and which of them belong to the group.
struct Tile {
  Value group;
  Value start;
  /// [rows, 1]
  Value is_own;

  [[nodiscard]] Value zero() const { return scalar_like(start, std::int64_t{0}); }
  [[nodiscard]] Value of(Value matrix) const {
    return dynamic_slice(matrix, {start, zero()}, {is_own.size(0), matrix.size(1)});
  }
  [[nodiscard]] Value groups_matrix(Value stack) const {
    const Shape shape{stack.size(1), stack.size(2)};
    return reshape(dynamic_slice(stack, {group, zero(), zero()}, {1, shape[0], shape[1]}), shape);
  }
};

using Update = std::function<Value(const Tile& tile, Value a, Value b, Value result)>;

/// Updates `result` for each tile of each group's rows of `a`.
Value for_each_tile(Value offsets, Value a, Value b, Value result, const Update& update) {
  const std::int64_t rows = a.size(0);
  const std::int64_t groups = offsets.size(0);
  // On average half a tile is wasted for each group, and small tiles make slow products.
  const std::int64_t height = std::min(rows, std::clamp<std::int64_t>(rows / groups, 8, 256));
  // The offsets are the ends of slices.
  const Value given = convert(offsets, DType::I64);
  const Value all = scalar_like(given, rows);
  const Value ends = minimum(maximum(select(given < 0, given + all, given), 0), all);

  const auto add_tile = [&](const Values& state) -> Values {
    const Value next = state[0];
    const Value start = minimum(next, scalar_like(next, rows - height));
    const Value places = start + iota(*next.builder, {DType::I64, {height, 1}}, 0);
    const Tile tile{state[2], start, (places >= next) & (places < state[1])};
    Values after = state;
    after[0] = next + scalar_like(next, height);
    after[5] = update(tile, state[3], state[4], state[5]);
    return after;
  };
  const auto add_group = [&](Value group, const Values& state) -> Values {
    const auto edge = [&](Value i) { return reshape(dynamic_slice(state[0], {i}, {1}), {}); };
    const Values done = ir::loop(
        {edge(group), edge(group + 1), group, state[1], state[2], state[3]},
        [](const Values& inner) { return inner[0] < inner[1]; }, add_tile);
    return {state[0], done[3], done[4], done[5]};
  };
  return ir::repeat(groups, {pad(ends, 0, {1}, {0}, {0}), a, b, result}, add_group).back();
}

Value grouped_by_rows(Value offsets, Value a, Value stack, bool is_transposed) {
  const std::int64_t terms = is_transposed ? 1 : 0;
  const Value zeros = constant(*a.builder, {a.dtype(), {a.size(0), stack.size(2 - terms)}}, 0.0);
  return for_each_tile(offsets, a, stack, zeros, [&](const Tile& tile, Value x, Value w, Value y) {
    const Value product = convert(dot(tile.of(x), 1, tile.groups_matrix(w), terms), y.dtype());
    return dynamic_update_slice(y, select(tile.is_own, product, tile.of(y)),
                                {tile.start, tile.zero()});
  });
}

Value grouped_by_terms(Value offsets, Value a, Value b) {
  const ir::Type type{widened(a.dtype()), {offsets.size(0), a.size(1), b.size(1)}};
  const Value zeros = constant(*a.builder, type, 0.0);
  return for_each_tile(offsets, a, b, zeros, [](const Tile& tile, Value x, Value z, Value sums) {
    const auto own = [&](Value matrix) { return select(tile.is_own, tile.of(matrix), 0); };
    const Value total = tile.groups_matrix(sums) + dot(own(x), 0, own(z), 0);
    return dynamic_update_slice(sums, reshape(total, {1, total.size(0), total.size(1)}),
                                {tile.group, tile.zero(), tile.zero()});
  });
}

}  // namespace

const GroupedProducts kTiledProducts{grouped_by_rows, grouped_by_terms};

}  // namespace wholeop::ops

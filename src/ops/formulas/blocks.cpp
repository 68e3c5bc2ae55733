#include "ops/formulas/blocks.h"

#include <algorithm>

#include "ir/control.h"

namespace wholeop::ops {
namespace {

/// Between a tensor and the stack of its blocks.
class Stacking {
 public:
  Stacking(std::int64_t dim, std::int64_t length, std::int64_t most_rows)
      : dim_(dim),
        length_(length),
        count_((length + most_rows - 1) / most_rows),
        rows_((length + count_ - 1) / count_) {}

  [[nodiscard]] std::int64_t count() const { return count_; }

  [[nodiscard]] Value stacked(Value x) const {
    const Dims none(x.rank());
    Dims extra = none;
    extra[dim_] = count_ * rows_ - length_;
    Shape shape = x.shape();
    shape[dim_] = count_;
    shape.insert(shape.begin() + dim_, rows_);
    return transpose(reshape(pad(x, 0, none, extra, none), shape), blocks_first(x.rank() + 1));
  }

  [[nodiscard]] Value joined(Value stack) const {
    Shape shape = shape_of_slice(stack);
    shape[dim_] = count_ * rows_;
    const Value apart = transpose(stack, ir::inverse(blocks_first(stack.rank())));
    return narrow(reshape(apart, shape), dim_, 0, length_);
  }

  [[nodiscard]] Value places(Value i) const {
    const Value first = convert(i, DType::I32);
    return iota(*i.builder, {DType::I32, {rows_}}, 0) * scalar_like(first, count_) + first;
  }

 private:
  [[nodiscard]] Dims blocks_first(std::int64_t rank) const {
    Dims order = ir::other_dims(rank, {dim_ + 1});
    order.insert(order.begin(), dim_ + 1);
    return order;
  }

  std::int64_t dim_;
  std::int64_t length_;
  std::int64_t count_;
  std::int64_t rows_;
};

Values start_of(Value i, Value stack) {
  Values start(stack.rank(), scalar_like(i, std::int64_t{0}));
  start[0] = i;
  return start;
}

}  // namespace

Shape with_first(std::int64_t size, Shape shape) {
  shape.insert(shape.begin(), size);
  return shape;
}

Shape shape_of_slice(Value stack) {
  return ir::pick(stack.shape(), ir::dims_between(1, stack.rank()));
}

Value slice_of(Value stack, Value i) {
  const Shape shape = shape_of_slice(stack);
  return reshape(dynamic_slice(stack, start_of(i, stack), with_first(1, shape)), shape);
}

Value with_slice(Value stack, Value i, Value slice) {
  return dynamic_update_slice(stack, reshape(slice, with_first(1, slice.shape())),
                              start_of(i, stack));
}

BlockResults in_blocks(const RowBlock& whole, std::int64_t dim, std::int64_t most_rows,
                       const std::function<BlockResults(const RowBlock&)>& formula) {
  const std::int64_t length = whole.rows[0].size(dim);
  if (length <= most_rows) return formula(whole);
  const Stacking stacking(dim, length, most_rows);

  // The state is the operands, and then the results so far.
  Values state;
  each_given(whole.rows, [&](Value x) {
    return state.emplace_back(x.size(dim) == length ? stacking.stacked(x) : x);
  });
  each_given(whole.shared, [&](Value x) { return state.emplace_back(x); });
  const auto operands = std::ssize(state);
  const auto on_block = [&](Value i, const Values& now) {
    auto next = now.begin();
    const auto rows_of = [&](Value x) {
      const Value stack = *next++;
      return stack.rank() == x.rank() ? stack : slice_of(stack, i);
    };
    return formula({each_given(whole.rows, rows_of),
                    each_given(whole.shared, [&](Value) { return *next++; }), stacking.places(i)});
  };

  // A first try, which is thrown away, tells the types of the results.
  ir::Module scratch;
  ir::Builder trial(scratch);
  const BlockResults model =
      on_block(trial.add_argument({DType::I64, {}}),
               each_given(state, [&](Value x) { return trial.add_argument(x.type()); }));
  const auto start = [&](DType dtype, const Shape& shape) {
    return state.emplace_back(constant(*state[0].builder, {dtype, shape}, false));
  };
  each_given(model.rows,
             [&](Value y) { return start(y.dtype(), with_first(stacking.count(), y.shape())); });
  each_given(model.sums, [&](Value y) { return start(y.dtype(), y.shape()); });

  const Values last = ir::repeat(stacking.count(), state, [&](Value i, Values now) {
    const BlockResults found = on_block(i, now);
    auto next = now.begin() + operands;
    each_given(found.rows, [&](Value y) {
      Value& stack = *next++;
      return stack = with_slice(stack, i, y);
    });
    each_given(found.sums, [&](Value y) {
      Value& total = *next++;
      return total = total + y;
    });
    return now;
  });
  auto next = last.begin() + operands;
  return {each_given(model.rows, [&](Value) { return stacking.joined(*next++); }),
          each_given(model.sums, [&](Value) { return *next++; })};
}

}  // namespace wholeop::ops

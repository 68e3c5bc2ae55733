#include "ops/formulas/scan.h"

#include <algorithm>

#include "ir/control.h"

namespace wholeop::ops {
namespace {

Dims first_two_swapped(std::int64_t rank) {
  Dims order = ir::dims_between(0, rank);
  std::swap(order[0], order[1]);
  return order;
}

}  // namespace

Turn scan(const Turn& whole, const Values& shared, bool is_reversed, const TurnFormula& formula) {
  const std::int64_t count = whole.slices[0].size(0);
  if (count == 1) {
    const auto only = [](Value stack) { return reshape(stack, shape_of_slice(stack)); };
    const Turn found = formula({whole.state, each_given(whole.slices, only)}, shared);
    return {found.state,
            each_given(found.slices, [](Value y) { return reshape(y, with_first(1, y.shape())); })};
  }

  // The loop carries the state, the operands, and then the results so far.
  Values carried = whole.state;
  for (const Values& list : {whole.slices, shared})
    each_given(list, [&](Value x) { return carried.emplace_back(x); });
  const auto operands = std::ssize(carried);
  const auto on_turn = [&](Value i, const Values& now) {
    auto next = now.begin();
    const auto take = [&](Value) { return *next++; };
    const Turn turn{each_given(whole.state, take),
                    each_given(whole.slices, [&](Value) { return slice_of(*next++, i); })};
    return formula(turn, each_given(shared, take));
  };

  // A first try, which is thrown away, tells the types of the results.
  ir::Module scratch;
  ir::Builder trial(scratch);
  const Turn model =
      on_turn(trial.add_argument({DType::I64, {}}),
              each_given(carried, [&](Value x) { return trial.add_argument(x.type()); }));
  each_given(model.slices, [&](Value y) {
    return carried.emplace_back(
        constant(*carried[0].builder, {y.dtype(), with_first(count, y.shape())}, false));
  });

  const Values last = ir::repeat(count, carried, [&](Value turn, Values now) {
    const Value i = is_reversed ? scalar_like(turn, count - 1) - turn : turn;
    const Turn found = on_turn(i, now);
    std::ranges::copy(found.state, now.begin());
    auto next = now.begin() + operands;
    each_given(found.slices, [&](Value y) {
      Value& stack = *next++;
      return stack = with_slice(stack, i, y);
    });
    return now;
  });
  auto next = last.begin() + operands;
  return {{last.begin(), last.begin() + std::ssize(whole.state)},
          each_given(model.slices, [&](Value) { return *next++; })};
}

Value in_chunks(Value x, std::int64_t most) {
  const std::int64_t size = std::min(most, x.size(1));
  const std::int64_t count = (x.size(1) + size - 1) / size;
  const Dims none(x.rank());
  Dims extra = none;
  extra[1] = count * size - x.size(1);
  Shape shape = x.shape();
  shape[1] = size;
  shape.insert(shape.begin() + 1, count);
  return transpose(reshape(pad(x, 0, none, extra, none), shape), first_two_swapped(x.rank() + 1));
}

Value unchunked(Value chunks, std::int64_t length) {
  Shape shape = shape_of_slice(chunks);
  shape[1] *= chunks.size(0);
  return narrow(reshape(transpose(chunks, first_two_swapped(chunks.rank())), shape), 1, 0, length);
}

}  // namespace wholeop::ops

// StableHLO ops whose regions are written by the caller: loops, sorts and joint reductions.
//
// A region may use no value from outside, so a loop carries what it only reads in its state.
#pragma once

#include <cstdint>
#include <functional>

#include "ir/stablehlo.h"

namespace wholeop::ir {

/// `while (condition(state)) state = body(state)`, for a condition that is a rank-0 bool.
Values loop(const Values& state, const std::function<Value(const Values&)>& condition,
            const std::function<Values(const Values&)>& body);

/// `state = body(i, state)` for each `i` below `count`, where `i` is a rank-0 int64.
Values repeat(std::int64_t count, const Values& state,
              const std::function<Values(Value i, const Values&)>& body);

/// Sorts all operands together along `dim`, stably. `before` gets one element of each, twice.
Values sort(const Values& operands, std::int64_t dim,
            const std::function<Value(const Values& a, const Values& b)>& before);

/// Reduces all operands together. `combine` is associative, and `identities` have rank 0.
Values reduce_together(const Values& operands, const Values& identities, const Dims& dims,
                       const std::function<Values(const Values& a, const Values& b)>& combine);

}  // namespace wholeop::ir

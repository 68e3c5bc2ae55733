// A loop that carries a state through a sequence, a chunk at a time.
#pragma once

#include <functional>

#include "ops/formulas/blocks.h"

namespace wholeop::ops {

/// What goes into a turn, and what comes out. `slices` may have gaps.
struct Turn {
  Values state;
  Values slices;
};

using TurnFormula = std::function<Turn(const Turn& turn, const Values& shared)>;

/// The first dimension of the slices, given and returned, counts the turns. The formula may use no
/// value but its arguments.
Turn scan(const Turn& whole, const Values& shared, bool is_reversed, const TurnFormula& formula);

/// From [batch, length, ...] to [chunks, batch, up to `most`, ...]. Zeros fill up the last chunk.
Value in_chunks(Value x, std::int64_t most);
/// The inverse.
Value unchunked(Value chunks, std::int64_t length);

}  // namespace wholeop::ops

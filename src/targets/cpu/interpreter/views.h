// A view's strides count in its storage as eager would lay that out. The interpreter often has the
// elements in another order, and most views can show them there too.
#pragma once

#include <cstdint>
#include <optional>

#include "targets/cpu/interpreter/array.h"

namespace wholeop::interpreter {

/// In elements.
struct Placement {
  Strides strides;
  std::int64_t offset = 0;
};

/// The view of this shape, for a base that lies as `actual` says and not as `assumed`. Both have a
/// stride for each dimension, and `assumed` leaves no gaps. Nothing if no strides show it there.
std::optional<Placement> moved(const Placement& view, const ir::Shape& shape, const ir::Shape& base,
                               const Strides& assumed, const Strides& actual);

}  // namespace wholeop::interpreter

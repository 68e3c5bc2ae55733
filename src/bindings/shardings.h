// Shardings as Python has them: `(names, sizes, axes)` in tuples, or None.
#pragma once

#include <pybind11/pybind11.h>

#include "ir/sharding.h"

namespace wholeop::bindings {

pybind11::object sharding_to_python(ir::ShardingRef sharding);
ir::ShardingRef sharding_from(pybind11::handle given);

}  // namespace wholeop::bindings

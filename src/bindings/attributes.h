// Attributes as Python objects. A dtype is its MLIR name, as bytes.
#pragma once

#include <pybind11/pybind11.h>

#include "ir/attribute.h"

namespace wholeop::bindings {

/// python/wholeop/_attributes.py has checked them.
ir::Attributes attributes_from(const pybind11::dict& given);
pybind11::dict to_python(const ir::Attributes& attributes);
/// As (shape, dtype) pairs.
pybind11::list to_python(const std::vector<ir::Type>& types);

}  // namespace wholeop::bindings

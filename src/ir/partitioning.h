// Steers XLA around what it gets wrong when one op's work is spread over devices.
#pragma once

#include <string>

#include "ir/builder.h"

namespace wholeop::ir {

/// Keeps Shardy from splitting these dimensions, if the builder has a mesh.
Value whole_along(Value x, const Dims& dims);
/// Likewise for each dimension that the mesh could split into unequal parts.
Value evenly_split(Value x);

/// Whether XLA's collectives would drop a NaN, as their minimum and maximum do.
bool drops_nan(const std::string& combiner, DType dtype);
/// Integers in the order of the floats, where that of NaN wins under `combiner`.
Value to_keys(Value x, const std::string& combiner);
Value from_keys(Value keys, DType dtype);

/// The signed integer of a float type's width. Any other type is its own.
DType bits_of(DType dtype);

}  // namespace wholeop::ir

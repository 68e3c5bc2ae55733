// Products of a few rows with a large matrix, as in generating text. They take as long as reading
// that matrix does, so it is read once, where it lies.
#pragma once

#include <cstdint>

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/matrix/product.h"

namespace wholeop::kernels::matrix {

inline constexpr std::int64_t kMostThinRows = 16;

/// For up to kMostThinRows rows, and a product that does not accumulate. Each sum is taken in an
/// order that depends on the shape and on the right operand's layout.
void compute_thin(const Threads& threads, const Product& product);
/// The same for as few columns, and a result in float32.
void compute_narrow(const Threads& threads, const Product& product);

}  // namespace wholeop::kernels::matrix

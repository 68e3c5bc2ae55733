// Products that leave out rows of zeros. The gradient of a token is such a row if the token is
// padding, or if the loss does not depend on it.
#pragma once

#include "targets/cpu/kernels/matrix/product.h"

namespace wholeop::kernels::matrix {

/// Gives false, and has written nothing, if there are too few such rows or if they meet a number
/// that is not finite. What it does depends on the operands alone.
bool compute_without_zeros(const Threads& threads, const Product& product);

}  // namespace wholeop::kernels::matrix

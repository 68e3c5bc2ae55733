// Lets products of half types give half results, as cuBLAS and cuDNN do.
#pragma once

#include "ir/module.h"

namespace wholeop::cuda {

/// Both libraries accumulate in float32 whatever the result's type. A float32 result would be
/// written out and read again only to be rounded, and for a convolution XLA would widen the
/// operands too. A bfloat16 bias is then added in that type, where cuBLAS can take it over.
void narrow_products(ir::Module& module);

}  // namespace wholeop::cuda

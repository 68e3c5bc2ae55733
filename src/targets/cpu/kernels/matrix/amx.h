// Products of bfloat16 on Intel's tile unit. Only the avx512 variant has the functions.
#pragma once

#include <cstdint>

#include "targets/cpu/kernels/matrix/block.h"

namespace wholeop::kernels::matrix {

/// A tile register is a square of this many words.
inline constexpr std::int64_t kAmxSide = 16;

/// The first call asks Linux for the tile registers, for the whole process, and tries them.
bool is_amx_usable();

void multiply_with_amx(const Left& left, const Right& right, std::int64_t columns, const Sums& sums,
                       Ahead& ahead);

}  // namespace wholeop::kernels::matrix

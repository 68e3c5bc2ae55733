// Arguments that several entries of linear algebra take.
#pragma once

#include <vector>

#include "ops/catalogue.h"
#include "ops/linalg/matrices.h"

namespace wholeop::ops::linalg {

/// With `check_errors`, the call itself has to raise LinAlgError.
inline bool only_reports_errors(const Call& call) {
  return !ir::get(call.attributes, "check_errors").as<bool>();
}

/// PyTorch's pivots, which count from 1, as those of an `Lu`.
inline Value given_pivots(Value pivots, const Shape& batch) {
  return stacked(as_rows(convert(pivots, DType::I64)), batch) - 1;
}

inline std::vector<Requirement> pivots_are_rows(Value pivots, Value packed) {
  return {{(pivots >= 1) & (pivots <= scalar_like(pivots, packed.size(-2))),
           "pivots must be between 1 and the number of rows, as the factorization gives them"}};
}

}  // namespace wholeop::ops::linalg

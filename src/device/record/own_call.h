// Records the entries that have signatures of their own, for which no plan is made.
#pragma once

#include <ATen/core/Tensor.h>

#include <utility>
#include <vector>

#include "ir/attribute.h"

namespace wholeop::device {

struct OwnCall {
  const char* entry = nullptr;
  /// By name, which the tensors of a list share. Undefined operands and results are left out.
  std::vector<std::pair<const char*, at::Tensor>> operands;
  ir::Attributes attributes;
  std::vector<at::Tensor> results;
  /// A single number on the host is then a scalar that may change from step to step, and no error.
  bool takes_numbers = false;
};

/// The caller has checked the arguments, and made the results.
void record_own(const OwnCall& given);

}  // namespace wholeop::device

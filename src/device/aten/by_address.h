// Lets Python record the entries that have signatures of their own. This header includes nothing
// from torch.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "device/backend/addresses.h"
#include "ir/attribute.h"

namespace wholeop::device {

/// As record_own.
void record_by_address(const std::string& entry,
                       const std::vector<std::pair<std::string, TensorAddress>>& operands,
                       ir::Attributes attributes,
                       const std::vector<std::optional<TensorAddress>>& results);

/// Whether no transform, dispatch mode or subclass needs to see what is done with any of them.
bool are_plain(const std::vector<TensorAddress>& tensors);

}  // namespace wholeop::device

// Checks that the kernels' plans share.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "ir/kernel.h"

namespace wholeop::kernels {

/// Declines unless the operands and results have exactly these types. A kernel trusts its plan for
/// the size of every buffer, and a module that was read from a file may declare any types.
inline std::optional<ir::Declined> mismatch(const ir::Signature& signature,
                                            const std::vector<ir::Type>& operands,
                                            const std::vector<ir::Type>& results) {
  const auto compare = [](const std::string& role, const std::vector<ir::Type>& actual,
                          const std::vector<ir::Type>& expected) -> std::optional<ir::Declined> {
    if (actual.size() != expected.size()) {
      return ir::Declined{"expected " + std::to_string(expected.size()) + " " + role + "s, got " +
                          std::to_string(actual.size())};
    }
    for (std::size_t index = 0; index < actual.size(); ++index) {
      if (actual[index] == expected[index]) continue;
      return ir::Declined{role + " " + std::to_string(index) + " must be " +
                          ir::to_string(expected[index]) + ", got " + ir::to_string(actual[index])};
    }
    return std::nullopt;
  };
  if (auto declined = compare("operand", signature.operands, operands)) return declined;
  return compare("result", signature.results, results);
}

/// The float32 type with the shape of the first operand.
inline ir::Type float32_like_first(const ir::Signature& signature) {
  return {ir::DType::F32, signature.operands.empty() ? ir::Shape{} : signature.operands[0].shape};
}

}  // namespace wholeop::kernels

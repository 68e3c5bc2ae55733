// The composites that training commonly uses have signatures without the accidents of ATen's
// schemas. One set of rules makes those, from a recorded call and from an earlier version alike:
//
// - `grad_out`, `train` and `group` are `grad_output`, `training` and `num_groups`.
// - What the types say already, or only autograd needs, is left out.
// - `dim` is never negative, and a list of dimensions is sorted and names them all.
// - `reduction` is "none", "mean" or "sum".
// - A window has a size, stride, padding and dilation for each dimension.
// - `padding_idx` is absent if there is no padding.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/kernel.h"
#include "ops/call.h"

namespace wholeop::ops {

/// Says that these entries are tidy from this version on, and lack these further attributes.
bool tidy_from(int version, const std::vector<std::string>& entries,
               const std::vector<std::string>& dropped = {});

/// An argument as a signature shows it, such as `dim` and `i64[]?`.
struct Declaration {
  std::string name;
  std::string type;
};

/// From one of the schema. Absent if the signature lacks it.
std::optional<Declaration> tidied(const std::string& entry, Declaration given);

/// From ATen's code.
std::string_view reduction_named(std::int64_t code);

/// For a call that has the schema's arguments.
void tidy(Call& call);

/// Gives a use of a version from before its entry was tidy the attributes and the version that it
/// would have today, and says whether it did. Its operands, results and meaning stay.
bool upgrade(std::string_view composite, ir::Signature& signature);

}  // namespace wholeop::ops

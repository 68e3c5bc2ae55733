// Records the entries that exchange data between processes. The caller holds the Lock.
#pragma once

#include <string>
#include <vector>

#include "trace/value.h"

namespace wholeop::trace {

/// Throws where a collective cannot be recorded: in a user's composite, or for an export.
void require_collectives_allowed();

/// `operands` are the data and the token. Gives the result and the next token.
std::vector<ValueRef> record_collective(const std::string& name, ir::Attributes attributes,
                                        std::vector<ValueRef> operands, const ir::Type& result);

}  // namespace wholeop::trace

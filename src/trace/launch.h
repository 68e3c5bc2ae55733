// Runs one program, and says what went wrong. The caller holds the EngineLock, and other threads
// record while the program is compiled and run.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ops/checks.h"
#include "runtime/findings.h"
#include "runtime/program_cache.h"
#include "trace/lane.h"

namespace wholeop::trace {

/// Runs `more`, and what those and the roots depend on. It throws only for Ctrl-C and the like,
/// and then each of its programs has run whole or not at all.
std::optional<Failure> attempt(const std::vector<ValueRef>& roots, const Nodes& more, Cause cause);

/// Gives the value's buffer, and leaves the pending graph as it is. Checks are not enforced.
Handle evaluate(const ValueRef& value);

/// Runs a program with this many outputs, counts it, and tells those who watch. Call it Unlocked.
runtime::Engine::Run launch(const runtime::Program& program, const std::vector<Handle>& arguments,
                            std::size_t outputs, Cause cause,
                            std::span<const ir::Number> numbers = {});

/// Gives the failure's errors to the values that it has tainted.
void discard_tainted(const Failure& failure);
/// For an argument of a run that failed: if its buffer is gone, using it raises from now on.
void discard_if_lost(Value& value, const std::exception_ptr& thrown);

/// The exception itself if it is an Error, and otherwise one with the first line of its message.
Error error_from(const std::exception_ptr& thrown);

/// "embedding: index 9 is out of range for a table of 8 rows", and then `more`.
Error failure(const ops::Call& call, const ops::Check& check, std::int64_t index,
              const std::string& more = "");

}  // namespace wholeop::trace

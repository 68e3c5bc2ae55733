// Runs the pending graph, and moves data. The caller holds the Lock.
#pragma once

#include <string>
#include <vector>

#include "ops/checks.h"
#include "trace/findings.h"
#include "trace/loops.h"
#include "trace/program_cache.h"
#include "trace/value.h"

namespace wholeop::trace {

/// Runs what the roots depend on. A failed compile changes nothing; a failed run leaves its error
/// in the values that it would have given.
void run(const std::vector<ValueRef>& roots, Cause cause = Cause::Read);

/// Gives the value's buffer, and leaves the pending graph as it is. Checks are not enforced.
Handle evaluate(const ValueRef& value);

/// Runs a program with this many outputs, counts it, and tells those who watch.
Engine::Run launch(const Program& program, const std::vector<Handle>& arguments,
                   std::size_t outputs, Cause cause);

/// Runs everything that a living tensor depends on.
void sync(Cause cause = Cause::Sync);

/// Syncs if the pending graph has grown past what XLA compiles in reasonable time.
void sync_if_large();
/// As sync_if_large, and also syncs if this op begins another turn of a loop.
void sync_if_due(const LoopFinder::Event& event);

/// Runs what `value` depends on, any pending backward pass, which shares that work, and pending
/// checks.
void prepare_read(const ValueRef& value);

/// Both copy; the data is in row-major order. Downloading runs what is needed, and no more.
ValueRef upload(const ir::Type& type, const void* data);
void download(const ValueRef& value, void* data);

/// The program that gives these values, as emitted or with kernels selected. Runs nothing.
std::string program_text(const std::vector<ValueRef>& values, bool with_kernels);

/// "embedding: index 9 is out of range for a table of 8 rows", and then `more`.
Error failure(const ops::Call& call, const ops::Check& check, std::int64_t index,
              const std::string& more = "");

}  // namespace wholeop::trace

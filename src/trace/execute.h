// Decides when the calling thread's pending work runs, and moves data. The caller holds the Lock,
// which is let go during a run. So an op calls these before it reads its operands, not after.
#pragma once

#include <string>
#include <vector>

#include "runtime/findings.h"
#include "trace/loops.h"
#include "trace/value.h"

namespace wholeop::trace {

/// Runs `more`, and what those and the roots depend on. If that fails, what it refuses is undone.
///
/// In a backward pass that other processes share, only a read throws. Otherwise the failure waits
/// for the end of the pass, so that the others get the collectives that they wait for.
void run(const std::vector<ValueRef>& roots, Cause cause = Cause::Read, const Nodes& more = {});

/// The values of the living tensors that this thread wrote, and that a sync would compute.
std::vector<ValueRef> pending_values();

/// Runs those, and the thread's checks.
void sync(Cause cause = Cause::Sync);

/// Returns once all programs have finished.
void wait();

/// Syncs if the pending graph has grown past what XLA compiles in reasonable time.
void sync_if_large();
/// As sync_if_large, and also syncs if this op begins another turn of a loop.
void sync_if_due(const LoopFinder::Event& event);

/// Runs the thread's checks, and what threads that have ended left pending.
void run_checks();
/// Runs those, and any pending backward pass.
void run_backward();
/// Runs the checks, what these depend on, and any pending backward pass, which shares that work.
void prepare_read(const std::vector<ValueRef>& values);
/// Before a value is used: runs the checks behind it that this thread's savepoints do not cover.
void admit(const ValueRef& value);

/// Both copy; the data is in row-major order. Downloading runs what is needed, and no more.
ValueRef upload(const ir::Type& type, const void* data);
void download(const ValueRef& value, void* data);

/// The program that gives these values, as emitted or with kernels selected. Runs nothing.
std::string program_text(const std::vector<ValueRef>& values, bool with_kernels);

}  // namespace wholeop::trace

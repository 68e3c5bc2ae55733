// Lets a command watch the programs that run. The caller holds the EngineLock.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "compiler/outcomes.h"
#include "compiler/select/comparisons.h"

namespace wholeop::runtime {

using Findings = std::vector<std::pair<compiler::Comparison, compiler::Deviation>>;

/// While it is set, each kernel also runs beside its decomposition, and it is told of each run.
inline std::function<void(const Findings&)>& findings_reader() {
  static auto& reader = *new std::function<void(const Findings&)>;
  return reader;
}

/// What made a program run.
enum class Cause : std::uint8_t { Sync, Read, Loop, Size };

/// It is told of each run of a program, by a number that only that program has.
using RunReader =
    std::function<void(std::uint64_t program, const std::vector<compiler::Use>&, Cause)>;

inline RunReader& run_reader() {
  static auto& reader = *new RunReader;
  return reader;
}

/// Something that costs time and that the user can change.
enum class Loss : std::uint8_t { Fusion, NewProgram };

/// It is told what was lost and why, and the user's line if that is known. It is set before any
/// work is recorded, so reading it needs no lock.
using LossReader = std::function<void(Loss, const std::string& text, const std::string& line)>;

inline LossReader& loss_reader() {
  static auto& reader = *new LossReader;
  return reader;
}

/// If set, the reader of runs is told what would become of the composites there.
inline std::string& reported_platform() {
  static auto& platform = *new std::string;
  return platform;
}

}  // namespace wholeop::runtime

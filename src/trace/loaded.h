// Runs the module of an export. The caller holds the EngineLock.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "compiler/foreign/parsed_module.h"
#include "runtime/program_cache.h"
#include "trace/value.h"

namespace wholeop::trace {

/// It compiles again when the options or the kernels for its composites change.
class Loaded {
 public:
  /// `donations` is as for a Function.
  Loaded(compiler::ParsedModule parsed, std::map<std::size_t, std::size_t> donations);

  /// Nothing else may hold the buffers of the arguments that are donated. `keep` takes the results.
  void run(const std::vector<ValueRef>& arguments,
           const std::function<void(std::vector<ValueRef>)>& keep);

 private:
  const runtime::Program& program();

  std::set<std::string> names_;
  ir::Module module_;
  std::string key_;
  std::optional<runtime::Program> program_;
};

}  // namespace wholeop::trace

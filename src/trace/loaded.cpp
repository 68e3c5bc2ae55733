#include "trace/loaded.h"

#include <utility>

#include "ir/byte_key.h"
#include "trace/execute.h"
#include "trace/launch.h"
#include "trace/record.h"
#include "trace/sink.h"

namespace wholeop::trace {

Loaded::Loaded(compiler::ParsedModule parsed, std::map<size_t, size_t> donations)
    : names_(parsed.bare_names()), module_(std::move(parsed.module)) {
  names_.insert("mm");
  module_.main.attributes.reset();
  module_.main.donations = std::move(donations);
}

const runtime::Program& Loaded::program() {
  const std::shared_ptr<const compiler::Options> options = recording().options;
  ir::ByteKey key;
  key.add_range(runtime::current_settings());
  for (const std::string& name : names_) {
    key.add(options->composites.names.contains(name), options->decompose.names.contains(name),
            options->kernels.names.contains(name),
            runtime::kernel_changes(ops::Entry{name}.composite_name()));
  }
  if (program_ && key.view() == key_) return *program_;
  program_.reset();
  key_ = key.str();
  const Unlocked unlocked;
  return program_.emplace(runtime::build(
      [&](const auto& destination) { return finish(module_, *options, destination); },
      [&] { return print(module_); }));
}

void Loaded::run(const std::vector<ValueRef>& arguments,
                 const std::function<void(std::vector<ValueRef>)>& keep) {
  require_live("calls a step that was loaded",
               {"Call it outside, and pass the result in.", "Export the model's own code."});
  const ir::Function& main = module_.main;
  if (!std::ranges::equal(arguments, main.types_of(main.body.arguments), {}, type_of))
    throw Error("the arguments of a loaded step do not have its types");
  trace::run(arguments, Cause::Read, lane().checked_nodes());
  std::vector<Handle> buffers;
  for (const ValueRef& argument : arguments) {
    if (argument->error) throw Error(*argument->error);
    buffers.push_back(argument->buffer);
  }

  const runtime::Program& compiled = program();
  runtime::Engine::Run run;
  try {
    const Unlocked unlocked;
    run = launch(compiled, buffers, main.body.results.size(), Cause::Sync);
  } catch (...) {
    for (const auto& [argument, result] : main.donations)
      discard_if_lost(*arguments[argument], std::current_exception());
    throw;
  }
  std::vector<ValueRef> results;
  for (size_t i = 0; i < main.body.results.size(); ++i) {
    results.push_back(std::make_shared<Value>(main.types[main.body.results[i]]));
    results.back()->buffer = std::move(run.results[i]);
  }
  keep(std::move(results));
  if (run.interruption) std::rethrow_exception(run.interruption);
}

}  // namespace wholeop::trace

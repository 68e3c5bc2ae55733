// The Engine interface over a Python object; python/wholeop/engine has that object.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "trace/engine.h"

namespace wholeop::bindings {

/// `start` gives the engine, and is called when one is first needed. `user_line` gives a string.
std::unique_ptr<trace::Engine> make_python_engine(pybind11::object start,
                                                  pybind11::object user_line);

// These three are for the engine that is installed. The caller holds the Lock.
/// Calls `function` with the Python object, which may start a new client there.
pybind11::object with_engine(const pybind11::object& function);
/// A buffer's array, laid out so. It must not outlive the Lock, since it may be donated.
pybind11::object array_of(const trace::Handle& buffer, ir::ShardingRef sharding);
/// Takes the array that `make` gives for the Python object.
trace::Handle handle_of(const pybind11::object& make, ir::ShardingRef sharding);

/// The class that is both IndexError and RuntimeError.
pybind11::handle out_of_range_error();
/// `wholeop.RecompileWarning`
pybind11::handle recompile_warning();
void set_python_error(const trace::Error& error);

}  // namespace wholeop::bindings

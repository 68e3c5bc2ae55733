// The Engine interface over a Python object; python/wholeop/engine has that object.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "runtime/engine.h"

namespace wholeop::bindings {

/// `start` gives the engine, and is called when one is first needed.
std::unique_ptr<runtime::Engine> make_python_engine(pybind11::object start);

// These three are for the engine that is installed. The caller holds the EngineLock.
/// Calls `function` with the Python object, which may start a new client there.
pybind11::object with_engine(const pybind11::object& function);
/// A buffer's array, laid out so. It must not outlive that lock, since it may be donated.
pybind11::object array_of(const runtime::Handle& buffer, ir::ShardingRef sharding);
/// Takes the array that `make` gives for the Python object.
runtime::Handle handle_of(const pybind11::object& make, ir::ShardingRef sharding);

}  // namespace wholeop::bindings

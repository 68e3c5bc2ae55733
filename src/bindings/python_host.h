// The Host interface over Python, and the exceptions that Python sees.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "runtime/host.h"

namespace wholeop::bindings {

/// `distance` is as for UserLines.
std::unique_ptr<runtime::Host> make_python_host(pybind11::object distance);

/// Whether it is of the class with this name in wholeop.engine.peers.
bool is_of_ranks(const pybind11::error_already_set& error, const char* kind);
/// The class that is both IndexError and RuntimeError.
pybind11::handle out_of_range_error();
/// `wholeop.RecompileWarning`
pybind11::handle recompile_warning();
void set_python_error(const runtime::Error& error);

}  // namespace wholeop::bindings

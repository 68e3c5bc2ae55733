// The Engine interface over a Python object; python/wholeop/engine has that object.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "trace/engine.h"

namespace wholeop::bindings {

/// `start` gives the engine, and is called when one is first needed. `user_line` gives a string.
std::unique_ptr<trace::Engine> make_python_engine(pybind11::object start,
                                                  pybind11::object user_line);

/// The class that is both IndexError and RuntimeError.
pybind11::handle out_of_range_error();
/// `wholeop.RecompileWarning`
pybind11::handle recompile_warning();
void set_python_error(const trace::Error& error);

}  // namespace wholeop::bindings

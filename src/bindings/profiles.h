// Lets the compiler ask a Python profile what becomes of each composite.
#pragma once

#include <pybind11/pybind11.h>

#include <string>

#include "compiler/foreign/parsed_module.h"

namespace wholeop::bindings {

/// Gives the three maps of `compiler::Applied`.
pybind11::tuple apply_profile(compiler::ParsedModule& parsed, const pybind11::object& profile);

/// What a consumer has to compile, which leaves out the decompositions. Each distinct op name and
/// type comes as (text, origin, location) of its first use.
pybind11::tuple ops_and_types(compiler::ParsedModule& parsed);

/// The first version of a built-in composite, emitted today, that may have this operand, attribute
/// or result.
int first_version_with(const std::string& entry, const std::string& name);

}  // namespace wholeop::bindings

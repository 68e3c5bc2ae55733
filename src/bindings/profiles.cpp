#include "bindings/profiles.h"

#include <pybind11/stl.h>

#include <map>
#include <tuple>
#include <utility>

#include "bindings/attributes.h"
#include "compiler/foreign/profile.h"
#include "ops/catalogue.h"
#include "ops/versions.h"

namespace wholeop::bindings {
namespace {

namespace py = pybind11;
using compiler::ParsedModule;

std::vector<compiler::Port> ports_from(py::handle given) {
  std::vector<compiler::Port> ports;
  for (const py::handle port : given) {
    const py::object dtype = port.attr("dtype");
    ports.push_back({port.attr("place").cast<size_t>(),
                     port.attr("permutation").cast<std::optional<ir::Dims>>(),
                     port.attr("shape").cast<std::optional<ir::Shape>>(),
                     dtype.is_none() ? std::nullopt : std::optional(dtype_from(dtype)),
                     port.attr("copies").cast<std::int64_t>()});
  }
  return ports;
}

compiler::Adaptation adaptation_from(const py::object& given) {
  compiler::Adaptation made{
      .rule = given.attr("rule").cast<size_t>(),
      .composite = {given.attr("name").cast<std::string>(), given.attr("version").cast<int>(),
                    attributes_from(given.attr("attributes"))},
      .operands = ports_from(given.attr("operands")),
      .results = ports_from(given.attr("results")),
      .folded = given.attr("folded").cast<std::vector<size_t>>(),
      .operand_names = given.attr("operand_names").cast<std::vector<std::string>>()};
  for (const py::handle fill : given.attr("fills")) {
    const auto [kind, shape, dtype] = fill.cast<std::tuple<int, ir::Shape, py::bytes>>();
    made.fills.push_back({static_cast<compiler::Fill::Kind>(kind), {dtype_from(dtype), shape}});
  }
  return made;
}

/// Each step as (op name, attributes, (shape, dtype)).
py::list steps_of(const std::vector<compiler::Constant>& constants) {
  py::list all;
  for (const compiler::Constant& constant : constants) {
    py::list steps;
    for (const auto& [op, type] : constant)
      steps.append(
          py::make_tuple(op.name, to_python(op.attributes), to_python(std::vector{type})[0]));
    all.append(steps);
  }
  return all;
}

py::dict counts_of(const std::map<std::string, size_t>& counts) {
  py::dict named;
  for (const auto& [name, count] : counts) named[text_of(name)] = count;
  return named;
}

/// The origin and the location of the first use of each text.
using Firsts = std::map<std::string, std::pair<size_t, std::string>>;

py::list listed(const Firsts& firsts) {
  py::list all;
  for (const auto& [text, first] : firsts)
    all.append(py::make_tuple(text_of(text), first.first, text_of(first.second)));
  return all;
}

}  // namespace

py::tuple apply_profile(ParsedModule& parsed, const py::object& profile) {
  const auto asks = [&](const char* method) {
    return [&profile, method](const std::string& name) {
      return profile.attr(method)(text_of(name)).cast<bool>();
    };
  };
  const auto adapt = [&](const std::string& name, const compiler::Site& site) {
    const ir::Signature& signature = site.signature;
    const py::object found = profile.attr("adapt")(
        text_of(name), site.has_foreign_types, signature.version, to_python(signature.operands),
        to_python(signature.results), signature.unread_results, to_python(signature.attributes),
        steps_of(site.constants));
    return found.is_none() ? std::nullopt : std::optional(adaptation_from(found));
  };
  const compiler::Applied applied = compiler::apply_profile(
      parsed, {asks("keeps"), asks("knows"), adapt, profile.attr("unrolls_loops").cast<bool>()});
  const py::dict sources;
  for (const auto& [origin, name] : applied.sources) sources[py::int_(origin)] = text_of(name);
  return py::make_tuple(counts_of(applied.kept), counts_of(applied.decomposed), sources);
}

py::tuple ops_and_types(ParsedModule& parsed) {
  Firsts ops;
  Firsts types;
  for (const ir::Function* function : parsed.entries()) {
    for (const ir::ValueId value : function->body.arguments) {
      const auto found = function->argument_locations.find(value);
      types.try_emplace(function->type_text(value), 0,
                        found == function->argument_locations.end() ? "" : found->second);
    }
    for_each_op(function->body, [&](const ir::Op& op) {
      ops.try_emplace(op.name, op.origin, op.location);
      for (const ir::ValueId value : op.results)
        types.try_emplace(function->type_text(value), op.origin, op.location);
    });
  }
  return py::make_tuple(listed(ops), listed(types));
}

int first_version_with(const std::string& entry, const std::string& name) {
  return ops::version_with(ops::entry(entry),
                           [&](const std::string& each) { return each == name; });
}

}  // namespace wholeop::bindings

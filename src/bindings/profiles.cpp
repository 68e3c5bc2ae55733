#include "bindings/profiles.h"

#include <pybind11/stl.h>

#include <tuple>

#include "bindings/attributes.h"
#include "compiler/foreign/profile.h"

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
      .composite = {given.attr("name").cast<std::string>(), given.attr("version").cast<int>(),
                    attributes_from(given.attr("attributes"))},
      .operands = ports_from(given.attr("operands")),
      .results = ports_from(given.attr("results")),
      .operand_names = given.attr("operand_names").cast<std::vector<std::string>>()};
  for (const py::handle fill : given.attr("fills")) {
    const auto [kind, shape, dtype] = fill.cast<std::tuple<int, ir::Shape, py::bytes>>();
    made.fills.push_back({static_cast<compiler::Fill::Kind>(kind), {dtype_from(dtype), shape}});
  }
  return made;
}

}  // namespace

void apply_profile(ParsedModule& parsed, const py::object& profile) {
  const auto asks = [&](const char* method) {
    return [&profile, method](const std::string& name) {
      return profile.attr(method)(text_of(name)).cast<bool>();
    };
  };
  const auto adapt = [&](const std::string& name, const ir::Signature& signature) {
    const py::object found = profile.attr("adapt")(
        text_of(name), signature.version, to_python(signature.operands),
        to_python(signature.results), signature.unread_results, to_python(signature.attributes));
    return found.is_none() ? std::nullopt : std::optional(adaptation_from(found));
  };
  compiler::apply_profile(parsed, {asks("keeps"), asks("knows"), adapt});
}

}  // namespace wholeop::bindings

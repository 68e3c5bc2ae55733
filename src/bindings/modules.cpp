#include "bindings/modules.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include "bindings/attributes.h"
#include "bindings/profiles.h"
#include "bindings/user_kernels.h"
#include "compiler/foreign/dissection.h"
#include "compiler/foreign/narrowing.h"
#include "compiler/foreign/products.h"
#include "compiler/foreign/upgrading.h"
#include "ir/parser.h"
#include "ir/screening.h"
#include "ops/emit.h"
#include "runtime/findings.h"
#include "trace/lock.h"

namespace wholeop::bindings {
namespace {

namespace py = pybind11;
using compiler::ParsedModule;
using Locked = py::call_guard<trace::Lock>;
using EngineLocked = py::call_guard<trace::EngineLock>;
using Names = std::set<std::string>;

ParsedModule::Chooses among(const Names& names) {
  return [&names](const std::string& name) { return names.contains(text_of(name)); };
}

py::tuple interface(const ParsedModule& parsed) {
  const ir::Function& main = parsed.module.main;
  return py::make_tuple(to_python(main.types_of(main.body.arguments)),
                        to_python(main.types_of(main.body.results)));
}

Names op_names(ParsedModule& parsed) {
  Names names;
  for (const ir::Function* function : parsed.module.functions())
    for_each_op(function->body, [&](const ir::Op& op) { names.insert(text_of(op.name)); });
  if (const auto& around = parsed.module.surroundings;
      around && std::ranges::count(around->items, "", &ir::Surroundings::Item::function) > 0)
    names.insert("an op that is no function");
  return names;
}

py::list composites(ParsedModule& parsed) {
  py::list found;
  for (const ir::Function* function : parsed.module.functions()) {
    for_each_op(function->body, [&](const ir::Op& op) {
      if (!op.composite) return;
      found.append(py::make_tuple(text_of(op.composite->name), op.composite->version,
                                  to_python(function->types_of(op.operands)),
                                  to_python(function->types_of(op.results)),
                                  to_python(op.composite->attributes)));
    });
  }
  return found;
}

/// The arguments, the ops and the results, which name values by number, and each value's type.
py::tuple main_ops(const ParsedModule& parsed) {
  const ir::Function& main = parsed.module.main;
  py::list ops;
  for (const ir::Op& op : main.body.ops) {
    const ir::Composite named = op.composite.value_or(ir::Composite{op.name, 0, op.attributes});
    ops.append(py::make_tuple(text_of(named.name), op.composite.has_value(), named.version,
                              to_python(named.attributes), op.operands, op.results));
  }
  return py::make_tuple(main.body.arguments, ops, main.body.results, to_python(main.types));
}

using Named = std::tuple<std::string, std::optional<std::int64_t>, ir::Shape, py::bytes>;

/// Operands come with their names and their places in a list, and results with their places.
std::string emit_alone(const std::string& name, const std::vector<Named>& operands,
                       bool names_operands,
                       const std::vector<std::tuple<size_t, ir::Shape, py::bytes>>& results,
                       const py::dict& attributes) {
  ops::Call call{.entry = &ops::entry(name),
                 .attributes = attributes_from(attributes),
                 .has_optional_operands = names_operands};
  for (const auto& [key, position, shape, dtype] : operands)
    call.operands.push_back({key, {dtype_from(dtype), shape}, position});
  for (const auto& [place, shape, dtype] : results)
    call.results.push_back({place, {dtype_from(dtype), shape}});
  call.promoted = operands.empty() ? call.result().dtype : call.operands[0].type.dtype;
  for (const ops::Operand& operand : call.operands) {
    if (is_integer(call.promoted) && is_float(operand.type.dtype))
      call.promoted = operand.type.dtype;
  }
  return print(ops::emit_alone(call));
}

void define_parsed(py::module_& module) {
  py::register_local_exception<ir::BadModule>(module, "BadModule", PyExc_ValueError);
  module.attr("LARGEST_TEXT") = ir::kLargestText;
  module.def("require_within_limits", &ir::require_within_limits);
  py::class_<ParsedModule>(module, "Module")
      .def(py::init([](std::string_view text) { return ParsedModule(ir::parse(text)); }))
      .def("copy", [](const ParsedModule& parsed) { return parsed; })
      .def("text", [](const ParsedModule& parsed) { return print(parsed.module); })
      .def_readonly("inlined_bytes", &ParsedModule::inlined_bytes)
      .def("interface", &interface)
      .def("op_names", &op_names)
      .def("composites", &composites)
      .def("bare_names",
           [](ParsedModule& parsed) {
             py::set names;
             for (const std::string& name : parsed.bare_names()) names.add(text_of(name));
             return names;
           })
      .def("decompose",
           [](ParsedModule& parsed, const Names& names) { parsed.decompose(among(names)); })
      .def(
          "select_kernels",
          [](ParsedModule& parsed, const Names& names, const std::string& platform) {
            const compiler::Destination destination{platform, all_kernels()};
            upgrade_for_kernels(parsed, among(names), destination);
            if (names.contains("mm")) name_products(parsed);
            parsed.select_kernels(among(names), destination);
            unname_products(parsed);
          },
          Locked())
      .def("apply_profile", &apply_profile)
      .def("ops_and_types", &ops_and_types)
      .def("narrow_integers", &compiler::narrow_integers)
      .def("main_ops", &main_ops)
      .def("tapped", &compiler::tapped)
      .def("isolated", &compiler::isolated)
      .def("upgrade", &compiler::upgrade)
      .def("drop_shardings", &ParsedModule::drop_shardings)
      .def("keep_results", &ParsedModule::keep_results)
      .def("uses", [](ParsedModule& parsed) {
        sort_by_place(parsed.selected.uses);
        return to_python(parsed.selected.uses);
      });
}

void watch_runs(py::object report, std::string platform) {
  runtime::reported_platform() = std::move(platform);
  runtime::run_reader() = [report = report.release()](std::uint64_t program, const auto& uses,
                                                      runtime::Cause cause) {
    constexpr std::array kCauses{"sync", "read", "loop", "size"};
    const py::gil_scoped_acquire gil;
    report(program, py::cpp_function([&] { return to_python(uses); }),
           kCauses.at(static_cast<size_t>(cause)));
  };
}

void watch_losses(py::object report) {
  runtime::loss_reader() = [report = report.release()](runtime::Loss loss, const std::string& text,
                                                       const std::string& line) {
    const py::gil_scoped_acquire gil;
    report(loss == runtime::Loss::Fusion ? "fusion" : "program", text, line);
  };
}

}  // namespace

void define_modules(py::module_& module) {
  define_parsed(module);
  module.def("first_version_with", &first_version_with);
  module.def("emit_alone", &emit_alone);
  module.def("watch_losses", &watch_losses, EngineLocked());
  module.def("watch_runs", &watch_runs, EngineLocked());
}

}  // namespace wholeop::bindings

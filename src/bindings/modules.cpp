#include "bindings/modules.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include "bindings/attributes.h"
#include "bindings/user_kernels.h"
#include "compiler/foreign/profile.h"
#include "device/backend/addresses.h"
#include "device/device.h"
#include "ir/parser.h"
#include "ir/screening.h"
#include "ops/emit.h"
#include "runtime/findings.h"
#include "trace/loaded.h"
#include "trace/lock.h"
#include "trace/tape.h"

namespace wholeop::bindings {
namespace {

namespace py = pybind11;
using compiler::ParsedModule;
using device::TensorAddresses;
using trace::Tape;
using Locked = py::call_guard<trace::Lock>;
using EngineLocked = py::call_guard<trace::EngineLock>;
using Names = std::set<std::string>;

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
  call.promoted = (operands.empty() ? call.result() : call.operands[0].type).dtype;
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
            parsed.select_kernels(among(names), {platform, all_kernels()});
          },
          Locked())
      .def("apply_profile", &apply_profile)
      .def("drop_shardings", &ParsedModule::drop_shardings)
      .def("keep_results", &ParsedModule::keep_results)
      .def("uses", [](ParsedModule& parsed) {
        sort_by_place(parsed.selected.uses);
        return to_python(parsed.selected.uses);
      });
}

void enter(Tape& tape, const TensorAddresses& inputs, const std::vector<int>& roles) {
  std::vector<Tape::Role> kinds(roles.size());
  std::ranges::transform(roles, kinds.begin(),
                         [](int role) { return static_cast<Tape::Role>(role); });
  device::write_all(inputs, tape.enter(device::read_all(inputs), kinds));
}

/// Both tensors have no dimensions.
void set_seeding(Tape& tape, const TensorAddresses& seed_and_offset) {
  const auto values = device::read_all(seed_and_offset);
  tape.seeding = trace::Seeding{
      device::random_state().seed, device::random_state().offset, {values.at(0), values.at(1)}};
}

void write_random_state(Tape& tape, const TensorAddresses& seed_and_offset) {
  if (!tape.seeding) throw runtime::Error("the tape has no seed");
  const auto [seed, offset] =
      tape.seeding->draw(device::random_state().seed, device::random_state().offset);
  device::write_all(seed_and_offset, {seed, offset});
}

/// `now` has a tensor for each of the first inputs.
std::vector<size_t> find_changed(const Tape& tape, const TensorAddresses& now) {
  const auto values = device::read_all(now);
  std::vector<size_t> changed;
  for (size_t i = 0; i < values.size(); ++i) {
    const trace::ValueRef& input = tape.inputs().at(i);
    if (values[i] != input && (values[i]->type != input->type || input->type.elements() > 0))
      changed.push_back(i);
  }
  return changed;
}

/// `label` takes the calls, and gives each a label, a file and a line.
py::tuple finish(const Tape& tape, const TensorAddresses& outputs,
                 const std::vector<size_t>& changed, const std::vector<std::string>& input_names,
                 const py::object& label) {
  Tape::Step step = tape.finish(device::read_all(outputs), changed);
  py::list calls;
  for (const Tape::Call& call : step.calls)
    calls.append(py::make_tuple(call.name, call.site, call.input));
  const auto labels =
      label(calls).cast<std::vector<std::tuple<std::string, std::string, std::int64_t>>>();

  ir::Function& main = step.module.main;
  main.location = ir::location("step");
  for (ir::Op& op : main.body.ops) {
    const auto& [text, file, line] = labels.at(op.origin);
    op.location = ir::location(text, file, line);
  }
  for (size_t i = 0; i < input_names.size(); ++i)
    main.argument_locations[main.body.arguments.at(i)] = ir::location(input_names[i]);

  py::list checks;
  for (const auto& [call, check] : step.checks) {
    const auto& [text, file, line] = labels.at(call);
    const std::optional<ops::Bound>& bound = check.bound;
    checks.append(py::make_tuple(step.calls[call].name, file, line, bound.has_value(),
                                 bound ? bound->extent : check.message));
  }
  return py::make_tuple(print(step.module), checks);
}

void define_tape(const py::module_& module) {
  py::class_<Tape>(module, "Tape")
      .def(py::init([](const py::object& locate) {
             return Tape([locate] {
               const py::gil_scoped_acquire gil;
               return locate().cast<std::int64_t>();
             });
           }),
           Locked())
      .def("enter", &enter, Locked())
      .def("leave", [](Tape& tape) { tape.leave(); })
      .def(
          "set_aside",
          [](Tape& tape, const TensorAddresses& tensors) {
            tape.set_aside = device::storages_of(tensors);
          },
          Locked())
      .def("set_seeding", &set_seeding, Locked())
      .def("write_random_state", &write_random_state, Locked())
      .def("find_changed", &find_changed, Locked())
      .def(
          "needs_backward",
          [](const Tape&, device::TensorAddress tensor) {
            return Tape::needs_backward(device::read_all({tensor})[0]);
          },
          Locked())
      .def("finish", &finish, Locked())
      .def("close", &Tape::close, Locked());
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
  define_tape(module);
  py::class_<trace::Loaded>(module, "Loaded")
      .def(py::init<ParsedModule, std::map<size_t, size_t>>())
      .def(
          "run",
          [](trace::Loaded& loaded, const TensorAddresses& arguments,
             const TensorAddresses& results) {
            loaded.run(device::read_all(arguments),
                       [&](const auto& values) { device::write_all(results, values); });
          },
          EngineLocked());
  module.def("emit_alone", &emit_alone);
  module.def("watch_losses", &watch_losses, EngineLocked());
  module.def("watch_runs", &watch_runs, EngineLocked());
}

}  // namespace wholeop::bindings

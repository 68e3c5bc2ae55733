#include "bindings/exports.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "compiler/lower/clean_up.h"
#include "device/backend/addresses.h"
#include "device/device.h"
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

/// From its role in the manifest.
Tape::Role role_named(const std::string& name) {
  if (name == "argument") return Tape::Role::Argument;
  if (name == "buffer") return Tape::Role::Buffer;
  return name == "gradient" ? Tape::Role::Gradient : Tape::Role::State;
}

void enter(Tape& tape, const TensorAddresses& inputs, const std::vector<std::string>& roles,
           const std::vector<bool>& are_known) {
  std::vector<Tape::Given> given;
  for (trace::ValueRef& value : device::read_all(inputs)) {
    const size_t i = given.size();
    given.push_back({std::move(value), role_named(roles.at(i)), are_known.at(i)});
  }
  device::write_all(inputs, tape.enter(given));
}

/// The number in each element, if the tensor was filled with one and is not computed yet.
std::optional<ir::Number> filling_of(device::TensorAddress tensor) {
  const trace::ValueRef value = device::read_all({tensor})[0];
  if (!is_constant(*value) || value->node->call->entry->name != "convert") return std::nullopt;
  return value->node->operands.at(0)->number;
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

ir::Module only_guards(ir::Module module) {
  const auto keep_last = [](auto& list) { list.erase(list.begin(), list.end() - 1); };
  keep_last(module.main.body.results);
  if (module.distribution.mesh != nullptr) keep_last(module.distribution.results);
  module.main.donations.clear();
  compiler::clean_up(module);
  return module;
}

void drop_guards(ir::Module& module) {
  module.main.body.results.pop_back();
  if (module.distribution.mesh != nullptr) module.distribution.results.pop_back();
  compiler::clean_up(module);
}

/// `label` takes the calls, and gives each a label, a file and a line. Gives the step's module, one
/// that has only its guards, and the guards.
py::tuple finish(const Tape& tape, const TensorAddresses& outputs,
                 const std::vector<size_t>& changed, const std::vector<std::string>& input_names,
                 const py::object& label, bool keeps_guards) {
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
  if (checks.empty()) return py::make_tuple(print(step.module), py::none(), checks);
  const ir::Module guards = only_guards(step.module);
  if (!keeps_guards) drop_guards(step.module);
  return py::make_tuple(print(step.module), print(guards), checks);
}

template <auto kQuestion>
bool asks(const Tape& tape, device::TensorAddress tensor) {
  return (tape.*kQuestion)(device::read_all({tensor})[0]);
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
      .def("needs_backward", &asks<&Tape::needs_backward>, Locked())
      .def("needs_arguments", &asks<&Tape::needs_arguments>, Locked())
      .def("can_compute", &asks<&Tape::can_compute>, Locked())
      .def("finish", &finish, Locked())
      .def("close", &Tape::close, Locked());
}

}  // namespace

void define_exports(py::module_& module) {
  define_tape(module);
  module.def("filling_of", &filling_of, Locked());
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
}

}  // namespace wholeop::bindings

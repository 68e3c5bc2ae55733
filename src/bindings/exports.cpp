#include "bindings/exports.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <tuple>
#include <utility>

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

}  // namespace

void define_exports(py::module_& module) {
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
}

}  // namespace wholeop::bindings

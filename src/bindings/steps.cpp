#include "bindings/steps.h"

#include <pybind11/stl.h>

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "bindings/held.h"
#include "device/autograd/plain_pass.h"
#include "device/backend/steps.h"
#include "trace/execute.h"
#include "trace/lock.h"
#include "trace/record.h"
#include "trace/sink.h"
#include "trace/steps.h"

namespace wholeop::bindings {
namespace {

namespace py = pybind11;
using device::TensorAddress;
using Locked = py::call_guard<trace::Lock>;

void set_optimizer(const std::optional<std::string>& name) {
  using enum compiler::Optimizer;
  compiler::Optimizer& optimizer = trace::stepping_optimizer();
  optimizer = name ? Other : None;
  if (name == "adam") optimizer = Adam;
  if (name == "sgd") optimizer = Sgd;
}

void describe_adam(const std::vector<std::pair<TensorAddress, double>>& steps, double lr,
                   double beta1, double beta2, double eps, double weight_decay) {
  for (const auto& [exp_avg, step] : steps)
    device::describe_adam(exp_avg, {lr, beta1, beta2, eps, weight_decay, step});
}

}  // namespace

void define_steps(py::module_& module) {
  module.def("set_optimizer", &set_optimizer);
  module.def(
      "begin_step", [](py::object undo) { trace::begin_step(Callback<void>(std::move(undo))); },
      Locked());
  module.def("describe_adam", &describe_adam, Locked());
  module.def("take_over_pass", &device::take_over_pass);
  module.def("is_live", &trace::is_live);
  module.def("end_step", &trace::end_step, Locked());
  module.def("open_steps", &trace::open_steps, Locked());
  module.def("abort_steps", &trace::abort_steps, Locked());
  module.def("leave_step", &trace::leave_step, Locked());
  module.def("run_checks", &trace::run_checks, Locked());
  module.def(
      "note_successor",
      [](TensorAddress tensor, py::object undo) {
        device::note_successor(tensor, Callback<void>(std::move(undo)));
      },
      Locked());
}

}  // namespace wholeop::bindings

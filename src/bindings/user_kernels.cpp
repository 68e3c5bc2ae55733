#include "bindings/user_kernels.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "bindings/attributes.h"
#include "compiler/select/custom_call.h"
#include "device/backend/profiling.h"
#include "device/device.h"
#include "runtime/findings.h"
#include "runtime/program_cache.h"
#include "targets/target.h"
#include "trace/lock.h"
#include "xla/ffi/api/ffi.h"

namespace wholeop::bindings {
namespace {

namespace py = pybind11;
namespace ffi = xla::ffi;

/// Copies of a kernel's plan are made and dropped without the GIL, so plans hold only a number.
struct Plan {
  ir::KernelPlan operator()(const ir::Signature& signature) const;
  std::int64_t number;
};

struct State {
  std::vector<ir::Kernel> kernels = targets::builtin_kernels();
  py::object plan;
  py::object run;
  std::exception_ptr raised;
  bool goes_on = false;
};

State& state() {
  static auto& instance = *new State;
  return instance;
}

ir::KernelPlan Plan::operator()(const ir::Signature& signature) const {
  const py::gil_scoped_acquire gil;
  const py::object answer = state().plan(number, signature.version, to_python(signature.operands),
                                         to_python(signature.results), signature.result_places,
                                         to_python(signature.attributes));
  if (py::isinstance<py::str>(answer)) return ir::Declined{answer.cast<std::string>()};
  return ir::KernelCall{.config = compiler::handler_config(attributes_from(answer)),
                        .needs_shapes = true};
}

void add_kernel(std::int64_t number, std::string composite, std::optional<int> version,
                std::string platform, std::string target) {
  runtime::forget_programs_with(composite);
  state().kernels.insert(state().kernels.begin(), {.composite = std::move(composite),
                                                   .version = version,
                                                   .platform = std::move(platform),
                                                   .target = std::move(target),
                                                   .plan = Plan{number},
                                                   .is_users = true});
}

void remove_kernel(std::int64_t number) {
  std::erase_if(state().kernels, [&](const ir::Kernel& kernel) {
    const Plan* const plan = kernel.plan.target<Plan>();
    if (plan == nullptr || plan->number != number) return false;
    runtime::forget_programs_with(kernel.composite);
    return true;
  });
}

ffi::Error call_python(ffi::RemainingArgs operands, ffi::RemainingRets results, std::int64_t call,
                       std::string_view name) {
  const device::Span span = device::profiled_kernel(name);
  const auto address = [](const ffi::AnyBuffer& buffer) {
    return reinterpret_cast<std::uintptr_t>(buffer.untyped_data());
  };
  std::vector<std::uintptr_t> sources(operands.size());
  for (size_t i = 0; i < sources.size(); ++i)
    sources[i] = address(*operands.get<ffi::AnyBuffer>(i));
  std::vector<std::uintptr_t> targets(results.size());
  for (size_t i = 0; i < targets.size(); ++i)
    targets[i] = address(**results.get<ffi::AnyBuffer>(i));

  const py::gil_scoped_acquire gil;
  trace::in_kernel() = true;
  try {
    if (!state().raised) device::with_default_state([&] { state().run(call, sources, targets); });
  } catch (...) {
    if (!state().raised) state().raised = std::current_exception();
  }
  trace::in_kernel() = false;
  if (!state().raised) return ffi::Error::Success();
  if (!state().goes_on) return ffi::Error::Internal("a Python kernel failed");
  for (size_t i = 0; i < targets.size(); ++i) {
    const ffi::AnyBuffer result = **results.get<ffi::AnyBuffer>(i);
    std::fill_n(static_cast<char*>(result.untyped_data()), result.size_bytes(), 0);
  }
  return ffi::Error::Success();
}

XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
  // Never destroyed, since XLA's threads may outlive static destructors.
  static const auto* const handler = ffi::Ffi::Bind()
                                         .RemainingArgs()
                                         .RemainingRets()
                                         .Attr<std::int64_t>("call")
                                         .Attr<std::string_view>("name")
                                         .To(call_python)
                                         .release();
  return handler->Call(frame);
}

void compare_kernels(py::object report) {
  runtime::findings_reader() = [report = report.release()](const runtime::Findings& findings) {
    const py::gil_scoped_acquire gil;
    for (const auto& [comparison, deviation] : findings) {
      report(comparison.name, comparison.is_users, comparison.result,
             to_python(std::vector{comparison.type})[0], deviation.error, deviation.scale,
             deviation.noise, deviation.reach);
    }
  };
}

}  // namespace

void define_user_kernels(py::module_& module) {
  using Locked = py::call_guard<trace::EngineLock>;
  module.def("set_kernel_callbacks", [](py::object plan, py::object run) {
    state().plan = std::move(plan);
    state().run = std::move(run);
  });
  module.def("add_kernel", &add_kernel, Locked());
  module.def("remove_kernel", &remove_kernel, Locked());
  module.def("python_kernel_handler", [] { return py::capsule(reinterpret_cast<void*>(&handle)); });
  module.def("compare_kernels", &compare_kernels, Locked());
}

const std::vector<ir::Kernel>& all_kernels() { return state().kernels; }

void go_on_after_kernel_exceptions(bool goes_on) { state().goes_on = goes_on; }

std::exception_ptr take_kernel_exception() { return std::exchange(state().raised, nullptr); }

}  // namespace wholeop::bindings

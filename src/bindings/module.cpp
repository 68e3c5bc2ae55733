// The extension module, wholeop._native. python/wholeop/_native.pyi describes it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <utility>

#include "bindings/attributes.h"
#include "bindings/distributed.h"
#include "bindings/exports.h"
#include "bindings/modules.h"
#include "bindings/optimizers.h"
#include "bindings/python_engine.h"
#include "bindings/python_host.h"
#include "bindings/saved_tensor_hooks.h"
#include "bindings/steps.h"
#include "bindings/tensors.h"
#include "bindings/user_kernels.h"
#include "device/aten/by_address.h"
#include "device/autograd/observers.h"
#include "device/autograd/saved_tensor_hooks.h"
#include "device/backend/profiling.h"
#include "device/device.h"
#include "device/record/argument_names.h"
#include "device/record/region.h"
#include "ops/body.h"
#include "ops/catalogue.h"
#include "ops/specification.h"
#include "ops/tidy.h"
#include "ops/versions.h"
#include "runtime/families.h"
#include "runtime/metrics.h"
#include "runtime/program_cache.h"
#include "targets/cpu/interpreter/blocks.h"
#include "targets/cpu/interpreter/memory.h"
#include "targets/cpu/kernels/registry.h"
#include "targets/cpu/kernels/timing.h"
#include "trace/execute.h"
#include "trace/record.h"

namespace wholeop::bindings {
namespace {

namespace py = pybind11;
using py::literals::operator""_a;
using Locked = py::call_guard<trace::Lock>;
using EngineLocked = py::call_guard<trace::EngineLock>;
using Selection = std::pair<std::vector<std::string>, std::uint64_t>;

void install(py::object start, py::object distance, py::object define_body) {
  runtime::install_host(make_python_host(std::move(distance)));
  runtime::install_engine(make_python_engine(std::move(start)));
  device::set_body_definer([define = define_body.release()](const std::string& aten) {
    const py::gil_scoped_acquire gil;
    return define(aten).cast<std::string>();
  });
  install_hook_judge();
  device::install();
  kernels::set_profiler(&device::profiled_kernel);
}

void set_options(const Selection& composites, const Selection& decompose, const Selection& kernels,
                 const std::vector<std::string>& raising, bool strict) {
  const auto resolved = [](const Selection& selection) {
    return compiler::Selection{{selection.first.begin(), selection.first.end()}, selection.second};
  };
  trace::recording().options =
      std::make_shared<compiler::Options>(compiler::Options{resolved(composites),
                                                            resolved(decompose),
                                                            resolved(kernels),
                                                            {raising.begin(), raising.end()},
                                                            strict});
}

void set_interpreting(const std::string& when) {
  using enum runtime::Interpreting;
  static const std::map<std::string, runtime::Interpreting> modes{
      {"never", Never}, {"until earned", UntilEarned}, {"always", Always}};
  runtime::interpreting() = modes.at(when);
}

void sync(bool wait) {
  trace::sync();
  if (wait) trace::wait();
}

py::dict metrics() {
  runtime::Metrics& counts = runtime::metrics();
  const compiler::Outcomes& outcomes = counts.outcomes();
  auto seconds = kernels::kernel_seconds();
  std::erase_if(seconds,
                [&](const auto& named) { return !outcomes.kernels.contains(named.first); });
  return py::dict("compiles"_a = counts.compiles, "executions"_a = counts.executions,
                  "composites"_a = outcomes.composites, "kernels"_a = outcomes.kernels,
                  "declined"_a = outcomes.declined, "fallbacks"_a = counts.fallbacks,
                  "sync_points"_a = counts.sync_points, "cache_hits"_a = counts.cache_hits,
                  "interpreted"_a = counts.interpreted,
                  "compile_seconds"_a = counts.compile_seconds,
                  "execution_seconds"_a = counts.execution_seconds, "kernel_seconds"_a = seconds);
}

void reset_metrics() {
  runtime::metrics() = {};
  kernels::reset_kernel_seconds();
}

py::dict catalogue() {
  py::dict entries;
  for (const auto& [name, entry] : ops::catalogue()) {
    const ops::Traits& traits = entry.traits;
    entries[name.c_str()] = py::dict(
        "version"_a = entry.version, "aten"_a = traits.aten, "signature"_a = traits.signature,
        "more_attributes"_a = traits.more_attributes, "scalar_operands"_a = traits.scalar_operands,
        "result_names"_a = traits.result_names, "random"_a = traits.random,
        "selectable"_a = entry.is_selectable(), "recorded"_a = is_recorded(entry),
        "splits"_a = traits.splits != nullptr, "versions"_a = versions_of(entry, false),
        "plain_versions"_a = versions_of(entry, true),
        "specification"_a = ops::specification_of(name));
  }
  return entries;
}

/// The name and the type that a signature has for an argument of the schema, if it has it.
std::optional<std::pair<std::string, std::string>> declaration(const std::string& entry,
                                                               const std::string& name,
                                                               const std::string& type) {
  const auto found = ops::tidied(entry, {device::signature_name(entry, name), type});
  return found ? std::optional(std::pair(found->name, found->type)) : std::nullopt;
}

py::list kernel_handlers() {
  py::list handlers;
  for (const ir::Kernel& kernel : targets::builtin_kernels()) {
    if (kernel.handler == nullptr) continue;
    handlers.append(py::make_tuple(kernel.target, kernel.platform, py::capsule(kernel.handler)));
  }
  return handlers;
}

void define_own_calls(py::module_& module) {
  using device::TensorAddress;
  module.def("record", [](const std::string& entry,
                          const std::vector<std::pair<std::string, TensorAddress>>& operands,
                          const py::dict& attributes,
                          const std::vector<std::optional<TensorAddress>>& results) {
    ir::Attributes given = attributes_from(attributes);
    const py::gil_scoped_release released;
    device::record_by_address(entry, operands, std::move(given), results);
  });
  module.def("are_plain", &device::are_plain);
  module.def(
      "report_miss",
      [](const std::string& text) {
        if (runtime::loss_reader())
          runtime::loss_reader()(runtime::Loss::Fusion, text, runtime::host().user_line());
      },
      Locked());
}

void define_region(py::module_& module) {
  using device::Region;
  py::class_<Region>(module, "Region")
      .def(py::init<std::string, int>(), Locked())
      .def("enter", &Region::enter, Locked())
      .def("find_changed", &Region::find_changed, Locked())
      .def("seal", &Region::seal, Locked())
      .def("leave", &Region::leave)
      .def(
          "record",
          [](Region& region, const device::TensorAddresses& operands,
             const std::vector<std::pair<size_t, device::TensorAddress>>& targets,
             const py::dict& attributes) {
            region.record(operands, targets, attributes_from(attributes));
          },
          Locked())
      .def("has_escapes", &Region::has_escapes, Locked())
      .def("release", &Region::release, Locked());
  module.def("hooks_may_change_tensors", &device::hooks_may_change_tensors);
  module.def("is_observed", &device::is_any_observed);
  module.def("make_private", &device::make_private, Locked());
}

void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const runtime::Error& error) {
    set_python_error(error);
  }
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  py::register_local_exception_translator(&translate);
  module.def("install", &install);
  module.attr("OutOfRangeError") = out_of_range_error();
  module.attr("RecompileWarning") = recompile_warning();
  module.def("platform", [] { return runtime::engine().platform(); }, Locked());
  module.def("set_interpreting", &set_interpreting, EngineLocked());
  module.def("forget_variants", &runtime::forget_variants, EngineLocked());
  module.def("catalogue", &catalogue);
  module.def("add_recorded_entry", [](std::string name, std::vector<std::string> aten) {
    ops::add_entry(ops::recorded_entry(std::move(name), std::move(aten)));
  });
  module.def("declaration", &declaration);
  module.def("idioms", &device::idioms);
  define_region(module);
  define_own_calls(module);
  define_user_kernels(module);
  define_modules(module);
  define_exports(module);
  define_distributed(module);
  define_steps(module);
  define_tensors(module);
  define_optimizers(module);
  module.def("set_trial_limit", &device::set_trial_limit);
  module.def("set_options", &set_options, Locked());
  module.def("sync", &sync, Locked());
  module.def("round_all_tensors", &interpreter::round_all_tensors);
  module.def("can_allocate", &interpreter::can_allocate);
  module.def("metrics", &metrics, EngineLocked());
  module.def("reset_metrics", &reset_metrics, EngineLocked());
  module.def(
      "random_state",
      [] { return std::pair(device::random_state().seed, device::random_state().offset); },
      Locked());
  module.def(
      "set_random_state",
      [](std::uint64_t seed, std::uint64_t offset) { device::random_state() = {seed, offset}; },
      Locked());
  module.def("kernel_handlers", &kernel_handlers);
  module.def("targets", &targets::target_names);
  module.def("compile_options", [](const std::string& platform) {
    const targets::Target& target = targets::target_for(platform);
    targets::CompileOptions options = target.compile_options;
    if (device::wants_determinism())
      options.insert(target.deterministic_options.begin(), target.deterministic_options.end());
    // It would work through a broadcast of any size, one element at a time.
    auto& passes = std::get<std::string>(
        options.try_emplace("xla_disable_hlo_passes", std::string()).first->second);
    passes += passes.empty() ? "constant_folding" : ",constant_folding";
    return options;
  });
  module.def("available_variants", &kernels::available_variants);
  module.def("active_variant", &kernels::active_variant);
  module.def("user_line", [] { return runtime::host().user_line(); });
  module.def("select_variant", &kernels::select_variant);
}

}  // namespace wholeop::bindings

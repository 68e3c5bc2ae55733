#include "bindings/distributed.h"

#include <pybind11/stl.h>

#include <optional>
#include <string>
#include <utility>

#include "bindings/attributes.h"
#include "bindings/held.h"
#include "bindings/python_engine.h"
#include "bindings/shardings.h"
#include "device/backend/addresses.h"
#include "device/backend/steps.h"
#include "trace/collectives.h"
#include "trace/execute.h"
#include "trace/lock.h"
#include "trace/record.h"

namespace wholeop::bindings {
namespace {

namespace py = pybind11;
using device::TensorAddress;
using EngineLocked = py::call_guard<trace::EngineLock>;
using Locked = py::call_guard<trace::Lock>;

trace::ValueRef read(TensorAddress tensor) { return device::read_all({tensor})[0]; }

/// `post` carries the kind and the message of an error.
trace::Exchange exchange_over(const py::object& post) {
  const Callback<void> send(post.attr("send"));
  const Callback<std::optional<std::pair<int, std::string>>> receive(post.attr("receive"));
  const auto refuse = [send](const runtime::Error& error) {
    send(static_cast<int>(error.kind()), std::string(error.what()));
  };
  const auto refusal = [receive]() -> std::optional<runtime::Error> {
    const auto found = receive();
    if (!found) return std::nullopt;
    return runtime::Error(found->second, static_cast<runtime::Error::Kind>(found->first));
  };
  return {.refuse = refuse, .refusal = refusal};
}

void record_collective(const std::string& name, const py::dict& attributes, TensorAddress input,
                       TensorAddress output, TensorAddress token, const py::object& post) {
  device::make_irreversible(token);
  device::write_all(
      {output, token},
      trace::record_collective(name, attributes_from(attributes), device::read_all({input, token}),
                               device::type_at(output), exchange_over(post)));
  trace::sync_if_large();
}

/// Runs what the tensor needs.
trace::ValueRef computed(TensorAddress tensor) {
  const trace::ValueRef value = read(tensor);
  trace::prepare_read({value});
  trace::run({value});
  if (value->error) throw runtime::Error(*value->error);
  return value;
}

py::object read_shards(TensorAddress tensor, const py::object& reader) {
  const trace::ValueRef value = computed(tensor);
  return reader(array_of(value->buffer, value->sharding));
}

void write_shards(TensorAddress tensor, const py::object& sharding, const py::object& make) {
  const auto value = std::make_shared<trace::Value>(device::type_at(tensor));
  value->sharding = sharding_from(sharding);
  value->buffer = handle_of(make, value->sharding);
  device::write_all({tensor}, {value});
}

}  // namespace

void define_distributed(py::module_& module) {
  module.def("with_engine", &with_engine, EngineLocked());
  module.def(
      "prepare_collective",
      [] {
        device::notice_backward();
        trace::prepare_collective();
      },
      Locked());
  module.def("record_collective", &record_collective, Locked());
  module.def(
      "set_mask_salt", [](std::uint64_t salt) { trace::recording().mask_salt = salt; }, Locked());
  module.def(
      "shard",
      [](TensorAddress tensor, const py::object& sharding) {
        device::shard(tensor, sharding_from(sharding));
      },
      Locked());
  module.def(
      "sharding_of",
      [](TensorAddress tensor) { return sharding_to_python(computed(tensor)->sharding); },
      Locked());
  module.def("read_shards", &read_shards, EngineLocked());
  module.def("write_shards", &write_shards, EngineLocked());
}

}  // namespace wholeop::bindings

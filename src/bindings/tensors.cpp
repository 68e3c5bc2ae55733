#include "bindings/tensors.h"

#include <pybind11/stl.h>

#include <utility>
#include <vector>

#include "device/backend/limits.h"

namespace wholeop::bindings {
namespace {

namespace py = pybind11;

// They live for ever.
PyTypeObject* tensor_type = nullptr;
PyTypeObject* parameter_type = nullptr;
PyObject* address_name = nullptr;

bool are_within(const std::vector<std::pair<py::handle, device::Limits>>& given) {
  std::vector<std::pair<device::TensorAddress, device::Limits>> pairs;
  for (const auto& [value, limits] : given) {
    if (!is_plain_tensor(value)) return false;
    pairs.emplace_back(address_of(value), limits);
  }
  return device::are_within(pairs);
}

}  // namespace

bool is_tensor(py::handle value) { return PyObject_TypeCheck(value.ptr(), tensor_type) != 0; }

bool is_plain_tensor(py::handle value) {
  return value && (Py_TYPE(value.ptr()) == tensor_type || Py_TYPE(value.ptr()) == parameter_type);
}

device::TensorAddress address_of(py::handle tensor) {
  return tensor.attr(py::handle(address_name)).cast<device::TensorAddress>();
}

void define_tensors(py::module_& module) {
  const auto type = [](const char* home, const char* name) {
    py::object found = py::module_::import(home).attr(name);
    return reinterpret_cast<PyTypeObject*>(found.release().ptr());
  };
  tensor_type = type("torch", "Tensor");
  parameter_type = type("torch.nn", "Parameter");
  address_name = PyUnicode_InternFromString("_cdata");

  py::class_<device::Limits>(module, "Limits", py::module_local())
      .def(py::init<double, double, bool, bool, std::int64_t>());
  module.def("are_within", &are_within);
}

}  // namespace wholeop::bindings

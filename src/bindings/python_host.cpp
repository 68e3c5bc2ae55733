#include "bindings/python_host.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <utility>

#include "bindings/user_lines.h"
#include "device/backend/profiling.h"
#include "device/device.h"

namespace wholeop::bindings {
namespace {

namespace py = pybind11;

class PythonHost final : public runtime::Host {
 public:
  explicit PythonHost(py::object distance) : lines_(std::move(distance)) {}

  std::string user_line() override {
    const py::gil_scoped_acquire gil;
    return lines_.find();
  }

  void warn_of_recompiles(const std::string& message, const std::string& line) override {
    const py::gil_scoped_acquire gil;
    const std::size_t colon = std::min(line.rfind(':'), line.size());
    int number = 0;
    if (colon < line.size()) std::from_chars(&line[colon + 1], std::to_address(line.end()), number);
    py::module_::import("warnings")
        .attr("warn_explicit")(message, recompile_warning(),
                               line.empty() ? "wholeop" : line.substr(0, colon), number);
  }

  void log(const std::string& message) override {
    const py::gil_scoped_acquire gil;
    py::module_::import("logging").attr("getLogger")("wholeop").attr("warning")("wholeop: %s",
                                                                                message);
  }

  bool wants_determinism() override { return device::wants_determinism(); }

  void show_uncaught(const runtime::Error& error) override {
    const py::gil_scoped_acquire gil;
    set_python_error(error);
    PyErr_WriteUnraisable(py::str("the work of a thread that has ended").ptr());
  }

  runtime::Span profiled(std::string_view name) override { return device::profiled(name); }

  std::exception_ptr exception_for(const runtime::Error& error) override {
    const py::gil_scoped_acquire gil;
    set_python_error(error);
    return std::make_exception_ptr(py::error_already_set());
  }

  bool is_interruption(const std::exception_ptr& thrown) override {
    const py::gil_scoped_acquire gil;
    try {
      std::rethrow_exception(thrown);
    } catch (const py::error_already_set& error) {
      // The work of a rank that is turned back must stay as it is on the other ranks.
      return !error.matches(PyExc_Exception) || is_of_ranks(error, "AloneError");
    } catch (const std::exception&) {
      return false;
    }
  }

  std::optional<std::weak_ptr<const void>> thread_life() override {
    if (PyGILState_GetThisThreadState() == nullptr) return std::nullopt;
    const py::gil_scoped_acquire gil;
    using Life = std::shared_ptr<const void>;
    const auto* const life = new Life(std::make_shared<char>());
    const py::handle state = PyThreadState_GetDict();
    state["wholeop.life"] = py::capsule(life, [](void* held) { delete static_cast<Life*>(held); });
    return *life;
  }

  void yield_during(const std::function<void()>& block) override {
    std::optional<py::gil_scoped_release> released;
    if (PyGILState_Check() != 0) released.emplace();
    block();
  }

 private:
  UserLines lines_;
};

}  // namespace

std::unique_ptr<runtime::Host> make_python_host(py::object distance) {
  return std::make_unique<PythonHost>(std::move(distance));
}

bool is_of_ranks(const py::error_already_set& error, const char* kind) {
  return error.matches(py::module_::import("wholeop.engine.peers").attr(kind));
}

py::handle out_of_range_error() {
  static PyObject* const type = PyErr_NewExceptionWithDoc(
      "wholeop.OutOfRangeError", "An index out of range, where eager PyTorch raises RuntimeError.",
      py::make_tuple(py::handle(PyExc_IndexError), py::handle(PyExc_RuntimeError)).ptr(), nullptr);
  return type;
}

py::handle recompile_warning() {
  static PyObject* const type = PyErr_NewExceptionWithDoc(
      "wholeop.RecompileWarning", "A program keeps coming with another shape or scalar.",
      PyExc_UserWarning, nullptr);
  return type;
}

void set_python_error(const runtime::Error& error) {
  using enum runtime::Error::Kind;
  if (error.kind() == OutOfMemory) {
    py::set_error(py::module_::import("torch").attr("OutOfMemoryError"), error.what());
    return;
  }
  const py::handle plain = error.kind() == Index ? PyExc_IndexError : PyExc_RuntimeError;
  py::set_error(error.kind() == IndexAndRuntime ? out_of_range_error() : plain, error.what());
}

}  // namespace wholeop::bindings

#include "bindings/python_engine.h"

#include <pybind11/stl.h>

#include <mutex>
#include <utility>

#include "bindings/user_kernels.h"
#include "trace/error.h"

namespace wholeop::bindings {
namespace {

namespace py = pybind11;
using trace::Handle;

/// Handles die on any thread, under any lock, so their objects are released later, with the GIL.
class Releases {
 public:
  static Handle adopt(py::object object) { return {object.release().ptr(), &defer}; }

  static void drain() {
    std::vector<PyObject*> objects;
    {
      const std::scoped_lock lock(state().mutex);
      objects.swap(state().objects);
    }
    for (PyObject* object : objects) Py_DECREF(object);
  }

 private:
  struct State {
    std::mutex mutex;
    std::vector<PyObject*> objects;
  };

  static State& state() {
    static auto& instance = *new State;
    return instance;
  }

  static void defer(void* object) {
    const std::scoped_lock lock(state().mutex);
    state().objects.push_back(static_cast<PyObject*>(object));
    if (state().objects.size() > 1 || Py_IsInitialized() == 0) return;
    const auto drain_soon = [](void*) {
      drain();
      return 0;
    };
    Py_AddPendingCall(drain_soon, nullptr);
  }
};

py::handle object_of(const Handle& handle) { return static_cast<PyObject*>(handle.get()); }

py::ssize_t bytes_of(const ir::Type& type) { return type.elements() * byte_width(type.dtype); }

class PythonEngine final : public trace::Engine {
 public:
  PythonEngine(py::object start, py::object user_line)
      : start_(std::move(start)), user_line_(std::move(user_line)) {}

  std::string platform() override {
    const py::gil_scoped_acquire gil;
    return started().attr("platform").cast<std::string>();
  }

  const std::vector<ir::Kernel>& kernels() override { return all_kernels(); }

  Handle upload(const ir::Type& type, const void* data) override {
    const py::gil_scoped_acquire gil;
    return Releases::adopt(started().attr("upload")(
        py::memoryview::from_memory(data, bytes_of(type)), name(type.dtype), type.shape));
  }

  void download(const Handle& buffer, const ir::Type& type, void* data) override {
    const py::gil_scoped_acquire gil;
    started().attr("download")(object_of(buffer),
                               py::memoryview::from_memory(data, bytes_of(type)));
  }

  Handle compile(const std::string& module, const std::string& emitted) override {
    const py::gil_scoped_acquire gil;
    return Releases::adopt(started().attr("compile")(module, emitted));
  }

  Run run(const Handle& executable, const std::vector<Handle>& arguments) override {
    const py::gil_scoped_acquire gil;
    py::list buffers;
    for (const Handle& argument : arguments) buffers.append(object_of(argument));
    const py::object method = started().attr("run");
    const py::list results;
    Run run;
    try {
      method(object_of(executable), buffers, results);
    } catch (const py::error_already_set& error) {
      if (const std::exception_ptr raised = take_kernel_exception()) std::rethrow_exception(raised);
      if (results.empty() && !error.matches(PyExc_RuntimeError)) throw;
      if (results.empty()) {
        throw trace::Error("the program failed, and its results were discarded: " +
                           py::str(error.value()).cast<std::string>());
      }
      run.interruption = std::current_exception();
    }
    for (const py::handle result : results[0]) {
      run.results.push_back(Releases::adopt(py::reinterpret_borrow<py::object>(result)));
    }
    return run;
  }

  void wait() override {
    const py::gil_scoped_acquire gil;
    if (engine_) engine_.attr("wait")();
  }

  std::string pretty(const std::string& module) override {
    const py::gil_scoped_acquire gil;
    return started().attr("pretty")(module).cast<std::string>();
  }

  std::string user_line() override {
    const py::gil_scoped_acquire gil;
    return user_line_().cast<std::string>();
  }

  std::exception_ptr exception_for(const trace::Error& error) override {
    const py::gil_scoped_acquire gil;
    set_python_error(error);
    return std::make_exception_ptr(py::error_already_set());
  }

  void yield_during(const std::function<void()>& block) override {
    std::optional<py::gil_scoped_release> released;
    if (PyGILState_Check() != 0) released.emplace();
    block();
  }

 private:
  /// Also frees dead buffers, before the call that follows asks for new ones.
  const py::object& started() {
    Releases::drain();
    if (!engine_) engine_ = start_();
    return engine_;
  }

  py::object start_;
  py::object user_line_;
  py::object engine_;
};

}  // namespace

py::handle out_of_range_error() {
  static PyObject* const type = PyErr_NewExceptionWithDoc(
      "wholeop.OutOfRangeError", "An index out of range, where eager PyTorch raises RuntimeError.",
      py::make_tuple(py::handle(PyExc_IndexError), py::handle(PyExc_RuntimeError)).ptr(), nullptr);
  return type;
}

void set_python_error(const trace::Error& error) {
  using enum trace::Error::Kind;
  const py::handle plain = error.kind() == Index ? PyExc_IndexError : PyExc_RuntimeError;
  py::set_error(error.kind() == IndexAndRuntime ? out_of_range_error() : plain, error.what());
}

std::unique_ptr<trace::Engine> make_python_engine(py::object start, py::object user_line) {
  return std::make_unique<PythonEngine>(std::move(start), std::move(user_line));
}

}  // namespace wholeop::bindings

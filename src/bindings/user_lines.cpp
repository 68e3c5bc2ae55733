#include "bindings/user_lines.h"

#include <algorithm>

namespace wholeop::bindings {
namespace {

namespace py = pybind11;

/// That of torch's files and of ours.
constexpr int kFarthest = 2;

PyFrameObject* raw(py::handle frame) { return reinterpret_cast<PyFrameObject*>(frame.ptr()); }

py::object owning(void* object) {
  return py::reinterpret_steal<py::object>(static_cast<PyObject*>(object));
}

/// The frame keeps it alive.
py::handle file_of(py::handle frame) {
  const py::object code = owning(PyFrame_GetCode(raw(frame)));
  return reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename;
}

}  // namespace

int UserLines::distance_of(py::handle frame) {
  constexpr std::size_t kMostFiles = 4096;
  const py::handle file = file_of(frame);
  if (const auto found = known_.find(file.ptr()); found != known_.end())
    return found->second.second;
  // A dataclass's methods have no file, and go by that of their module.
  if (PyUnicode_CompareWithASCIIString(file.ptr(), "<string>") == 0) {
    const py::str module_file(frame.attr("f_globals").attr("get")("__file__"));
    return std::min(distance_(module_file).cast<int>(), kFarthest - 1);
  }
  const int distance = distance_(file).cast<int>();
  if (known_.size() >= kMostFiles) known_.clear();
  known_.try_emplace(file.ptr(), py::reinterpret_borrow<py::object>(file), distance);
  return distance;
}

std::string UserLines::find() {
  py::object nearest;
  int least = kFarthest;
  for (py::object frame = owning(PyThreadState_GetFrame(PyThreadState_Get())); frame && least > 0;
       frame = owning(PyFrame_GetBack(raw(frame)))) {
    const int distance = distance_of(frame);
    if (distance < least) nearest = frame;
    least = std::min(least, distance);
  }
  if (!nearest) return "";
  const py::object file =
      owning(PyUnicode_AsEncodedString(file_of(nearest).ptr(), "utf-8", "backslashreplace"));
  if (!file) throw py::error_already_set();
  return file.cast<std::string>() + ':' + std::to_string(PyFrame_GetLineNumber(raw(nearest)));
}

}  // namespace wholeop::bindings

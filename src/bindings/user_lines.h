// Finds the user's line on the Python stack. Each call that is planned notes it, so this is not
// left to Python. The caller holds the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <unordered_map>
#include <utility>

namespace wholeop::bindings {

class UserLines {
 public:
  /// `distance` is as python/wholeop/_frames has it.
  explicit UserLines(pybind11::object distance) : distance_(std::move(distance)) {}

  /// "train.py:41", of the innermost frame among those that are nearest to the user, or nothing.
  std::string find();

 private:
  int distance_of(pybind11::handle frame);

  pybind11::object distance_;
  /// By the address of a file's name, which the entry keeps alive.
  std::unordered_map<const PyObject*, std::pair<pybind11::object, int>> known_;
};

}  // namespace wholeop::bindings

#include "bindings/optimizers.h"

#include <optional>
#include <unordered_set>
#include <utility>
#include <vector>

#include "bindings/tensors.h"
#include "device/backend/profiling.h"
#include "device/backend/updates.h"
#include "trace/sink.h"

namespace wholeop::bindings {
namespace {

namespace py = pybind11;
using device::UpdateGroup;

/// Null if it is no dictionary, or lacks the key. A defaultdict gains no entry.
py::handle entry(py::handle dictionary, py::handle key) {
  if (!dictionary || !PyDict_Check(dictionary.ptr())) return {};
  const py::handle found = PyDict_GetItemWithError(dictionary.ptr(), key.ptr());
  if (!found && PyErr_Occurred() != nullptr) throw py::error_already_set();
  return found;
}

bool add_tensor(device::TensorAddresses& list, py::handle value) {
  if (is_plain_tensor(value)) list.push_back(address_of(value));
  return is_plain_tensor(value);
}

bool read_number(const py::object& value, double& number) {
  if (!PyFloat_Check(value.ptr()) && !PyLong_Check(value.ptr())) return false;
  number = value.cast<double>();
  return true;
}

class GroupReader {
 public:
  explicit GroupReader(py::handle group) : group_(group) {}

  /// Nothing if PyTorch has to take the step: it has state to make, or an unusual setting.
  std::optional<UpdateGroup> read(bool is_sgd, py::handle state) && {
    const auto is_chosen = [&](const char* name) { return !setting(name).is_none(); };
    if (is_chosen("foreach") || is_chosen("fused") || flag("capturable") || flag("differentiable"))
      return std::nullopt;
    made_.maximize = flag("maximize");
    const bool has_settings = read_number(setting("lr"), made_.lr) &&
                              read_number(setting("weight_decay"), made_.weight_decay) &&
                              (is_sgd ? read_sgd() : read_adam());
    const py::object params = setting("params");
    if (!has_settings || !py::isinstance<py::list>(params)) return std::nullopt;
    made_.states.resize(state_names_.size());
    for (const py::handle param : params) {
      if (!add_param(param, state)) return std::nullopt;
    }
    return std::move(made_);
  }

 private:
  bool read_sgd() {
    made_.rule = UpdateGroup::Rule::Sgd;
    made_.nesterov = flag("nesterov");
    if (flag("momentum")) state_names_.emplace_back("momentum_buffer");
    return read_number(setting("momentum"), made_.momentum) &&
           read_number(setting("dampening"), made_.dampening);
  }

  bool read_adam() {
    if (flag("decoupled_weight_decay")) made_.rule = UpdateGroup::Rule::AdamW;
    state_names_ = {"exp_avg", "exp_avg_sq"};
    if (flag("amsgrad")) state_names_.emplace_back("max_exp_avg_sq");
    const py::tuple betas(setting("betas"));
    return betas.size() == 2 && read_number(betas[0], made_.beta1) &&
           read_number(betas[1], made_.beta2) && read_number(setting("eps"), made_.eps);
  }

  bool add_param(py::handle param, py::handle state) {
    const py::object grad = param.attr(grad_);
    if (grad.is_none()) return true;
    if (!is_plain_tensor(grad) || !add_tensor(made_.params, param)) return false;
    const py::handle own = entry(state, param);
    for (size_t i = 0; i < state_names_.size(); ++i) {
      if (!add_tensor(made_.states[i], entry(own, state_names_[i]))) return false;
    }
    return made_.rule == UpdateGroup::Rule::Sgd || add_tensor(made_.counts, entry(own, step_));
  }

  [[nodiscard]] py::object setting(const char* name) const {
    const py::handle found = entry(group_, py::str(name));
    return found ? py::reinterpret_borrow<py::object>(found) : py::none();
  }
  [[nodiscard]] bool flag(const char* name) const { return py::bool_(setting(name)); }

  py::handle group_;
  py::str grad_{"grad"};
  py::str step_{"step"};
  std::vector<py::str> state_names_;
  UpdateGroup made_;
};

bool update(bool is_sgd, const py::object& groups, py::handle state) {
  if (!trace::is_live()) return false;
  std::vector<UpdateGroup> all;
  for (const py::handle group : groups) {
    std::optional<UpdateGroup> read = GroupReader(group).read(is_sgd, state);
    if (!read) return false;
    all.push_back(std::move(*read));
  }
  return device::update_all(all);
}

bool are_alike(const py::object& params, const py::args& others) {
  std::vector<device::TensorAddresses> lists;
  const auto add = [&](py::handle list) {
    lists.emplace_back();
    // NOLINTNEXTLINE(readability-use-anyofallof): pybind11's iterators make no range.
    for (const py::handle each : list) {
      if (!add_tensor(lists.back(), each)) return false;
    }
    return true;
  };
  for (const py::handle list : others) {
    if (!add(list)) return false;
  }
  if (!add(params)) return false;
  const device::TensorAddresses first = std::move(lists.back());
  lists.pop_back();
  return device::are_alike(first, lists);
}

/// Pairs each dictionary, list and tensor on the host that the values reach with what it holds.
py::list contents_on_host(const py::list& values) {
  py::list pairs;
  std::vector<py::handle> waiting(values.begin(), values.end());
  // They may hold each other.
  std::unordered_set<PyObject*> seen;
  while (!waiting.empty()) {
    const py::handle value = waiting.back();
    waiting.pop_back();
    const auto add = [&](const py::object& held) { pairs.append(py::make_tuple(value, held)); };
    if (py::isinstance<py::dict>(value) && seen.insert(value.ptr()).second) {
      const py::dict copy;
      if (PyDict_Update(copy.ptr(), value.ptr()) != 0) throw py::error_already_set();
      add(copy);
      for (const auto& [key, each] : copy) waiting.push_back(each);
    } else if (py::isinstance<py::list>(value) && seen.insert(value.ptr()).second) {
      const py::tuple copy(py::reinterpret_borrow<py::object>(value));
      add(copy);
      for (const py::handle each : copy) waiting.push_back(each);
    } else if (is_tensor(value)) {
      const device::TensorAddress address = address_of(value);
      if (const std::optional<double> count = device::count_at(address)) {
        add(py::float_(*count));
      } else if (device::is_on_host(address)) {
        add(value.attr("detach")().attr("clone")());
      }
    }
  }
  return pairs;
}

}  // namespace

void define_optimizers(py::module_& module) {
  module.def("update", &update);
  module.def("are_alike", &are_alike);
  module.def("is_profiled", &device::is_profiled);
  module.def("contents_on_host", &contents_on_host);
}

}  // namespace wholeop::bindings

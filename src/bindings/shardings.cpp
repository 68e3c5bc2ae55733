#include "bindings/shardings.h"

#include <pybind11/stl.h>

#include <tuple>
#include <utility>

namespace wholeop::bindings {

namespace py = pybind11;

py::object sharding_to_python(ir::ShardingRef sharding) {
  if (sharding == nullptr) return py::none();
  const auto as_tuple = [](const auto& items) { return py::tuple(py::cast(items)); };
  py::list axes;
  for (const ir::Dims& each : sharding->axes) axes.append(as_tuple(each));
  return py::make_tuple(as_tuple(sharding->mesh.names), as_tuple(sharding->mesh.sizes),
                        py::tuple(axes));
}

ir::ShardingRef sharding_from(py::handle given) {
  if (given.is_none()) return nullptr;
  auto [names, sizes, axes] =
      given.cast<std::tuple<std::vector<std::string>, ir::Shape, std::vector<ir::Dims>>>();
  return ir::intern({{std::move(names), std::move(sizes)}, std::move(axes)});
}

}  // namespace wholeop::bindings

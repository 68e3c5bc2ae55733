#include "bindings/held.h"

#include <mutex>
#include <utility>
#include <vector>

namespace wholeop::bindings {
namespace {

struct Dead {
  std::mutex mutex;
  std::vector<PyObject*> objects;
};

Dead& dead() {
  static auto& instance = *new Dead;
  return instance;
}

}  // namespace

Held::~Held() {
  if (object == nullptr) return;
  const std::scoped_lock lock(dead().mutex);
  dead().objects.push_back(object);
  if (dead().objects.size() > 1 || Py_IsInitialized() == 0) return;
  const auto release_soon = [](void*) {
    release_dead_objects();
    return 0;
  };
  Py_AddPendingCall(release_soon, nullptr);
}

void Held::reset(pybind11::object replacement, std::int64_t new_client,
                 ir::ShardingRef new_sharding) {
  sharding = new_sharding;
  client = new_client;
  address = nullptr;
  memory.reset();
  Py_XDECREF(std::exchange(object, replacement.release().ptr()));
}

bool has_dead_objects() {
  const std::scoped_lock lock(dead().mutex);
  return !dead().objects.empty();
}

void release_dead_objects() {
  std::vector<PyObject*> objects;
  {
    const std::scoped_lock lock(dead().mutex);
    objects.swap(dead().objects);
  }
  for (PyObject* object : objects) Py_DECREF(object);
}

}  // namespace wholeop::bindings

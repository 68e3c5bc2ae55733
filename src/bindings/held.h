// What a buffer's or an executable's Handle points to.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <memory>
#include <utility>

#include "runtime/engine.h"

namespace wholeop::bindings {

/// Exactly one of `object` and `memory` is set. It may die on any thread and under any
/// lock, so its object is released later, with the GIL.
struct Held {
  Held() = default;
  ~Held();
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;

  /// The caller holds the GIL.
  void reset(pybind11::object replacement, std::int64_t new_client,
             ir::ShardingRef new_sharding = nullptr);

  /// A buffer or an executable of XLA's, and the number of the client that it belongs to.
  PyObject* object = nullptr;
  std::int64_t client = 0;
  /// How a buffer lies on a mesh, or null if it is on one device.
  ir::ShardingRef sharding = nullptr;
  /// For an executable: what it takes and gives.
  ir::Distribution distribution;
  /// Of the elements, once the interpreter has needed it.
  void* address = nullptr;

  /// The interpreter failed while it could overwrite these elements.
  bool is_spoiled = false;

  /// Elements in host memory, until XLA needs them.
  std::shared_ptr<void> memory;
  ir::Type type;
  /// The elements of a buffer of counts on another device, so that reading them waits for nothing.
  std::shared_ptr<void> copy_on_host;
};

inline Held& held_by(const runtime::Handle& handle) { return *static_cast<Held*>(handle.get()); }

/// A Python function that may be called, copied and dropped without the GIL.
template <typename Result>
class Callback {
 public:
  explicit Callback(pybind11::object function) { held_->reset(std::move(function), 0); }

  Result operator()(const auto&... arguments) const {
    const pybind11::gil_scoped_acquire gil;
    return pybind11::handle(held_->object)(arguments...).template cast<Result>();
  }

 private:
  std::shared_ptr<Held> held_ = std::make_shared<Held>();
};

/// Releases the objects of those that have died. The caller holds the GIL.
void release_dead_objects();
bool has_dead_objects();

}  // namespace wholeop::bindings

#include "bindings/python_engine.h"

#include <pthread.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <utility>

#include "bindings/held.h"
#include "bindings/python_host.h"
#include "bindings/shardings.h"
#include "bindings/user_kernels.h"
#include "compiler/interpreted.h"
#include "device/backend/profiling.h"
#include "runtime/error.h"
#include "targets/cpu/interpreter/blocks.h"

namespace wholeop::bindings {
namespace {

namespace py = pybind11;
using runtime::Handle;

py::ssize_t bytes_of(const ir::Type& type) { return type.elements() * byte_width(type.dtype); }

/// XLA, PyTorch and the standard library each have their own words for it.
bool tells_of_no_memory(std::string_view cause) {
  return std::ranges::any_of(
      std::array{"RESOURCE_EXHAUSTED", "can't allocate memory", "bad_alloc", "MemoryError"},
      [&](const char* words) { return cause.find(words) != std::string_view::npos; });
}

runtime::Error failed_run(const std::string& cause) {
  return runtime::Error(
      "the program failed, and the changes that it could not make were undone: " + cause,
      tells_of_no_memory(cause) ? runtime::Error::Kind::OutOfMemory
                                : runtime::Error::Kind::Runtime);
}

std::string first_line(std::string_view text) {
  return std::string(text.substr(0, text.find('\n')));
}

/// For a call of the engine's that is not a run.
py::object allocating(const std::function<py::object()>& call) {
  try {
    return call();
  } catch (const py::error_already_set& error) {
    const std::string cause = first_line(error.what());
    if (!tells_of_no_memory(cause)) throw;
    throw runtime::Error("out of memory: " + cause, runtime::Error::Kind::OutOfMemory);
  }
}

bool is_from_xla(const py::error_already_set& error) {
  return error.matches(PyExc_RuntimeError) && !is_of_ranks(error, "RankError");
}

ir::ShardingRef sharding_at(const std::vector<ir::ShardingRef>& shardings, size_t index) {
  return shardings.empty() ? nullptr : shardings.at(index);
}

/// How often this process and its ancestors have come from a fork.
std::atomic<int> forks = 0;
[[maybe_unused]] const int kCountsForks = pthread_atfork(nullptr, nullptr, [] { ++forks; });

/// It starts a cache line.
std::shared_ptr<void> host_memory(const ir::Type& type) {
  constexpr std::uintptr_t kLine = 64;
  try {
    const std::size_t size = interpreter::block_size(bytes_of(type)) + kLine;
    const auto block = std::make_shared_for_overwrite<std::byte[]>(size);  // NOLINT(*-c-arrays)
    return {block, block.get() + (kLine - reinterpret_cast<std::uintptr_t>(block.get()) % kLine)};
  } catch (const std::bad_alloc&) {
    throw runtime::Error(
        "out of memory: cannot allocate " + std::to_string(bytes_of(type)) + " bytes",
        runtime::Error::Kind::OutOfMemory);
  }
}

std::shared_ptr<void> copied(const ir::Type& type, const void* data) {
  std::shared_ptr<void> memory = host_memory(type);
  if (bytes_of(type) > 0) std::memcpy(memory.get(), data, bytes_of(type));
  return memory;
}

Handle handle_for(std::shared_ptr<void> memory, const ir::Type& type) {
  auto held = std::make_shared<Held>();
  held->address = memory.get();
  held->memory = std::move(memory);
  held->type = type;
  return held;
}

class PythonEngine final : public runtime::Engine {
 public:
  explicit PythonEngine(py::object start) : start_(std::move(start)) {}

  const std::string& platform() override {
    if (platform_.empty()) {
      const py::gil_scoped_acquire gil;
      platform_ = started().attr("platform").cast<std::string>();
    }
    return platform_;
  }

  const std::vector<ir::Kernel>& kernels() override { return all_kernels(); }

  Handle upload(const ir::Type& type, const void* data) override {
    const device::Span span = device::profiled("upload");
    if (target().is_host()) {
      prepare_host(static_cast<double>(bytes_of(type)));
      return handle_for(copied(type, data), type);
    }
    const py::gil_scoped_acquire gil;
    // Another thread's run may change the client meanwhile. Too old a number only costs a copy.
    const std::int64_t client = client_;
    const auto held = std::make_shared<Held>();
    held->reset(uploaded(type, data), client);
    if (runtime::is_counts(type)) held->copy_on_host = copied(type, data);
    return held;
  }

  void download(const Handle& buffer, const ir::Type& type, void* data) override {
    const device::Span span = device::profiled("download");
    const Held& held = held_by(buffer);
    if (is_on_host(buffer)) {
      prepare_host();
      const void* const from = held.copy_on_host ? held.copy_on_host.get() : held.address;
      if (bytes_of(type) > 0) std::memcpy(data, from, bytes_of(type));
      return;
    }
    const py::gil_scoped_acquire gil;
    started().attr("download")(py::handle(held.object),
                               py::memoryview::from_memory(data, bytes_of(type)));
  }

  bool is_on_host(const Handle& buffer) override {
    return held_by(buffer).object == nullptr || held_by(buffer).copy_on_host;
  }

  Handle place(const Handle& buffer, ir::ShardingRef sharding) override {
    const py::gil_scoped_acquire gil;
    follow_threads();
    const ir::ShardingRef wanted = is_split(sharding) ? sharding : nullptr;
    const py::handle array = object_of(buffer, held_by(buffer).sharding);
    return adopt(
        allocating([&] { return started().attr("copy")(array, sharding_to_python(wanted)); }),
        wanted);
  }

  std::vector<ir::ShardingRef> propagate(const ir::Module& module) override {
    const py::gil_scoped_acquire gil;
    const ir::Mesh& mesh = *module.distribution.mesh;
    const py::object found = started().attr("propagate")(print(module), mesh.names, mesh.sizes);
    std::vector<ir::ShardingRef> shardings;
    for (auto& axes : found.cast<std::vector<std::vector<ir::Dims>>>())
      shardings.push_back(ir::intern({mesh, std::move(axes)}));
    return shardings;
  }

  void announce(const std::function<std::string()>& emitted) override {
    const py::gil_scoped_acquire gil;
    if (py::bool_(started().attr("observers"))) started().attr("announce")(emitted());
  }

  Compiled compile(const ir::Module& module) override {
    const py::gil_scoped_acquire gil;
    follow_threads();
    const ir::Distribution& distribution = module.distribution;
    py::list results;
    for (const ir::Type& type : module.main.types_of(module.main.body.results)) {
      results.append(
          py::make_tuple(type.shape, name(type.dtype),
                         sharding_to_python(sharding_at(distribution.results, results.size()))));
    }
    const py::object program = allocating(
        [&] { return started().attr("compile")(print(module), results, distribution.replicas); });
    const Handle executable = adopt(program);
    held_by(executable).distribution = distribution;
    return {executable, program.attr("was_stored").cast<bool>()};
  }

  Run run(const Handle& executable, const std::vector<Handle>& arguments) override {
    const py::gil_scoped_acquire gil;
    follow_threads();
    interpreted_after_ = -1;
    const device::Span span = device::profiled_run();
    py::list buffers;
    const ir::Distribution& distribution = held_by(executable).distribution;
    for (const Handle& argument : arguments)
      buffers.append(object_of(argument, sharding_at(distribution.arguments, buffers.size())));
    const py::handle program = object_of(executable);
    const py::object method = started().attr("run");
    const py::list results;
    // The other devices would wait for one that had stopped. Other processes must not get zeros.
    go_on_after_kernel_exceptions(distribution.mesh != nullptr &&
                                  started().attr("cluster").is_none());
    Run run;
    try {
      method(program, buffers, results);
    } catch (const py::error_already_set& error) {
      if (const std::exception_ptr raised = take_kernel_exception()) std::rethrow_exception(raised);
      if (results.empty() && !is_from_xla(error)) throw;
      if (results.empty()) throw failed_run(py::str(error.value()));
      run.interruption = std::current_exception();
    }
    if (const std::exception_ptr raised = take_kernel_exception()) std::rethrow_exception(raised);
    for (const py::handle result : results[0]) {
      run.results.push_back(adopt(py::reinterpret_borrow<py::object>(result),
                                  sharding_at(distribution.results, run.results.size())));
    }
    return run;
  }

  Run interpret(const compiler::Uncompiled& program, const std::vector<Handle>& arguments,
                std::span<const ir::Number> numbers) override {
    prepare_host(program.peak_bytes());
    interpreted_after_ = forks;
    const device::Span span = device::profiled_run();
    std::vector<std::shared_ptr<void>> copies;
    std::vector<compiler::Uncompiled::Argument> given(arguments.size());
    for (size_t i = 0; i < given.size(); ++i)
      given[i].address = address_of(arguments[i], program.argument_type(i), copies);
    std::vector<compiler::Uncompiled::Result> results;
    try {
      runtime::host().yield_during(
          [&] { results = program.run(given, numbers, target().is_host()); });
    } catch (const std::exception& error) {
      for (size_t i = 0; i < given.size(); ++i)
        held_by(arguments[i]).is_spoiled |= given[i].is_overwritten;
      const std::string cause = first_line(error.what());
      throw failed_run(tells_of_no_memory(cause) ? "out of memory (" + cause + ')' : cause);
    }
    Run run;
    run.results.reserve(results.size());
    for (auto& [memory, argument] : results) {
      run.results.push_back(argument ? arguments[*argument]
                                     : handle_for(memory, program.result_type(run.results.size())));
    }
    return run;
  }

  void expect_run() override {
    // A forked child would wait for threads that it does not have.
    if (interpreted_after_ == forks && target().wake != nullptr) target().wake();
  }

  bool is_lost(const Handle& buffer) override {
    const py::gil_scoped_acquire gil;
    const Held& held = held_by(buffer);
    return held.is_spoiled ||
           (held.object != nullptr && py::handle(held.object).attr("is_deleted")().cast<bool>());
  }

  void wait() override {
    const py::gil_scoped_acquire gil;
    if (engine_) engine_.attr("wait")();
  }

  std::pair<std::size_t, std::size_t> free_and_total_bytes() override {
    const py::gil_scoped_acquire gil;
    return started().attr("free_and_total_bytes")().cast<std::pair<std::size_t, std::size_t>>();
  }

  std::optional<std::array<std::int64_t, 3>> memory_in_use() override {
    const py::gil_scoped_acquire gil;
    if (!engine_) return std::nullopt;
    return started().attr("memory").attr("in_use")().cast<decltype(memory_in_use())>();
  }

  void reset_peak_memory() override {
    const py::gil_scoped_acquire gil;
    if (engine_) started().attr("memory").attr("reset_peak")();
  }

  std::string pretty(const std::string& module) override {
    const py::gil_scoped_acquire gil;
    return started().attr("pretty")(module).cast<std::string>();
  }

  py::object call_with_engine(const py::object& function) {
    follow_threads();
    const py::object result = function(started());
    client_ = started().attr("client_number").cast<std::int64_t>();
    return result;
  }

  [[nodiscard]] Handle adopt(py::object object, ir::ShardingRef sharding = nullptr) const {
    const auto held = std::make_shared<Held>();
    held->reset(std::move(object), client_, sharding);
    return held;
  }

  /// Hands it to XLA's current client, if that does not have it, and lays a buffer out so.
  py::handle object_of(const Handle& handle, ir::ShardingRef sharding = nullptr) {
    Held& held = held_by(handle);
    if (held.object == nullptr) {
      if (!target().is_host() && runtime::is_counts(held.type)) held.copy_on_host = held.memory;
      held.reset(uploaded(held.type, held.address), client_);
    } else if (held.client != client_) {
      held.reset(started().attr("take_over")(py::handle(held.object)), client_);
    }
    if (held.sharding != sharding) {
      held.reset(started().attr("move")(py::handle(held.object), sharding_to_python(sharding)),
                 client_, sharding);
    }
    return held.object;
  }

 private:
  /// Also frees dead buffers, before the call that follows asks for new ones.
  const py::object& started() {
    release_dead_objects();
    if (!engine_) engine_ = start_();
    return engine_;
  }

  void follow_threads() {
    // A number that came after a Ctrl-C would be lost, so the engine always gives it.
    client_ = started().attr("follow_threads")().cast<std::int64_t>();
  }

  py::object uploaded(const ir::Type& type, const void* data) {
    static constexpr char kNothing = 0;  // Python refuses a null address.
    return allocating([&] {
      return started().attr("upload")(
          py::memoryview::from_memory(data != nullptr ? data : &kNothing, bytes_of(type)),
          name(type.dtype), type.shape);
    });
  }

  /// Before this many bytes of host memory are allocated. It seldom needs Python.
  void prepare_host(double bytes = 0) {
    constexpr double kHugePage = 0x1p21;
    thread_local int admitted_after = -1;
    // Asking again takes about as long as a small step's pages save.
    constexpr double kSmallStep = 16 * kHugePage;
    thread_local double largest_small = kHugePage;
    if (admitted_after == forks && bytes <= largest_small && !has_dead_objects()) return;
    if (bytes <= kSmallStep) largest_small = std::clamp(2 * bytes, largest_small, kSmallStep);
    const py::gil_scoped_acquire gil;
    started().attr("expect")(py::int_(py::float_(bytes)));
    admitted_after = forks;
  }

  /// `copies` keeps what has to be fetched from a device.
  void* address_of(const Handle& buffer, const ir::Type& type,
                   std::vector<std::shared_ptr<void>>& copies) {
    Held& held = held_by(buffer);
    if (held.address != nullptr || held.object == nullptr) return held.address;
    if (held.copy_on_host) return held.copy_on_host.get();
    if (!target().is_host()) {
      download(buffer, type, copies.emplace_back(host_memory(type)).get());
      return copies.back().get();
    }
    const py::gil_scoped_acquire gil;
    if (held.sharding != nullptr) object_of(buffer);
    return held.address = PyLong_AsVoidPtr(engine_.attr("address")(py::handle(held.object)).ptr());
  }

  py::object start_;
  py::object engine_;
  std::string platform_;
  std::int64_t client_ = 0;
  /// The count of forks at the thread's last run, if that was interpreted.
  static inline thread_local int interpreted_after_ = -1;
};

PythonEngine& installed() { return dynamic_cast<PythonEngine&>(runtime::engine()); }

}  // namespace

py::object with_engine(const py::object& function) {
  return installed().call_with_engine(function);
}

py::object array_of(const Handle& buffer, ir::ShardingRef sharding) {
  return py::reinterpret_borrow<py::object>(installed().object_of(buffer, sharding));
}

Handle handle_of(const py::object& make, ir::ShardingRef sharding) {
  return installed().adopt(with_engine(make), sharding);
}

std::unique_ptr<runtime::Engine> make_python_engine(py::object start) {
  return std::make_unique<PythonEngine>(std::move(start));
}

}  // namespace wholeop::bindings

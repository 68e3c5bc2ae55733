// What a built-in kernel consists of, and what it sees of XLA while it runs.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>

#include "targets/cpu/kernels/array.h"
#include "targets/cpu/kernels/plan.h"

namespace wholeop::kernels {

constexpr std::int64_t divide_up(std::int64_t count, std::int64_t size) {
  return (count + size - 1) / size;
}

constexpr std::int64_t round_up(std::int64_t count, std::int64_t size) {
  return divide_up(count, size) * size;
}

/// How many items of this many elements make a chunk that is worth handing to another thread.
constexpr std::int64_t grain_for(std::int64_t item_elements) {
  constexpr std::int64_t kChunkElements = 16384;
  return divide_up(kChunkElements, item_elements);
}

/// The plan's config says under these keys which buffer has which name.
inline std::string operand_key(std::string_view name) { return "operand_" + std::string(name); }
inline std::string result_key(std::string_view name) { return "result_" + std::string(name); }

/// The threads that share some work.
class Threads {
 public:
  virtual ~Threads() = default;

  /// Work may be divided by this, but only in ways that change no result.
  [[nodiscard]] virtual std::int64_t threads() const = 0;

  /// Calls `body(begin, end)`, which may throw only std::bad_alloc, on consecutive chunks of
  /// `grain` items. A single chunk stays on the calling thread.
  template <typename Body>
  void parallel_for(std::int64_t count, std::int64_t grain, const Body& body) const {
    run_chunks(divide_up(count, grain), [&](std::int64_t chunk) {
      body(chunk * grain, std::min(count, (chunk + 1) * grain));
    });
  }

 protected:
  using ChunkFunction = std::function<void(std::int64_t)>;

  virtual void run_chunks(std::int64_t chunks, const ChunkFunction& function) const = 0;
};

/// One execution of a custom call. Operands and results go by the names that the plan gave them,
/// and are null if it left them out.
class Call : public Threads {
 public:
  [[nodiscard]] virtual Input input(std::string_view name) const = 0;
  [[nodiscard]] virtual Output output(std::string_view name) const = 0;
  /// For other element types.
  template <typename T>
  [[nodiscard]] const T* operand(std::string_view name) const {
    return static_cast<const T*>(input(name).data);
  }
  template <typename T>
  [[nodiscard]] T* result(std::string_view name) const {
    return static_cast<T*>(output(name).data);
  }
  [[nodiscard]] float* scratch() const { return result<float>("scratch"); }

  /// Whether products may round float32 operands to bfloat16.
  [[nodiscard]] bool may_round() const { return has("may_round"); }

  /// These read the plan's config.
  [[nodiscard]] virtual bool has(std::string_view name) const = 0;
  [[nodiscard]] virtual bool flag(std::string_view name) const = 0;
  [[nodiscard]] virtual std::int64_t integer(std::string_view name) const = 0;
  [[nodiscard]] virtual double real(std::string_view name) const = 0;
  [[nodiscard]] virtual std::span<const std::int64_t> integers(std::string_view name) const = 0;
};

struct Definition {
  /// The version of the composite that the kernel implements.
  int version;
  void (*plan)(Plan&);
  void (*run)(const Call&);
  /// Otherwise an empty operand or result is declined before the plan is asked.
  bool plans_empty_tensors = false;
  /// How many versions before `version` it also implements.
  int earlier_versions = 0;
};

/// By the composite's bare name.
using Definitions = std::map<std::string_view, Definition>;

/// A constant of this type at namespace scope defines the kernel for "composite.<name>".
struct Registration {
  Registration(std::string_view name, const Definition& definition);
};

/// The kernels of the binary that the caller is part of.
const Definitions& local_definitions();

struct Loops;

/// All that a variant's library gives.
struct Exports {
  const Definitions* definitions;
  const Loops* loops;
};

Exports local_exports();

}  // namespace wholeop::kernels

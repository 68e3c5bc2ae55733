// What a built-in kernel consists of, and what it sees of XLA while it runs.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <string_view>

#include "ir/kernel.h"

namespace wholeop::kernels {

constexpr std::int64_t divide_up(std::int64_t count, std::int64_t size) {
  return (count + size - 1) / size;
}

/// How many items of this many elements make a chunk that is worth handing to another thread.
constexpr std::int64_t grain_for(std::int64_t item_elements) {
  constexpr std::int64_t kChunkElements = 16384;
  return divide_up(kChunkElements, item_elements);
}

/// One execution of a custom call. Scratch memory, if the plan asked for any, is the last result.
class Call {
 public:
  virtual ~Call() = default;

  template <typename T = float>
  [[nodiscard]] const T* operand(int index) const {
    return static_cast<const T*>(operand_data(index));
  }
  template <typename T = float>
  [[nodiscard]] T* result(int index) const {
    return static_cast<T*>(result_data(index));
  }

  /// These read the plan's config.
  [[nodiscard]] virtual bool flag(std::string_view name) const = 0;
  [[nodiscard]] virtual std::int64_t integer(std::string_view name) const = 0;
  [[nodiscard]] virtual double real(std::string_view name) const = 0;

  /// Calls `body(begin, end)`, which must not throw, on consecutive chunks of `grain` items. The
  /// chunks do not depend on the number of threads, and a single one stays on the calling thread.
  template <typename Body>
  void parallel_for(std::int64_t count, std::int64_t grain, const Body& body) const {
    run_chunks(divide_up(count, grain), [&](std::int64_t chunk) {
      body(chunk * grain, std::min(count, (chunk + 1) * grain));
    });
  }

 protected:
  using ChunkFunction = std::function<void(std::int64_t)>;

  [[nodiscard]] virtual const void* operand_data(int index) const = 0;
  [[nodiscard]] virtual void* result_data(int index) const = 0;
  virtual void run_chunks(std::int64_t chunks, const ChunkFunction& function) const = 0;
};

struct Definition {
  /// The version of the composite that the kernel implements.
  int version;
  ir::KernelPlan (*plan)(const ir::Signature&);
  void (*run)(const Call&);
};

/// By the composite's bare name.
using Definitions = std::map<std::string_view, Definition>;

/// A constant of this type at namespace scope defines the kernel for "composite.<name>".
struct Registration {
  Registration(std::string_view name, const Definition& definition);
};

/// The kernels of the binary that the caller is part of.
const Definitions& local_definitions();

}  // namespace wholeop::kernels

// What the CUDA kernels share. Each is a few StableHLO ops around a call that XLA's CUDA plugin
// knows already, so wholeop builds and ships no CUDA code.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "ir/kernel.h"
#include "ops/catalogue.h"

namespace wholeop::cuda {

using ir::Dims;
using ir::DType;
using ir::Shape;
using ir::Value;
using ir::Values;

struct Definition {
  /// Why it does not take the call, or nothing.
  std::string_view (*objection)(const ops::Call& call);
  /// Gives all results that the entry can give, as the entry's body does.
  Values (*emit)(ops::Context& op, const ir::Signature& signature);
  /// Operands for its trial, which include the hard cases. `key` names a stream of random numbers.
  Values (*sample)(const ops::Call& call, Value key);
};

ir::Kernel make_kernel(const std::string& entry, int version, const Definition& definition);

/// Standard normal numbers, from the stream with this `number`.
Value noise(Value key, std::int64_t number, const ir::Type& type);

extern const Definition kCudnnAttention;
extern const Definition kCudnnAttentionBackward;
/// The second of each has smaller tiles, for a card that has no room for the first's.
extern const std::array<Definition, 2> kTiledAttention;
extern const std::array<Definition, 2> kTiledAttentionBackward;
extern const Definition kGroupedProduct;
extern const Definition kExperts;
extern const Definition kExpertsBackward;

}  // namespace wholeop::cuda

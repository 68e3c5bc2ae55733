// Arithmetic on 32-bit and 64-bit integers, which random numbers are made with. ATen shifts one
// element at a time, and has no logical shift.
#include <cstdint>
#include <limits>
#include <utility>

#include "targets/cpu/interpreter/stablehlo/routine.h"

namespace wholeop::interpreter::stablehlo {
namespace {

bool is_single(const Tensor& x) {
  for (std::int64_t dim = 0; dim < x.dim(); ++dim) {
    if (x.size(dim) != 1 && x.stride(dim) != 0) return false;
  }
  return x.numel() > 0;
}

template <typename Word>
Step looped(auto formula, const Step& general) {
  return [formula, general](Tensors x) -> Tensors {
    const bool has_one = is_single(x[1]);
    if (!x[0].is_contiguous() || (has_one ? x[1].dim() > 0 && x[1].sizes() != x[0].sizes()
                                          : !x[1].is_contiguous() || x[1].sizes() != x[0].sizes()))
      return general(std::move(x));
    const auto* const left = static_cast<const Word*>(x[0].const_data_ptr());
    const auto* const right = static_cast<const Word*>(x[1].const_data_ptr());
    const Tensor result = is_writable(x[0]) ? x[0] : x[0].new_empty(x[0].sizes());
    auto* const words = static_cast<Word*>(result.mutable_data_ptr());
    const std::int64_t count = result.numel();
    if (has_one) {
      const Word one = *right;
      for (std::int64_t i = 0; i < count; ++i) words[i] = formula(left[i], one);
    } else {
      for (std::int64_t i = 0; i < count; ++i) words[i] = formula(left[i], right[i]);
    }
    return {result};
  };
}

/// Signed integers wrap as unsigned ones do.
template <typename Word>
Step for_words(std::string_view name, const Step& general) {
  constexpr Word kBits = std::numeric_limits<Word>::digits;
  const auto loop = [&](auto formula) { return looped<Word>(formula, general); };
  if (name == "add") return loop(std::plus<Word>());
  if (name == "multiply") return loop(std::multiplies<Word>());
  if (name == "xor") return loop(std::bit_xor<Word>());
  if (name == "or") return loop(std::bit_or<Word>());
  if (name == "shift_left") return loop([](Word x, Word by) { return by < kBits ? x << by : 0; });
  if (name == "shift_right_logical")
    return loop([](Word x, Word by) { return by < kBits ? x >> by : 0; });
  return general;
}

}  // namespace

Step with_own_loop(const Site& site, const Step& general) {
  const ir::DType dtype = site.result().dtype;
  if (!is_integer(dtype) || byte_width(dtype) < 4) return general;
  return byte_width(dtype) == 4 ? for_words<std::uint32_t>(site.name, general)
                                : for_words<std::uint64_t>(site.name, general);
}

}  // namespace wholeop::interpreter::stablehlo

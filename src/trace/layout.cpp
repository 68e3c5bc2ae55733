#include "trace/layout.h"

#include <array>
#include <deque>
#include <utility>

namespace wholeop::trace {

Layout::Form::Form(ops::Layout given)
    : plain(std::move(given)),
      elements(plain.type.elements()),
      width(byte_width(plain.type.dtype)),
      bytes(plain.bytes_needed()),
      is_dense(plain.covers(bytes)),
      is_row_major(plain.matches({plain.type, ir::row_major_strides(plain.type.shape)})) {}

Layout::Layout(ir::DType dtype, Dims shape, Dims strides, std::int64_t offset) : offset_(offset) {
  constexpr unsigned kBits = 12;
  static auto& recent = *new std::array<std::shared_ptr<const Form>, 1U << kBits>;
  auto hash = static_cast<std::uint64_t>(dtype);
  for (size_t i = 0; i < shape.size(); ++i) {
    hash = (hash + (static_cast<std::uint64_t>(shape[i]) << 24U) + strides[i] + 1) *
           0x9E37'79B9'7F4A'7C15;
  }
  std::shared_ptr<const Form>& slot = recent.at(shape.empty() ? hash : hash >> (64 - kBits));
  if (!slot || !slot->is(dtype, shape, strides)) {
    Form form({{dtype, {shape.begin(), shape.end()}}, {strides.begin(), strides.end()}});
    // The first ones live for ever, so that their copies need no atomic count.
    static auto& lasting = *new std::deque<Form>;
    slot = lasting.size() < recent.size()
               ? std::shared_ptr<const Form>(std::shared_ptr<void>(),
                                             &lasting.emplace_back(std::move(form)))
               : std::make_shared<const Form>(std::move(form));
  }
  form_ = slot;
}

Layout Layout::row_major(const ir::Type& type) {
  return {type.dtype, type.shape, ir::row_major_strides(type.shape)};
}

}  // namespace wholeop::trace

// PyTorch's tensors and storages, made so that this module also deletes them. Their memory is then
// recycled, as bindings/recycling.cpp describes.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <utility>

namespace wholeop::eager {

template <typename Base>
struct Recycled final : Base {
  using Base::Base;
};

/// It can be resized if there is an allocator.
inline c10::Storage make_storage(std::size_t bytes, c10::DataPtr data,
                                 c10::Allocator* allocator = nullptr) {
  return {c10::make_intrusive<Recycled<c10::StorageImpl>>(
      c10::StorageImpl::use_byte_size_t(), static_cast<std::int64_t>(bytes), std::move(data),
      allocator, allocator != nullptr)};
}

/// Takes what a constructor of TensorImpl does.
template <typename... Arguments>
at::Tensor make_tensor(Arguments&&... arguments) {
  return at::detail::make_tensor<Recycled<c10::TensorImpl>>(std::forward<Arguments>(arguments)...);
}

}  // namespace wholeop::eager

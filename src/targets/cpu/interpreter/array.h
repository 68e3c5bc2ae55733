// The interpreter's tensors. Their types are known from the program, so they carry none, and become
// ATen's only for an op that needs that.
#pragma once

#include <ATen/core/DimVector.h>
#include <ATen/core/Tensor.h>

#include <array>
#include <cstddef>

#include "compiler/interpreted.h"
#include "ir/stablehlo.h"

namespace wholeop::interpreter {

/// In elements. None stand for row-major order.
using Strides = at::DimVector;

struct Array {
  /// Null if the elements are only lent to the program.
  c10::Storage memory;
  std::byte* data = nullptr;
  Strides strides;
  /// Set for a scalar, which has more digits here than `data` may hold.
  const ir::Number* number = nullptr;
  /// A step sets it on its first operand if it had to copy that. Later readers may have the copy.
  bool is_offered = false;

  template <typename T>
  [[nodiscard]] T* as() const {
    return reinterpret_cast<T*>(data);
  }
};

using Arrays = c10::SmallVector<Array, 8>;

inline std::int64_t bytes_of(const ir::Type& type) {
  return type.elements() * byte_width(type.dtype);
}

/// None if they are row-major. Those of a dimension of size 1 are made so, whatever the others are.
Strides simplified(at::IntArrayRef shape, at::IntArrayRef strides);
/// One for each dimension.
Strides strides_of(const Array& array, const ir::Shape& shape);
/// Whether its strides repeat one element.
bool is_uniform(const Array& array, const ir::Shape& shape);
/// The strides that show the array as it broadcasts to `wider`.
Strides broadcast_strides(const Array& array, const ir::Shape& shape, const ir::Shape& wider);

/// `strides` are simplified, and leave no gaps.
Array allocate(const ir::Type& type, const Strides& strides = {});
/// An argument that the program may overwrite.
Array donated(compiler::Uncompiled::Argument& argument, const ir::Type& type);
/// The argument that it lies in, if that was donated.
compiler::Uncompiled::Argument* donor_of(const Array& array);

/// Whether its elements leave no gaps, and none is repeated.
bool is_dense(const Array& array, const ir::Shape& shape);
/// Whether nothing else uses its memory, so that the caller may now overwrite it.
bool claim(const Array& array, const ir::Type& type);
/// The same for one that has these strides and is all of its memory. Part of a larger block would
/// keep the rest alive.
bool claim_whole(const Array& array, const ir::Type& type, const Strides& strides = {});
void copy(const Array& source, const Array& target, const ir::Type& type);
/// Copies it unless it has these strides, which are as for `allocate`.
void arrange(Array& array, const ir::Type& type, const Strides& strides = {});
/// Broadcasts it to `wider`, in row-major order.
void spread(Array& array, const ir::Type& type, const ir::Shape& wider);
/// As `arrange`, and also unless it can be claimed.
void make_writable(Array& array, const ir::Type& type, const Strides& strides = {});

at::Tensor tensor_of(const Array& array, const ir::Shape& shape, at::ScalarType dtype);
at::Tensor tensor_of(const Array& array, const ir::Type& type);
Array array_of(const at::Tensor& tensor);

/// Calls `row` with each array's offset, for each index but that of the last dimension.
template <std::size_t kCount>
void for_each_row(at::IntArrayRef shape, const std::array<Strides, kCount>& strides,
                  const auto& row) {
  std::array<std::int64_t, kCount> offsets{};
  at::DimVector index(shape.size(), 0);
  for (;;) {
    row(offsets);
    std::int64_t dim = std::ssize(shape) - 2;
    for (; dim >= 0 && ++index[dim] == shape[dim]; --dim) {
      index[dim] = 0;
      for (std::size_t i = 0; i < kCount; ++i) offsets[i] -= (shape[dim] - 1) * strides[i][dim];
    }
    if (dim < 0) return;
    for (std::size_t i = 0; i < kCount; ++i) offsets[i] += strides[i][dim];
  }
}

}  // namespace wholeop::interpreter

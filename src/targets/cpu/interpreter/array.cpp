#include "targets/cpu/interpreter/array.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <utility>

#include "eager/dtypes.h"
#include "eager/recycled.h"
#include "ops/layout.h"
#include "targets/cpu/interpreter/blocks.h"
#include "targets/cpu/interpreter/transposing.h"

namespace wholeop::interpreter {
namespace {

/// For memory that the program does not own. The context is the argument, if that was donated.
void leave(void* /*context*/) {}

c10::Storage storage_at(void* data, std::int64_t bytes, void* context, c10::DeleterFnPtr release) {
  return eager::make_storage(bytes, {data, context, release, c10::kCPU});
}

template <typename Element>
[[gnu::always_inline]] inline void copy_row(const Element* from, std::int64_t from_step,
                                            std::int64_t count, Element* to, std::int64_t to_step) {
  // A block of a fixed size is moved without a call.
  constexpr std::int64_t kBlock = 16 / sizeof(Element);
  std::int64_t done = 0;
  if (from_step == 1 && to_step == 1 && count > 8 * kBlock)
    return void(std::copy_n(from, count, to));
  if (from_step == 1 && to_step == 1) {
    for (; done + kBlock <= count; done += kBlock) std::memcpy(to + done, from + done, 16);
  } else if (from_step == 0 && to_step == 1) {
    for (const Element same = *from; done + kBlock <= count; done += kBlock)
      std::fill_n(to + done, kBlock, same);
  }
  for (; done < count; ++done) to[done * to_step] = from[done * from_step];
}

template <typename Element>
void copy_rows(const Array& source, const Array& target, const ir::Shape& shape) {
  const std::array strides{strides_of(source, shape), strides_of(target, shape)};
  const std::int64_t count = shape.back();
  const std::int64_t from_step = strides[0].back();
  const std::int64_t to_step = strides[1].back();
  if (shape.size() == 1)
    return copy_row(source.as<Element>(), from_step, count, target.as<Element>(), to_step);
  const at::IntArrayRef outer(shape.data(), shape.size() - 1);
  const std::int64_t rows = outer.back();
  const std::int64_t from_stride = strides[0][outer.size() - 1];
  const std::int64_t to_stride = strides[1][outer.size() - 1];
  for_each_row(outer, strides, [&](const auto& offsets) {
    const Element* const from = source.as<Element>() + offsets[0];
    Element* const to = target.as<Element>() + offsets[1];
    for (std::int64_t row = 0; row < rows; ++row)
      copy_row(from + row * from_stride, from_step, count, to + row * to_stride, to_step);
  });
}

}  // namespace

Strides simplified(at::IntArrayRef shape, at::IntArrayRef strides) {
  Strides result(strides.begin(), strides.end());
  bool is_row_major = true;
  std::int64_t expected = 1;
  for (size_t dim = shape.size(); dim-- > 0; expected *= shape[dim]) {
    if (shape[dim] == 1) result[dim] = expected;
    is_row_major = is_row_major && result[dim] == expected;
  }
  if (is_row_major || expected == 0) result.clear();
  return result;
}

Strides strides_of(const Array& array, const ir::Shape& shape) {
  Strides strides = array.strides;
  if (!strides.empty()) return strides;
  strides.resize(shape.size());
  std::int64_t stride = 1;
  for (size_t dim = shape.size(); dim-- > 0; stride *= std::max<std::int64_t>(shape[dim], 1))
    strides[dim] = stride;
  return strides;
}

bool is_uniform(const Array& array, const ir::Shape& shape) {
  for (size_t dim = 0; dim < array.strides.size(); ++dim) {
    if (shape[dim] > 1 && array.strides[dim] != 0) return false;
  }
  return !array.strides.empty();
}

Strides broadcast_strides(const Array& array, const ir::Shape& shape, const ir::Shape& wider) {
  const Strides own = strides_of(array, shape);
  Strides strides(wider.size(), 0);
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] != 1) strides[wider.size() - shape.size() + dim] = own[dim];
  }
  return strides;
}

Array allocate(const ir::Type& type, const Strides& strides) {
  // An aligned `new` is slower, and leaves fragments.
  constexpr std::uintptr_t kLine = 64;
  const std::int64_t bytes = bytes_of(type);
  // A block starts with its size, since only then can a small one be recycled.
  const size_t size = block_size(static_cast<size_t>(bytes)) + kLine;
  void* const block = new (::operator new(size)) size_t(size);
  std::byte* const data =
      static_cast<std::byte*>(block) + (kLine - reinterpret_cast<std::uintptr_t>(block) % kLine);
  const auto release = [](void* each) {
    std::allocator<std::byte>().deallocate(static_cast<std::byte*>(each),
                                           *static_cast<size_t*>(each));
  };
  return {storage_at(data, bytes, block, release), data, strides};
}

Array donated(compiler::Uncompiled::Argument& argument, const ir::Type& type) {
  return {storage_at(argument.address, bytes_of(type), &argument, &leave),
          static_cast<std::byte*>(argument.address)};
}

compiler::Uncompiled::Argument* donor_of(const Array& array) {
  if (!array.memory) return nullptr;
  return array.memory.data_ptr().cast_context<compiler::Uncompiled::Argument>(&leave);
}

bool is_dense(const Array& array, const ir::Shape& shape) {
  if (array.strides.empty()) return true;
  const ops::Layout layout{{ir::DType::U8, shape}, {array.strides.begin(), array.strides.end()}};
  return layout.covers(layout.bytes_needed());
}

bool claim(const Array& array, const ir::Type& type) {
  if (!array.memory || array.memory.use_count() > 1 || !is_dense(array, type.shape)) return false;
  if (auto* const donor = donor_of(array)) donor->is_overwritten = true;
  return true;
}

bool claim_whole(const Array& array, const ir::Type& type, const Strides& strides) {
  return array.memory && array.strides == strides &&
         std::cmp_equal(array.memory.nbytes(), bytes_of(type)) &&
         array.data == array.memory.data() && claim(array, type);
}

void copy(const Array& source, const Array& target, const ir::Type& type) {
  // Past this, ATen's threads and blocked transposes make up for the cost of calling it.
  constexpr std::int64_t kMostElements = 8192;
  const std::int64_t elements = type.elements();
  const std::int64_t width = byte_width(type.dtype);
  if (elements == 0) return;
  if (elements <= 8 * kMostElements && source.strides.empty() && target.strides.empty()) {
    std::memcpy(target.data, source.data, elements * width);
  } else if (elements <= kMostElements && width == 4) {
    copy_rows<std::uint32_t>(source, target, type.shape);
  } else if (elements <= kMostElements && width == 8) {
    copy_rows<std::uint64_t>(source, target, type.shape);
  } else if (elements <= kMostElements && width == 1) {
    copy_rows<std::uint8_t>(source, target, type.shape);
  } else if (!copy_transposed(source, target, type)) {
    // As bytes, bools keep any bits that a view of another type may read.
    const at::ScalarType dtype = width == 1 ? at::kByte : eager::scalar_type_of(type.dtype);
    tensor_of(target, type.shape, dtype).copy_(tensor_of(source, type.shape, dtype));
  }
}

void arrange(Array& array, const ir::Type& type, const Strides& strides) {
  if (array.strides == strides) return;
  Array arranged = allocate(type, strides);
  copy(array, arranged, type);
  array = std::move(arranged);
}

void spread(Array& array, const ir::Type& type, const ir::Shape& wider) {
  if (array.strides.empty() && type.elements() == ir::element_count(wider)) return;
  array.strides = simplified(wider, broadcast_strides(array, type.shape, wider));
  arrange(array, {type.dtype, wider});
}

void make_writable(Array& array, const ir::Type& type, const Strides& strides) {
  if (array.strides == strides && claim(array, type)) return;
  Array fresh = allocate(type, strides);
  copy(array, fresh, type);
  array = std::move(fresh);
}

at::Tensor tensor_of(const Array& array, const ir::Shape& shape, at::ScalarType dtype) {
  const Strides strides = strides_of(array, shape);
  const auto width = static_cast<std::int64_t>(c10::elementSize(dtype));
  c10::Storage memory = array.memory;
  if (!memory) {
    std::int64_t last = 0;
    for (size_t dim = 0; dim < shape.size(); ++dim)
      last += std::max<std::int64_t>(shape[dim] - 1, 0) * strides[dim];
    memory = storage_at(array.data, (last + 1) * width, nullptr, &leave);
  }
  const std::int64_t offset = (array.data - static_cast<const std::byte*>(memory.data())) / width;
  at::Tensor tensor =
      eager::make_tensor(std::move(memory), c10::DispatchKeySet(c10::DispatchKey::CPU),
                         c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef(shape), strides, offset);
  return tensor;
}

at::Tensor tensor_of(const Array& array, const ir::Type& type) {
  return tensor_of(array, type.shape, eager::scalar_type_of(type.dtype));
}

Array array_of(const at::Tensor& tensor) {
  const c10::Storage& memory = tensor.storage();
  const bool is_lent =
      memory.data_ptr().get_deleter() == &leave && memory.data_ptr().get_context() == nullptr;
  auto* const start = static_cast<std::byte*>(memory.mutable_data());
  return {is_lent ? c10::Storage() : memory,
          tensor.numel() == 0 ? start : start + tensor.storage_offset() * tensor.element_size(),
          simplified(tensor.sizes(), tensor.strides())};
}

}  // namespace wholeop::interpreter

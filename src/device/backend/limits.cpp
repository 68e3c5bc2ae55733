#include "device/backend/limits.h"

#include <algorithm>
#include <cmath>

#include "device/backend/tensor.h"
#include "trace/execute.h"
#include "trace/sink.h"

namespace wholeop::device {
namespace {

/// Past this, a few ops on the device take less than one loop here.
constexpr std::int64_t kMostElements = 8192;

bool is_small_and_plain(const at::Tensor& tensor) {
  return is_plain(tensor) && tensor.layout() == at::kStrided && tensor.numel() > 0 &&
         tensor.numel() <= kMostElements &&
         (tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kLong);
}

/// Whether a copy of the storage's value can be read with the tensor's strides.
bool shows(const trace::Storage& storage, const at::Tensor& tensor) {
  const trace::Layout& held = storage.layout();
  return storage.value() && held.is_row_major() && held.elements() <= kMostElements &&
         held.type().dtype == dtype_of(tensor.scalar_type()) &&
         layout_of(tensor).bytes_needed() <= held.bytes_needed();
}

template <typename Element>
bool is_within(const trace::Layout& view, const trace::ValueRef& stored, const Limits& limits) {
  std::vector<Element> elements(stored->type.elements());
  trace::download(stored, elements.data());
  const ir::Shape& shape = view.type().shape;
  const std::int64_t width = shape.empty() ? 1 : shape.back();
  const std::int64_t step = shape.empty() ? 0 : view.strides().back();
  for (std::int64_t row = 0, rows = view.elements() / width; row < rows; ++row) {
    std::int64_t place = view.offset();
    for (std::int64_t dim = std::ssize(shape) - 2, rest = row; dim >= 0; rest /= shape[dim--])
      place += rest % shape[dim] * view.strides()[dim];
    double sum = 0;
    for (std::int64_t column = 0; column < width; ++column) {
      const auto each = static_cast<double>(elements[place + column * step]);
      const bool is_between = limits.lowest <= each && each <= limits.highest;
      if (!is_between || (limits.are_whole && each - std::trunc(each) != 0)) return false;
      sum += each;
    }
    if (limits.sum_to_one && std::abs(sum - 1) >= 1e-6) return false;
  }
  return true;
}

}  // namespace

bool are_within(const std::vector<std::pair<TensorAddress, Limits>>& pairs) {
  const auto is_fit = [](const auto& pair) {
    const at::Tensor tensor = tensor_at(pair.first);
    return is_small_and_plain(tensor) && tensor.dim() >= pair.second.least_rank;
  };
  if (!trace::is_live() || !std::ranges::all_of(pairs, is_fit)) return false;
  return locked([&] {
    std::vector<trace::ValueRef> values;
    std::vector<trace::Layout> views;
    for (const auto& [address, limits] : pairs) {
      const at::Tensor tensor = tensor_at(address);
      const trace::Storage& storage = storage_of(tensor.storage());
      if (!shows(storage, tensor)) return false;
      values.push_back(storage.value());
      views.push_back(layout_of(tensor));
    }
    std::ranges::for_each(values, trace::admit);
    trace::prepare_read(values);
    for (size_t i = 0; i < values.size(); ++i) {
      const auto test =
          values[i]->type.dtype == ir::DType::F32 ? is_within<float> : is_within<std::int64_t>;
      if (!test(views[i], values[i], pairs[i].second)) return false;
    }
    return true;
  });
}

}  // namespace wholeop::device

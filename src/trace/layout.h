// How a tensor lies in its storage. Every op asks that of its operands and results, so equal
// layouts share their sizes and strides, and are cheap to copy and compare. Making one needs the
// Lock.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "ops/layout.h"

namespace wholeop::trace {

class Layout {
 public:
  using Dims = std::span<const std::int64_t>;

  /// Of one float.
  Layout() : form_(std::shared_ptr<void>(), single()) {}
  /// The offset is in elements, as the strides are.
  Layout(ir::DType dtype, Dims shape, Dims strides, std::int64_t offset = 0);
  static Layout row_major(const ir::Type& type);
  static Layout flat(ir::DType dtype, std::int64_t elements) {
    return row_major({dtype, {elements}});
  }

  [[nodiscard]] const ir::Type& type() const { return form_->plain.type; }
  [[nodiscard]] const ir::Dims& strides() const { return form_->plain.strides; }
  [[nodiscard]] std::int64_t offset() const { return offset_; }
  [[nodiscard]] std::int64_t elements() const { return form_->elements; }
  /// Equal for two layouts only if all but their offsets are.
  [[nodiscard]] const void* identity() const { return form_.get(); }

  /// Whether both give the same element for every index.
  [[nodiscard]] bool matches(const Layout& other) const {
    return offset_ == other.offset_ &&
           (form_ == other.form_ || form_->plain.matches(other.form_->plain));
  }
  /// Whether it was made of just these.
  [[nodiscard]] bool is(ir::DType dtype, Dims shape, Dims strides, std::int64_t offset) const {
    return offset_ == offset && form_->is(dtype, shape, strides);
  }
  [[nodiscard]] bool is_row_major() const { return offset_ == 0 && form_->is_row_major; }
  /// Whether it holds each byte of a storage of that size exactly once.
  [[nodiscard]] bool covers(std::int64_t bytes) const {
    return offset_ == 0 && form_->is_dense && form_->bytes == bytes;
  }
  /// The size of the smallest storage that holds it.
  [[nodiscard]] std::int64_t bytes_needed() const {
    return form_->elements == 0 ? 0 : form_->bytes + offset_ * form_->width;
  }

 private:
  struct Form {
    explicit Form(ops::Layout given);

    [[nodiscard]] bool is(ir::DType dtype, Dims shape, Dims strides) const {
      if (plain.type.dtype != dtype || plain.type.shape.size() != shape.size()) return false;
      for (std::size_t i = 0; i < shape.size(); ++i) {
        if (plain.type.shape[i] != shape[i] || plain.strides[i] != strides[i]) return false;
      }
      return true;
    }

    /// At the offset 0.
    ops::Layout plain;
    std::int64_t elements;
    std::int64_t width;
    std::int64_t bytes;
    bool is_dense;
    bool is_row_major;
  };

  static const Form* single() {
    static const auto* const form = new Form({});
    return form;
  }

  std::shared_ptr<const Form> form_;
  std::int64_t offset_ = 0;
};

}  // namespace wholeop::trace

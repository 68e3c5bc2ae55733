// Reads and partial writes of a storage, through a layout other than its own.
#include <algorithm>
#include <numeric>
#include <optional>

#include "ops/catalogue.h"
#include "ops/layout.h"

namespace wholeop::ops {
namespace {

Value flatten(Value x) { return reshape(x, {x.elements()}); }

/// A flat value padded with zeros to whole rows of `width`.
Value in_rows(Value flat, std::int64_t width) {
  const std::int64_t rows = (flat.elements() + width - 1) / width;
  return reshape(pad(flat, 0, {0}, {rows * width - flat.elements()}, {0}), {rows, width});
}

/// The bytes of a flat value, read as another type.
Value reinterpret(Value flat, DType dtype) {
  const DType from = flat.dtype();
  ir::Builder& builder = *flat.builder;
  if (from == dtype) return flat;
  if (from == DType::Bool) return reinterpret(convert(flat, DType::U8), dtype);
  if (dtype == DType::Bool) return convert(reinterpret(flat, DType::U8), dtype);
  if (is_complex(from)) {
    const Value column = in_rows(flat, 1);
    return reinterpret(flatten(ir::concatenate({real(column), imag(column)}, 1)), dtype);
  }
  if (is_complex(dtype)) {
    const Value pairs = in_rows(reinterpret(flat, real_type(dtype)), 2);
    const auto part = [&](std::int64_t i) {
      return flatten(slice(pairs, {0, i}, {pairs.size(0), i + 1}, {1, 1}));
    };
    return complex(part(0), part(1));
  }
  Shape shape = flat.shape();
  if (byte_width(dtype) > byte_width(from)) {
    flat = in_rows(flat, byte_width(dtype) / byte_width(from));
    shape = {flat.size(0)};
  } else if (byte_width(dtype) < byte_width(from)) {
    shape.push_back(byte_width(from) / byte_width(dtype));
  }
  return flatten(builder.emit("bitcast_convert", {flat}, {dtype, shape}));
}

/// A view as a box: a strided slice of the storage, once that is given a suitable shape.
struct Box {
  Shape storage;
  Dims starts;
  Dims counts;
  Dims steps;

  [[nodiscard]] Dims limits() const {
    Dims ends = starts;
    for (size_t i = 0; i < ends.size(); ++i) ends[i] += (counts[i] - 1) * steps[i] + 1;
    return ends;
  }
};

class View {
 public:
  View(Context& op, const ir::Type& type) : layout_{type, integers(op, "strides"), 0} {
    const Value base = op.raw("base");
    base_order_ = memory_order(integers(op, "base_strides"));
    base_shape_ = ir::pick(base.shape(), base_order_);
    flat_ = reinterpret(flatten(transpose(base, base_order_)), type.dtype);
    if (op.has("offset")) move_to_offset(op);
    distinct_ = type.shape;
    for (size_t i = 0; i < distinct_.size(); ++i) {
      if (layout_.strides[i] == 0) distinct_[i] = 1;
    }
    order_ = memory_order(layout_.strides);
  }

  [[nodiscard]] Value read() const {
    const std::optional<Box> box = as_box();
    if (!box) return broadcast_to(gather(flat_, {0}, {places()}), layout_.type.shape);
    const Value cut = slice(reshape(flat_, box->storage), box->starts, box->limits(), box->steps);
    return broadcast_to(transpose(reshape(cut, ir::pick(distinct_, order_)), ir::inverse(order_)),
                        layout_.type.shape);
  }

  /// The storage after the write, in memory order.
  [[nodiscard]] Value write(Value update) const {
    const Value written = write_flat(update);
    if (!window_) return written;
    return dynamic_update_slice(window_->storage, narrow(flatten(written), 0, 0, window_->size),
                                {window_->start});
  }

  /// A storage in memory order, back in the logical shape of the base.
  [[nodiscard]] Value as_base(Value storage) const {
    return transpose(reshape(storage, base_shape_), ir::inverse(base_order_));
  }

 private:
  /// The part of the storage that the view spans, where its offset is known only at run time.
  struct Window {
    Value storage;
    Value start;
    std::int64_t size = 0;
  };

  void move_to_offset(Context& op) {
    if (const std::optional<double> fixed = op.fixed("offset")) {
      layout_.offset = static_cast<std::int64_t>(*fixed);
      return;
    }
    const Window window{flat_, op.raw("offset"),
                        layout_.bytes_needed() / byte_width(layout_.type.dtype)};
    // In whole rows the view is a box again.
    std::int64_t row = 1;
    for (std::int64_t dim = 0; dim < layout_.type.rank(); ++dim) {
      if (layout_.type.shape[dim] > 1) row = std::max(row, layout_.strides[dim]);
    }
    flat_ = flatten(in_rows(dynamic_slice(flat_, {window.start}, {window.size}), row));
    window_ = window;
  }

  [[nodiscard]] Value write_flat(Value update) const {
    const Dims origin(update.rank(), 0);
    update = slice(update, origin, distinct_, Dims(update.rank(), 1));
    const std::optional<Box> box = as_box();
    if (!box) return scatter(flat_, {0}, {places()}, update);

    const Value storage = reshape(flat_, box->storage);
    update = reshape(transpose(update, order_), box->counts);
    if (std::ranges::max(box->steps) == 1) return update_slice(storage, update, box->starts);
    Dims high = box->limits();
    Dims gaps = box->steps;
    for (size_t i = 0; i < high.size(); ++i) {
      high[i] = box->storage[i] - high[i];
      --gaps[i];
    }
    const Value written = constant(*update.builder, {DType::Bool, box->counts}, true);
    return select(pad(written, 0, box->starts, high, gaps), pad(update, 0, box->starts, high, gaps),
                  storage);
  }

  static Dims integers(Context& op, std::string_view name) {
    return op.attribute(name).as<ir::DenseArray>().values;
  }

  [[nodiscard]] std::optional<Box> as_box() const {
    // Dimensions that continue one another in memory count as one.
    Box box;
    Dims strides;
    for (const std::int64_t dim : order_) {
      const std::int64_t stride = layout_.strides[dim];
      if (distinct_[dim] == 1) continue;
      if (!strides.empty() && strides.back() == stride * distinct_[dim]) {
        box.counts.back() *= distinct_[dim];
        strides.back() = stride;
      } else {
        box.counts.push_back(distinct_[dim]);
        strides.push_back(stride);
      }
    }
    if (strides.empty()) return Box{flat_.shape(), {layout_.offset}, {1}, {1}};

    std::int64_t span = flat_.elements();
    for (size_t i = 0; i < strides.size(); ++i) {
      const std::int64_t unit = i + 1 == strides.size() ? 1 : std::gcd(span, strides[i]);
      box.storage.push_back(span / unit);
      box.starts.push_back(layout_.offset % span / unit);
      box.steps.push_back(strides[i] / unit);
      if (box.starts[i] + (box.counts[i] - 1) * box.steps[i] >= box.storage[i]) return std::nullopt;
      span = unit;
    }
    return box;
  }

  /// The place in the storage of each distinct element.
  [[nodiscard]] Value places() const {
    const ir::Type type{DType::I64, distinct_};
    Value total = constant(*flat_.builder, type, layout_.offset);
    for (std::int64_t dim = 0; dim < type.rank(); ++dim) {
      total = total + iota(*flat_.builder, type, dim) * scalar_like(total, layout_.strides[dim]);
    }
    return total;
  }

  Layout layout_;
  Dims base_order_;
  Shape base_shape_;
  Value flat_;
  std::optional<Window> window_;
  Shape distinct_;  ///< The view's shape with broadcast dimensions at size 1.
  Dims order_;
};

}  // namespace

WHOLEOP_PRIMITIVE(read_view, .signature = "(base, offset?){base_strides, strides} -> 1",
                  .range = moved_range) {
  return View(op, op.result()).read();
}

WHOLEOP_PRIMITIVE(conjugate_view, .signature = "(self){} -> 1") { return conj(op.raw("self")); }

// The result has the type of the base, or is flat if the update has another dtype.
WHOLEOP_PRIMITIVE(write_view, .signature = "(base, update, offset?){base_strides, strides} -> 1",
                  .range = moved_range) {
  const Value update = op.raw("update");
  const View view(op, update.type());
  const Value storage = view.write(update);
  return update.dtype() == op.raw("base").dtype() ? view.as_base(storage) : storage;
}

}  // namespace wholeop::ops

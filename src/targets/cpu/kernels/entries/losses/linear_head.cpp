#include "targets/cpu/kernels/entries/losses/linear_head.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <vector>

#include "targets/cpu/kernels/entries/sums.h"
#include "targets/cpu/kernels/matrix/zero_lines.h"
#include "targets/cpu/kernels/simd/math.h"

namespace wholeop::kernels::losses {
namespace {

/// A whole number of cache lines.
std::int64_t logits_stride(std::int64_t classes) { return round_up(classes, 64) + 32; }

void find_product(const Call& call, matrix::Product product) {
  product.may_round = call.may_round();
  if (!compute_without_zeros(call, product)) compute(call, product);
}

struct Layer {
  Layer(const Call& call, const std::string& prefix, float* memory)
      : input(matrix_of(call, prefix + "input")),
        weight(matrix_of(call, prefix + "weight")),
        bias(call.input(prefix + "bias")),
        width(call.integer(prefix + "width")),
        classes(call.integer("classes")),
        scale(real_or(call, prefix + "scale", 1)),
        softcap(real_or(call, prefix + "softcap", 0)),
        logits(memory, input.data.is_half) {}

  static matrix::Matrix matrix_of(const Call& call, const std::string& name) {
    const auto strides = call.integers(name + "_strides");
    return {call.input(name), strides[0], strides[1]};
  }
  static float real_or(const Call& call, const std::string& name, double absent) {
    return static_cast<float>(call.has(name) ? call.real(name) : absent);
  }

  void multiply(const Call& call, std::int64_t top, std::int64_t height) const {
    matrix::Product product{
        input.from(top, 0),    weight.transposed(), height, width, classes, logits,
        logits_stride(classes)};
    product.bias = bias;
    find_product(call, product);
  }

  [[nodiscard]] bool is_plain() const { return scale == 1 && softcap == 0; }
  [[nodiscard]] Output row(std::int64_t line) const {
    return logits + line * logits_stride(classes);
  }

  /// Scaled and capped. If that changes them, they are in `memory`.
  Input transformed(std::int64_t line, float* memory) const {
    if (is_plain()) return row(line);
    const float factor = softcap == 0 ? scale : scale / softcap;
    simd::for_each(0, classes, [&, given = row(line)](auto at) {
      const auto scaled = at.load(given) * factor;
      at.store(memory, softcap == 0 ? scaled : simd::tanh(scaled) * softcap);
    });
    return memory;
  }
  /// Puts the gradient of the products in their place.
  void take_back(std::int64_t line, const float* transformed, const float* gradient) const {
    const float inverse = softcap == 0 ? 0 : 1 / softcap;
    simd::for_each(0, classes, [&, result = row(line)](auto at) {
      const auto squashed = at.load(transformed) * inverse;
      const auto slope = at.load(gradient) * scale;
      at.store(result, softcap == 0 ? slope : slope * (1.0F - squashed * squashed));
    });
  }

  matrix::Matrix input;
  matrix::Matrix weight;
  Input bias;
  std::int64_t width;
  std::int64_t classes;
  float scale;
  /// Zero if there is none.
  float softcap;
  /// They have the input's type.
  Output logits;
};

/// Adds the rows of a chunk to `sums`.
void add_columns(const Call& call, const Layer& layer, std::int64_t rows, float* sums) {
  call.parallel_for(layer.classes, 1024, [&](auto begin, auto end) {
    for (std::int64_t row = 0; row < rows; ++row) {
      const Input values = layer.row(row);
      simd::for_each(begin, end, [=](auto at) { at.store(sums, at.load(sums) + at.load(values)); });
    }
  });
}

/// A small result of many classes is summed from slices of those. Threads that shared it by rows
/// would each read the whole weight.
void find_input_gradient(const Call& call, const Layer& layer, std::int64_t height, Output result) {
  constexpr std::int64_t kSlices = 8;
  constexpr std::int64_t kLargestResult = 1U << 18U;
  constexpr std::int64_t kFewestClasses = 4096;
  const matrix::Matrix gradient{layer.logits, logits_stride(layer.classes), 1};
  const std::int64_t size = height * layer.width;
  if (size > kLargestResult || layer.classes < kFewestClasses)
    return find_product(
        call, matrix::Product{gradient, layer.weight, height, layer.classes, layer.width, result});
  const std::int64_t depth = layer.classes / kSlices / 32 * 32;
  const Buffer parts(kSlices * size);
  matrix::Product slices{gradient, layer.weight, height, depth, layer.width, parts.data()};
  slices.batches = kSlices;
  slices.left_batch_stride = depth;
  slices.right_batch_stride = depth * layer.weight.row_stride;
  find_product(call, slices);
  if (const std::int64_t done = kSlices * depth; done < layer.classes) {
    find_product(
        call, matrix::Product{gradient.from(0, done), layer.weight.from(done, 0), height,
                              layer.classes - done, layer.width, parts.data(), layer.width, true});
  }
  add_rows(call, parts.data(), kSlices, size, result);
}

/// Infinite or NaN if an element is.
float length_of(const Call& call, const matrix::Matrix& matrix, std::int64_t rows,
                std::int64_t width) {
  if (matrix.column_stride != 1) return length_of(call, matrix.transposed(), width, rows);
  const std::int64_t grain = 4 * grain_for(width);
  std::vector<float> squares(divide_up(rows, grain));
  call.parallel_for(rows, grain, [&](auto begin, auto end) {
    for (auto row = begin; row < end; ++row) {
      squares[begin / grain] +=
          simd::reduce<simd::Sum>(0, width, [values = matrix.from(row, 0).data](auto at) {
            return at.load(values) * at.load(values);
          });
    }
  });
  return std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0F));
}

/// The rows to compute, or none if that is all of them.
std::vector<std::int64_t> busy_rows(const Call& call, const Layer& layer, std::int64_t rows,
                                    const std::function<bool(std::int64_t)>& is_idle) {
  // Making sure that the logits are finite takes as long as a dozen rows do.
  constexpr std::int64_t kFewestIdle = 32;
  constexpr float kNearOverflow = 1e30F;
  std::vector<std::int64_t> busy;
  if (!is_idle || layer.input.column_stride != 1 || layer.input.row_stride == 1) return busy;
  for (std::int64_t row = 0; row < rows; ++row) {
    if (!is_idle(row)) busy.push_back(row);
  }
  if (busy.empty()) busy.push_back(0);
  if (rows - std::ssize(busy) < kFewestIdle) return {};
  const float bound = length_of(call, layer.input, rows, layer.width) *
                          length_of(call, layer.weight, layer.classes, layer.width) +
                      (layer.bias ? length_of(call, {layer.bias, 0, 1}, 1, layer.classes) : 0);
  if (!std::isless(bound * std::max(std::abs(layer.scale), 1.0F), kNearOverflow)) return {};
  return busy;
}

}  // namespace

HeadSizes plan_layer(Plan& plan, const std::string& prefix) {
  const ir::Shape input = plan.next_operand().shape;
  const ir::Shape weight = plan.next_operand(1).shape;
  require(input.size() == 2 && weight.size() == 2, "the input and the weight must be matrices");
  plan.strided_floats(prefix + "input", input, matrix::has_unit_stride);
  plan.strided_floats(prefix + "weight", {weight[0], input[1]}, matrix::has_unit_stride);
  plan.optional_floats(prefix + "bias", {weight[0]});
  plan.set(prefix + "width", input[1]);
  for (const std::string& name : {prefix + "scale", prefix + "softcap"}) {
    const ir::Attribute* const given = ir::find(plan.signature().attributes, name);
    if (given == nullptr) continue;
    require(static_cast<float>(given->number()) != 0, "a scale or a cap is zero");
    plan.set(name, given->number());
  }
  return {input[0], input[1], weight[0]};
}

void plan_head(Plan& plan, const HeadSizes& sizes, std::int64_t layers) {
  const auto [rows, width, classes] = sizes;
  plan.optional_float_result("grad_input", {rows, width});
  const bool needs_sums = plan.gives("grad_weight") && plan.next_result().dtype != ir::DType::F32;
  plan.optional_float_result("grad_weight", {classes, width});
  plan.optional_float_result("grad_bias", {classes});

  // Each chunk reads the weight twice and adds to its gradient once, so a chunk needs enough rows
  // to hide that. Without that gradient, as much memory holds more rows.
  constexpr std::int64_t kMostLogits = 1U << 24U;
  constexpr std::int64_t kFewestRows = 128;
  const std::int64_t more = plan.gives("grad_weight") ? 0 : std::min(width, kFewestRows) / layers;
  const std::int64_t most =
      std::clamp<std::int64_t>(kMostLogits / classes, kFewestRows + more, 1024);
  const std::int64_t chunks =
      std::max<std::int64_t>(divide_up(rows, most), rows > kFewestRows ? 2 : 1);
  const std::int64_t chunk = std::min(rows, round_up(divide_up(rows, chunks), 32));
  const std::int64_t floats = chunk * logits_stride(classes);
  const std::int64_t logits =
      floats / (plan.signature().operands[0].dtype == ir::DType::F32 ? 1 : 2);
  plan.set("rows", rows);
  plan.set("classes", classes);
  plan.set("chunk", chunk);
  // The weight's sums come after the logits, and a teacher's logits last.
  const std::int64_t own = logits + (needs_sums ? classes * width : 0);
  plan.set("logits_size", logits);
  if (layers > 1) plan.set("teacher_place", own);
  plan.reserve_scratch(own + (layers - 1) * floats);
}

void run_head(const Call& call, const RowLoss& loss,
              const std::function<bool(std::int64_t)>& is_idle) {
  Layer layer(call, "", call.scratch());
  const std::int64_t all_rows = call.integer("rows");
  const std::vector<std::int64_t> busy = busy_rows(call, layer, all_rows, is_idle);
  const std::int64_t rows = busy.empty() ? all_rows : std::ssize(busy);
  const std::int64_t most = call.integer("chunk");
  const std::int64_t chunk = std::min(most, round_up(divide_up(rows, divide_up(rows, most)), 32));
  if (!busy.empty()) layer.input.places = busy.data();
  std::optional<Layer> teacher;
  if (call.has("teacher_place"))
    teacher.emplace(call, "teacher_", call.scratch() + call.integer("teacher_place"));
  const std::int64_t classes = layer.classes;
  const std::int64_t width = layer.width;
  const Output input_gradient = call.output("grad_input");
  const Output weight_gradient = call.output("grad_weight");
  const Output bias_gradient = call.output("grad_bias");
  const bool differentiates = input_gradient || weight_gradient || bias_gradient;
  const auto on_rows = [&](std::int64_t top, std::int64_t begin, std::int64_t end) {
    const bool is_plain = layer.is_plain() && (!teacher || teacher->is_plain());
    const std::int64_t size = is_plain ? 0 : classes;
    const Buffer memory(3 * size);
    float* const slopes = memory.data() + size;
    for (std::int64_t line = begin; line < end; ++line) {
      const Output gradient = layer.is_plain() ? layer.row(line) : slopes;
      loss(busy.empty() ? top + line : busy[top + line], layer.transformed(line, memory.data()),
           teacher ? teacher->transformed(line, slopes + size) : Input(),
           differentiates ? gradient : Output());
      if (differentiates && !layer.is_plain()) layer.take_back(line, memory.data(), slopes);
    }
  };

  const matrix::Matrix gradient{layer.logits, logits_stride(classes), 1};
  const Output weight_sums =
      weight_gradient.is_half ? call.scratch() + call.integer("logits_size") : weight_gradient;
  std::vector<float> bias_sums(bias_gradient ? classes : 0);
  for (std::int64_t top = 0; top < rows; top += chunk) {
    const std::int64_t height = std::min(chunk, rows - top);
    layer.multiply(call, top, height);
    if (teacher) teacher->multiply(call, top, height);
    call.parallel_for(height, grain_for(classes + 64),
                      [&](auto begin, auto end) { on_rows(top, begin, end); });
    if (input_gradient) find_input_gradient(call, layer, height, input_gradient + top * width);
    if (bias_gradient) add_columns(call, layer, height, bias_sums.data());
    if (!weight_gradient) continue;
    matrix::Product backward{gradient.transposed(),
                             layer.input.from(top, 0),
                             classes,
                             height,
                             width,
                             weight_sums,
                             width,
                             top > 0};
    if (weight_gradient.is_half && top + height == rows) {
      backward.finish = [=](const matrix::Segment& part) {
        simd::copy(part.sums, part.count, weight_gradient + (part.row * width + part.column));
      };
    }
    find_product(call, backward);
  }
  // The input's gradient has the busy rows at its top. From the last on, each moves to its place.
  for (auto row = all_rows - 1, line = rows - 1; input_gradient && row > line; --row) {
    const Output target = input_gradient + row * width;
    line >= 0 && busy[line] == row ? simd::copy(input_gradient + line-- * width, width, target)
                                   : simd::fill(target, width, 0);
  }
  if (bias_gradient) simd::copy(bias_sums.data(), classes, bias_gradient);
}

}  // namespace wholeop::kernels::losses

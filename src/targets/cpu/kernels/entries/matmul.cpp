// mm, bmm, addmm and baddbmm, in any layout. A bias, a following sum and a following activation are
// applied while the product is still in the cache.

#include <algorithm>
#include <functional>

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/matrix/dots.h"
#include "targets/cpu/kernels/matrix/product.h"
#include "targets/cpu/kernels/matrix/thin.h"
#include "targets/cpu/kernels/matrix/zero_lines.h"
#include "targets/cpu/kernels/simd/activations.h"
#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels {
namespace {

enum class Activation : std::uint8_t { None, ExactGelu, TanhGelu, Silu, Relu };

Activation activation_of(const ir::Signature& signature) {
  if (!signature.activation) return Activation::None;
  const auto& [name, attributes] = *signature.activation;
  if (name == "silu") return Activation::Silu;
  if (name == "relu") return Activation::Relu;
  if (name != "gelu") return Activation::None;
  const auto& mode = ir::get(attributes.as<ir::Attributes>(), "approximate").as<std::string>();
  if (mode == "tanh") return Activation::TanhGelu;
  return mode == "none" ? Activation::ExactGelu : Activation::None;
}

/// Such a product reads its large operand once, and copying that first would double the time.
bool is_thin(std::int64_t rows, std::int64_t depth, std::int64_t columns) {
  return std::min(rows, columns) <= matrix::kMostThinRows &&
         std::max(rows, columns) * depth >= (1U << 16U);
}

/// With less depth, summing the lanes of each result takes longer than multiplying.
bool is_deep(std::int64_t depth, std::int64_t columns) { return depth >= 8 * columns; }

template <bool HasBias>
void plan_product(Plan& plan) {
  const ir::Shape shape = plan.next_result().shape;
  const ir::Shape left = plan.next_operand(HasBias ? 1 : 0).shape;
  const ir::Shape right = plan.next_operand(HasBias ? 2 : 1).shape;
  require((shape.size() == 2 || shape.size() == 3) && left.size() == shape.size() &&
              right.size() == shape.size(),
          "the operands must be matrices, or batches of them");
  const std::int64_t batches = shape.size() == 3 ? shape[0] : 1;
  const std::int64_t rows = shape[shape.size() - 2];
  const std::int64_t depth = left.back();
  const std::int64_t columns = shape.back();

  if (plan.next_result().dtype == ir::DType::F32) {
    require(!is_thin(rows, depth, columns) || columns > matrix::kMostThinRows ||
                is_deep(depth, columns),
            "XLA is faster with up to 16 columns, many rows and little depth");
    require(ir::element_count(shape) > 4096 / depth, "XLA is faster up to 4,096 multiplications");
  }

  if (HasBias) {
    plan.strided_floats("bias", {batches, rows, columns},
                        [](const ir::Dims& strides) { return strides[2] <= 1; });
    for (const char* name : {"alpha", "beta"}) {
      require(plan.attribute(name).as_if<ir::List>() == nullptr, "a factor is complex");
      plan.set(name, plan.attribute(name).number());
    }
    require(static_cast<float>(plan.attribute("alpha").number()) != 0,
            "with an alpha of 0 the product may not count");
  }
  plan.strided_floats("left", {batches, rows, depth}, matrix::has_unit_stride);
  plan.strided_floats("right", {batches, depth, columns}, matrix::has_unit_stride);
  plan.float_result("product", shape);
  plan.set("sizes", ir::dense_array({batches, rows, depth, columns}));

  const Activation activation = activation_of(plan.signature());
  plan.set("activation", static_cast<std::int64_t>(activation));
  if (activation != Activation::None) plan.take_activation();
  plan.take_addend();
  // The interpreter asks for it in place of a cast that follows.
  if (ir::find(plan.signature().attributes, "rounds_to_bfloat16") != nullptr)
    plan.set("rounds", true);
}

void activate(Activation activation, Input input, std::int64_t count, Output output) {
  const auto with = [=](auto function) {
    simd::for_each(0, count, [=](auto at) { at.store(output, function.value(at.load(input))); });
  };
  if (activation == Activation::ExactGelu) with(simd::ExactGelu{});
  if (activation == Activation::TanhGelu) with(simd::TanhGelu{});
  if (activation == Activation::Silu) with(simd::Silu{});
  if (activation == Activation::Relu) with(simd::Relu{});
}

/// Whether so few rows, or columns, are best multiplied by the other operand where it lies.
bool is_streamed(const matrix::Product& product, std::int64_t few, std::int64_t many) {
  if (few <= 4) return many * product.depth >= (1U << 13U);
  // With more, arithmetic counts too, and compute_thin has none but float32's.
  const bool adds_rows = few == product.rows && product.right.column_stride == 1;
  return product.unit() == matrix::Unit::Float32 &&
         few <= (adds_rows ? 12 : matrix::kMostThinRows) && is_thin(few, product.depth, many);
}

void multiply(const Call& call) {
  const auto sizes = call.integers("sizes");
  const auto left = call.integers("left_strides");
  const auto right = call.integers("right_strides");
  matrix::Product product{.left = {call.input("left"), left[1], left[2]},
                          .right = {call.input("right"), right[1], right[2]},
                          .rows = sizes[1],
                          .depth = sizes[2],
                          .columns = sizes[3],
                          .result = call.output("product"),
                          .batches = sizes[0],
                          .left_batch_stride = left[0],
                          .right_batch_stride = right[0],
                          .may_round = call.may_round()};

  const Input given = call.input("bias");
  const auto alpha = static_cast<float>(given ? call.real("alpha") : 1);
  const auto beta = static_cast<float>(given ? call.real("beta") : 0);
  // A beta of 0 ignores the bias, even where that is NaN.
  const Input biases = beta != 0 ? given : Input();
  const auto strides = given ? call.integers("bias_strides") : left;
  // The product adds the usual terms itself, at almost no cost.
  const bool is_usual =
      !given || (alpha == 1 && beta == 1 && strides[2] == 1 && (strides[0] == 0 || sizes[0] == 1) &&
                 (strides[1] == 0 || sizes[1] == 1));
  const Input addends = call.input("addend");
  if (is_usual) {
    product.bias = biases;
    product.addend = addends;
  }
  const Output activated = call.output("activated");
  const auto activation = static_cast<Activation>(call.integer("activation"));
  const bool rounds = call.has("rounds");
  const auto finish = [=](const matrix::Segment& segment) {
    const std::int64_t place = (segment.batch * sizes[1] + segment.row) * sizes[3] + segment.column;
    const Input bias = biases + (segment.batch * strides[0] + segment.row * strides[1] +
                                 segment.column * strides[2]);
    const Input addend = addends + place;
    const bool is_one_bias = strides[2] == 0;
    if (!is_usual) {
      simd::for_each(0, segment.count, [=](auto at) {
        auto value = at.load(segment.sums) * alpha;
        if (bias) value = value + (is_one_bias ? bias[0] : at.load(bias)) * beta;
        if (addend) value = value + at.load(addend);
        at.store(segment.target, value);
      });
    } else if (rounds) {
      simd::for_each(0, segment.count, [=](auto at) {
        at.store(segment.target, simd::rounded_to_half(at.load(segment.sums)));
      });
    } else if (segment.sums != segment.target.data) {
      simd::copy(segment.sums, segment.count, segment.target);
    }
    activate(activation, segment.target, segment.count, activated + place);
  };
  if (!is_usual || activated || rounds) product.finish = std::cref(finish);
  if (compute_as_dots(product)) return;
  if (is_streamed(product, product.rows, product.columns) && product.rows <= product.columns)
    return compute_thin(call, product);
  if (is_streamed(product, product.columns, product.rows) && product.holds_sums() && !rounds &&
      is_deep(product.depth, product.columns))
    return compute_narrow(call, product);
  if (!compute_without_zeros(call, product)) compute(call, product);
}

const Registration kPlain("mm", {.version = 0, .plan = plan_product<false>, .run = multiply});
const Registration kBiased("addmm", {.version = 1, .plan = plan_product<true>, .run = multiply});
const Registration kBatched("baddbmm", {.version = 1, .plan = plan_product<true>, .run = multiply});

}  // namespace
}  // namespace wholeop::kernels

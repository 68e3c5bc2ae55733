// Muon's update of one matrix, in place. Its Newton-Schulz steps are in bfloat16.

#include "targets/cpu/kernels/entries/optimizers/updates.h"
#include "targets/cpu/kernels/matrix/product.h"

namespace wholeop::kernels::optimizers {
namespace {

using matrix::Matrix;

void plan_muon(Plan& plan) {
  const ir::Shape shape = plan.floats("param");
  require(shape.size() == 2, "the parameter must be a matrix");
  for (const char* name : {"grad", "momentum_buffer"}) plan.floats(name, shape);
  for (const char* name : {"lr", "weight_decay", "momentum", "one_minus_momentum"})
    plan.operand(name, {ir::DType::F32, {}});
  for (const char* name : {"param", "momentum_buffer"}) plan_overwrite(plan, name, shape);
  const auto& factors = plan.attribute("ns_coefficients").as<ir::List>();
  plan.set("a", factors.at(0).number());
  plan.set("b", factors.at(1).number());
  plan.set("c", factors.at(2).number());
  for (const char* name : {"nesterov", "ns_steps", "eps", "lr_scale"}) plan.pass(name);
  plan.set("shape", ir::dense_array(shape));
  // Two matrices of that shape, and two squares, all in bfloat16.
  const std::int64_t side = std::ranges::min(shape);
  plan.reserve_scratch(ir::element_count(shape) + side * side);
}

/// `result = beta * addend + alpha * product`, where the addend lies as the result does.
void add_product(const Call& call, matrix::Product product, Input addend, float beta, float alpha) {
  product.finish = [=, width = product.columns](const matrix::Segment& part) {
    simd::for_each(0, part.count, [&](auto at) {
      at.store(part.target, at.load(addend + (part.row * width + part.column)) * beta +
                                at.load(part.sums) * alpha);
    });
  };
  compute(call, product);
}

/// `x` and `spare` are rows x columns, and `squares` has room for two of the shorter side. Gives
/// the one that holds the result.
Output orthogonalized(const Call& call, Output x, Output spare, Output squares) {
  const std::int64_t rows = call.integers("shape")[0];
  const std::int64_t columns = call.integers("shape")[1];
  const bool is_tall = rows > columns;
  const std::int64_t side = std::min(rows, columns);
  const Matrix gram{squares, side, 1};
  const Output update = squares + side * side;
  const auto factor = [&](const char* name) { return static_cast<float>(call.real(name)); };
  for (std::int64_t step = 0; step < call.integer("ns_steps"); ++step) {
    const Matrix given{x, columns, 1};
    const Matrix wide = is_tall ? given.transposed() : given;
    compute(call,
            matrix::Product{wide, wide.transposed(), side, std::max(rows, columns), side, squares});
    add_product(call, {gram, gram, side, side, side, update}, squares, factor("b"), factor("c"));
    // The update is symmetric, so it serves on either side.
    const Matrix square{update, side, 1};
    add_product(call,
                {is_tall ? given : square, is_tall ? square : given, rows, side, columns, spare}, x,
                factor("a"), 1);
    std::swap(x, spare);
  }
  return x;
}

void muon(const Call& call) {
  const std::int64_t count = call.integers("shape")[0] * call.integers("shape")[1];
  const Input gradients = call.input("grad");
  const Output buffers = call.output("momentum_buffer");
  const Output parameters = call.output("param");
  const Output x{call.scratch(), /*is_half=*/true};
  const auto share = static_cast<float>(scalar(call, "one_minus_momentum"));
  const auto momentum = static_cast<float>(scalar(call, "momentum"));
  const bool is_nesterov = call.flag("nesterov");
  const double squares = parallel_sum(call, count, kGrain, [&](auto begin, auto end) {
    return sum_of_squares(begin, end, [&](auto at) {
      const auto gradient = at.load(gradients);
      at.store(buffers, lerp(at.load(buffers), gradient, share));
      at.store(x, is_nesterov ? lerp(gradient, at.load(buffers), momentum) : at.load(buffers));
      return at.load(x);
    });
  });
  const float norm =
      rounded_if(true, static_cast<float>(std::max(std::sqrt(squares), call.real("eps"))));
  call.parallel_for(count, kGrain, [=](auto begin, auto end) {
    simd::for_each(begin, end, [=](auto at) { at.store(x, at.load(x) / norm); });
  });

  const Input update = orthogonalized(call, x, x + count, x + 2 * count);
  const auto decay = static_cast<float>(1 - scalar(call, "lr") * scalar(call, "weight_decay"));
  const auto rate = static_cast<float>(scalar(call, "lr") * call.real("lr_scale"));
  call.parallel_for(count, kGrain, [=](auto begin, auto end) {
    simd::for_each(begin, end, [=](auto at) {
      at.store(parameters, multiply_add(at.load(update), -rate, at.load(parameters) * decay));
    });
  });
}

const Registration kMuon("muon", {.version = 1, .plan = plan_muon, .run = muon});

}  // namespace
}  // namespace wholeop::kernels::optimizers

// Adafactor's update of one parameter, in place. That takes a pass for the statistics, one for the
// size of the update, and one to apply it.

#include <algorithm>

#include "targets/cpu/kernels/entries/optimizers/updates.h"

namespace wholeop::kernels::optimizers {
namespace {

void plan_adafactor(Plan& plan) {
  const ir::Shape shape = plan.floats("param");
  plan.floats("grad", shape);
  const bool is_factored = shape.size() > 1;
  std::vector<std::pair<const char*, ir::Shape>> state{{"variance", shape}};
  if (is_factored) {
    state = {{"row_var", shape}, {"col_var", shape}};
    state[0].second.back() = state[1].second[shape.size() - 2] = 1;
  }
  for (const auto& [name, own] : state) plan.floats(name, own);
  for (const char* name : {"lr", "weight_decay", "step"}) plan.operand(name, {ir::DType::F32, {}});
  plan_overwrite(plan, "param", shape);
  for (const auto& [name, own] : state) plan_overwrite(plan, name, own);
  const std::int64_t rows = is_factored ? shape[shape.size() - 2] : 1;
  const std::int64_t columns = shape.empty() ? 1 : shape.back();
  plan.set("sizes", ir::dense_array({ir::element_count(shape) / rows / columns, rows, columns}));
  for (const char* name : {"beta2_decay", "eps1", "eps2", "d", "maximize"}) plan.pass(name);
}

/// A parameter is a stack of matrices. One that is not factored is a single row, whose columns'
/// statistics are its variance.
class Adafactor {
 public:
  explicit Adafactor(const Call& call)
      : call_(call),
        matrices_(call.integers("sizes")[0]),
        rows_(call.integers("sizes")[1]),
        columns_(call.integers("sizes")[2]),
        epsilon_(static_cast<float>(call.real("eps1"))),
        share_(static_cast<float>(std::pow(scalar(call, "step"), call.real("beta2_decay")))),
        gradients_(call.input("grad")),
        of_rows_(call.output("row_var")),
        of_columns_(of_rows_ ? call.output("col_var") : call.output("variance")),
        means_(matrices_, 1) {}

  void run() {
    const Output parameters = call_.output("param");
    const std::int64_t count = matrices_ * rows_ * columns_;
    // As Python's max, which takes NaN for less.
    const auto size_or = [&](double floor, double squares, double divisor) {
      return std::max(floor, std::sqrt(squares / static_cast<double>(count)) / divisor);
    };
    const double size = size_or(call_.real("eps2"), sum_of_squares(call_, parameters, count), 1);
    follow_columns();
    if (of_rows_) follow_rows();
    const double squares = sum_over_rows(
        [&](std::int64_t row) { return sum_of_squares(0, columns_, update_of(row)); });
    const double lr = scalar(call_, "lr");
    const auto rate = static_cast<float>((call_.flag("maximize") ? size : -size) *
                                         std::min(lr, 1 / std::sqrt(scalar(call_, "step"))) /
                                         size_or(1, squares, call_.real("d")));
    const auto decay = static_cast<float>(1 - lr * scalar(call_, "weight_decay"));
    call_.parallel_for(matrices_ * rows_, grain(), [&](auto begin, auto end) {
      for (auto row = begin; row < end; ++row) {
        const Output own = parameters + row * columns_;
        simd::for_each(0, columns_, [&, update = update_of(row)](auto at) {
          at.store(own, multiply_add(update(at), rate, at.load(own) * decay));
        });
      }
    });
  }

 private:
  struct Update {
    auto operator()(const auto& at) const {
      return at.load(gradients) / sqrt(larger(floor, at.load(of_columns) * of_row));
    }

    Input gradients;
    Input of_columns;
    float of_row;
    float floor;
  };

  [[nodiscard]] Update update_of(std::int64_t row) const {
    return {gradients_ + row * columns_, of_columns_ + row / rows_ * columns_,
            of_rows_ ? of_rows_[row] / means_[row / rows_] : 1, epsilon_ * epsilon_};
  }

  [[nodiscard]] std::int64_t grain() const { return 8 * grain_for(columns_); }

  [[nodiscard]] double sum_over_rows(const auto& term) const {
    return parallel_sum(call_, matrices_ * rows_, grain(), [&](auto begin, auto end) {
      double total = 0;
      for (auto row = begin; row < end; ++row) total += term(row);
      return total;
    });
  }

  void follow_columns() const {
    constexpr std::int64_t kWidth = 256;
    constexpr std::int64_t kPiece = 256;
    const std::int64_t tiles = divide_up(columns_, kWidth);
    call_.parallel_for(matrices_ * tiles, grain_for(rows_ * kWidth), [&](auto begin, auto end) {
      for (auto task = begin; task < end; ++task) {
        const std::int64_t first = task % tiles * kWidth;
        const std::int64_t width = std::min(kWidth, columns_ - first);
        const Input matrix = gradients_ + (task / tiles * rows_ * columns_ + first);
        std::array<float, kWidth> totals{};
        for (std::int64_t top = 0; top < rows_; top += kPiece) {
          simd::for_each(0, width, [&](auto at) {
            typename decltype(at)::Value total = 0.0F;
            for (std::int64_t row = top; row < std::min(rows_, top + kPiece); ++row) {
              const auto gradient = at.load(matrix + row * columns_);
              total = multiply_add(gradient, gradient, total);
            }
            at.store(totals.data(), at.load(totals.data()) + total);
          });
        }
        const Output own = of_columns_ + (task / tiles * columns_ + first);
        simd::for_each(0, width, [&](auto at) {
          at.store(own,
                   lerp(at.load(own), at.load(totals.data()) / static_cast<float>(rows_), share_));
        });
      }
    });
  }

  void follow_rows() {
    call_.parallel_for(matrices_ * rows_, grain(), [&](auto begin, auto end) {
      for (auto row = begin; row < end; ++row) {
        const double squares = sum_of_squares(
            0, columns_, [&](auto at) { return at.load(gradients_ + row * columns_); });
        const auto mean = static_cast<float>(squares / static_cast<double>(columns_));
        simd::for_each(row, row + 1, [&](auto at) {
          at.store(of_rows_, lerp(at.load(of_rows_), typename decltype(at)::Value(mean), share_));
        });
      }
    });
    for (std::int64_t matrix = 0; matrix < matrices_; ++matrix) {
      double total = 0;
      for (std::int64_t row = 0; row < rows_; ++row) total += of_rows_[matrix * rows_ + row];
      means_[matrix] = std::max(static_cast<float>(total / static_cast<double>(rows_)), epsilon_);
    }
  }

  const Call& call_;
  std::int64_t matrices_;
  std::int64_t rows_;
  std::int64_t columns_;
  float epsilon_;
  float share_;
  Input gradients_;
  Output of_rows_;
  Output of_columns_;
  /// Of each matrix's rows' statistics.
  std::vector<float> means_;
};

const Registration kAdafactor("adafactor",
                              {.version = 1, .plan = plan_adafactor, .run = [](const Call& call) {
                                 Adafactor(call).run();
                               }});

}  // namespace
}  // namespace wholeop::kernels::optimizers

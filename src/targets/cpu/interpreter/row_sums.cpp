// The gradient of `table[indices]`. ATen's threads would add in another order each time, and on one
// thread it goes element by element.
#include <cstdint>
#include <span>
#include <utility>

#include "ops/catalogue.h"
#include "targets/cpu/interpreter/step.h"

namespace wholeop::interpreter {

Step row_sums_step(const ops::Call& call) {
  if (call.entry->name != "index_put" || !ir::get(call.attributes, "accumulate").as<bool>() ||
      call.operands.size() != 3 || call.operands[1].position != 0)
    return {};
  const ir::Type& table = call.operands[0].type;
  const ir::Type& indices = call.operands[1].type;
  const ir::Type& values = call.operands[2].type;
  ir::Type rows{ir::DType::F32, indices.shape};
  if (table.dtype != rows.dtype || table.elements() == 0 || indices.dtype != ir::DType::I64)
    return {};
  rows.shape.insert(rows.shape.end(), table.shape.begin() + 1, table.shape.end());
  if (values != rows) return {};
  const auto run = [&table, &indices, &values](Arrays& operands, Arrays& results, const Wishes&) {
    make_writable(operands[0], table);
    arrange(operands[1], indices);
    arrange(operands[2], values);
    const std::int64_t height = table.shape[0];
    const std::int64_t width = table.elements() / height;
    const float* next = operands[2].as<float>();
    for (const std::int64_t index : std::span(operands[1].as<std::int64_t>(), indices.elements())) {
      float* const row = operands[0].as<float>() + (index < 0 ? index + height : index) * width;
      for (float& each : std::span(row, width)) each += *next++;
    }
    results.push_back(std::move(operands[0]));
  };
  return {.run = run, .kind = Step::Kind::Aten};
}

}  // namespace wholeop::interpreter

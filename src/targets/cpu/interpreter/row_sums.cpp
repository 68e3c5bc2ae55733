// Adds rows to the rows of a table that an index names, as message passing on a graph does, and as
// the gradient of a lookup does. ATen sorts the index first, or else adds in another order each
// time. Here each thread owns some of the table's rows, and adds to them in the index's order.
#include "targets/cpu/interpreter/row_sums.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include "ops/catalogue.h"
#include "targets/cpu/interpreter/pairs.h"
#include "targets/cpu/kernels/loops.h"
#include "targets/cpu/kernels/variants.h"

namespace wholeop::interpreter {
namespace {

/// A call that picks whole rows of its first operand, or adds its third to them. Its second is the
/// index.
struct Lookup {
  const ops::Call* call;
  std::int64_t height;
  std::int64_t width;
  std::int64_t count;
  /// The index has an entry for each element, and may turn out to repeat it along each row.
  bool is_spread;
};

std::optional<Lookup> lookup_of(const ops::Call& call, const ir::Type& rows, bool is_spread) {
  const ir::Type& table = call.operands[0].type;
  const ir::Type& index = call.operands[1].type;
  if (table.dtype != ir::DType::F32 || rows.dtype != table.dtype || index.dtype != ir::DType::I64 ||
      table.rank() == 0 || table.elements() == 0 || rows.elements() == 0)
    return std::nullopt;
  const std::int64_t width = table.elements() / table.shape[0];
  const std::int64_t count = rows.elements() / width;
  ir::Shape shape = table.shape;
  shape[0] = count;
  if (is_spread ? index.shape != shape || rows.shape != shape
                : index.elements() * width != rows.elements())
    return std::nullopt;
  return Lookup{&call, table.shape[0], width, count, is_spread};
}

bool is_along_rows(const ops::Call& call) {
  const std::int64_t dim = ir::get(call.attributes, "dim").as<std::int64_t>();
  return dim == 0 || dim == -call.operands[0].type.rank();
}

bool has_one_index(const ops::Call& call, std::size_t operands) {
  return call.operands.size() == operands && call.operands[1].position == 0;
}

std::optional<Lookup> picking_of(const ops::Call& call) {
  const std::string& name = call.entry->name;
  const bool fits = name == "index"
                        ? has_one_index(call, 2)
                        : (name == "index_select" || name == "gather") && is_along_rows(call);
  return fits ? lookup_of(call, call.result(), name == "gather") : std::nullopt;
}

std::optional<Lookup> adding_of(const ops::Call& call) {
  const std::string& name = call.entry->name;
  const bool fits =
      (name == "index_put" && has_one_index(call, 3) && has_factors_of_one(call, {"accumulate"})) ||
      (name == "index_add" && is_along_rows(call) && has_factors_of_one(call, {"alpha"})) ||
      (name == "scatter_add" && is_along_rows(call));
  return fits ? lookup_of(call, call.operands[2].type, name == "scatter_add") : std::nullopt;
}

/// Without their table. Absent if the index differs within a row.
std::optional<Rows> rows_in(Array& index, const Lookup& lookup) {
  const ir::Type& type = lookup.call->operands[1].type;
  Rows rows{.height = lookup.height};
  if (lookup.is_spread) {
    const Strides strides = strides_of(index, type.shape);
    for (std::int64_t dim = 1; dim < type.rank(); ++dim) {
      if (type.shape[dim] > 1 && strides[dim] != 0) return std::nullopt;
    }
    rows.step = strides[0];
  } else {
    arrange(index, type);
  }
  rows.index = index.as<std::int64_t>();
  return rows;
}

/// Of the target's rows from `top` to before `bottom`.
void add_some(const Rows sources, const Rows targets, std::int64_t turns, std::int64_t width,
              std::int64_t top, std::int64_t bottom) {
  constexpr std::int64_t kBatch = 512;
  std::array<kernels::Addition, kBatch> own;
  for (std::int64_t turn = 0; turn < turns;) {
    // With no branch, since the processor cannot foresee whose a row is.
    std::int64_t found = 0;
    for (; turn < turns && found < kBatch; ++turn) {
      const std::int64_t row = targets[turn];
      own[found] = {sources.table + sources[turn] * width, targets.table + row * width};
      found += std::int64_t{row >= top} - std::int64_t{row >= bottom};
    }
    kernels::active_loops().add_rows(std::span(own).first(found), width);
  }
}

/// Adds rows of `source` to `table`, which becomes the result.
void add_to(Array& table, Rows targets, const Lookup& adding, Array& source,
            const ir::Type& source_type, Rows sources, Arrays& results) {
  make_writable(table, adding.call->result());
  arrange(source, source_type);
  targets.table = table.as<float>();
  sources.table = source.as<float>();
  add_rows(sources, targets, adding.count, adding.width);
  results.push_back(std::move(table));
}

bool picks_rows(const ops::Call& call) { return picking_of(call).has_value(); }

bool adds_them(const ops::Call& first, const ops::Call& reader, std::size_t side) {
  const std::optional<Lookup> picking = picking_of(first);
  const std::optional<Lookup> adding = adding_of(reader);
  return side == 2 && picking && adding && picking->width == adding->width;
}

/// The operands are the table that is read and its index, and then those of the sum.
Step join_messages(const Pair& pair) {
  const std::optional<Lookup> picking = picking_of(*pair.first->call);
  const std::optional<Lookup> adding = adding_of(*pair.reader->call);
  if (!picking || !adding) return {};
  const auto run = [pair, picking = *picking, adding = *adding](Arrays& operands, Arrays& results,
                                                                const Wishes& wishes) {
    const std::optional<Rows> sources = rows_in(operands[1], picking);
    const std::optional<Rows> targets = rows_in(operands[3], adding);
    if (!sources || !targets) return pair.run_apart(operands, results, wishes);
    add_to(operands[2], *targets, adding, operands[0], picking.call->operands[0].type, *sources,
           results);
  };
  return {.run = run, .kind = Step::Kind::Aten};
}

}  // namespace

void add_rows(const Rows& sources, const Rows& targets, std::int64_t turns, std::int64_t width) {
  constexpr std::int64_t kLeastShare = 1U << 15U;
  // Each thread reads the whole index, which narrow rows do not make up for.
  const std::int64_t most = std::min({turns * width / kLeastShare, width / 4, targets.height});
  const auto parts = std::clamp<std::int64_t>(most, 1, at::get_num_threads());
  for_each_chunk(targets.height, (targets.height + parts - 1) / parts,
                 [&](std::int64_t top, std::int64_t bottom) {
                   add_some(sources, targets, turns, width, top, bottom);
                 });
}

const Pairing kMessages{picks_rows, adds_them, join_messages};

Step row_sums_step(const ops::Call& call) {
  const std::optional<Lookup> adding = adding_of(call);
  if (!adding) return {};
  Step step = original_step(call);
  if (!step.run) step = decomposed_step(call);
  if (!step.run) return {};
  const auto run = [adding = *adding, otherwise = step.run](Arrays& operands, Arrays& results,
                                                            const Wishes& wishes) {
    const std::optional<Rows> targets = rows_in(operands[1], adding);
    if (!targets) return otherwise(operands, results, wishes);
    add_to(operands[0], *targets, adding, operands[2], adding.call->operands[2].type, {}, results);
  };
  return {.run = run, .kind = Step::Kind::Aten};
}

}  // namespace wholeop::interpreter

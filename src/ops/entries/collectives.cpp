// Collectives between the processes in `ranks`, out of `replicas` in all.
//
// Each takes the token that the last one gave. Ranks may cut their programs at different places,
// and the token makes each of them run every collective, in the order of recording.
#include <string>
#include <utility>

#include "ir/partitioning.h"
#include "ops/catalogue.h"

namespace wholeop::ops {
namespace {

/// `x`, but only once `other` has been computed.
Value after(Value other, Value x) {
  return x.builder->emit_many("optimization_barrier", {x, other}, {x.type(), other.type()})[0];
}

/// StableHLO wants every replica in some group. The other groups never run this program.
ir::NamedAttribute groups(Context& op) {
  const Dims ranks = op.integers("ranks");
  std::vector<Dims> all{ranks};
  for (const std::int64_t other : ir::other_dims(op.integer("replicas"), ranks)) {
    if (all.back().size() == ranks.size()) all.emplace_back();
    all.back().push_back(other);
  }
  all.back().resize(ranks.size(), -1);
  return {"replica_groups", ir::groups_attribute(all)};
}

Value ordered(Context& op) { return after(op.raw("token"), op.raw("self")); }
Results with_token(Context& op, Value result) { return {result, after(result, op.raw("token"))}; }

Value reduced(Context& op, const std::string& name, Value x, const std::string& combiner,
              ir::Attributes attributes = {}) {
  if (drops_nan(combiner, x.dtype())) {
    const Value keys = reduced(op, name, to_keys(x, combiner), combiner, std::move(attributes));
    return from_keys(keys, x.dtype());
  }
  attributes.push_back(groups(op));
  return op.builder().emit(name, {x}, {x.dtype(), op.result().shape}, std::move(attributes),
                           {combiner_region(x, combiner)});
}

/// XLA computes half types in float32, which would not keep a NaN's bits or a denormal.
Value ordered_bits(Context& op) {
  const Value x = op.raw("self");
  return after(op.raw("token"), bitcast(x, bits_of(x.dtype())));
}

Results bits_with_token(Context& op, Value bits) {
  return {bitcast(bits, op.result().dtype), after(bits, op.raw("token"))};
}

/// For an op that only moves the elements of a vector.
Results moved(Context& op, const std::string& name, ir::Attributes attributes) {
  const Value x = ordered_bits(op);
  attributes.push_back(groups(op));
  const Value y = op.builder().emit(name, {x}, {x.dtype(), op.result().shape}, attributes);
  return bits_with_token(op, y);
}

}  // namespace

WHOLEOP_PRIMITIVE(all_reduce,
                  .signature = "(self, token){combiner: string, ranks: i64[], replicas: i64} -> 2",
                  .collective = true) {
  return with_token(op, reduced(op, "all_reduce", ordered(op), op.text("combiner")));
}

WHOLEOP_PRIMITIVE(reduce_scatter,
                  .signature = "(self, token){combiner: string, ranks: i64[], replicas: i64} -> 2",
                  .collective = true) {
  return with_token(op, reduced(op, "reduce_scatter", ordered(op), op.text("combiner"),
                                {{"scatter_dimension", std::int64_t{0}}}));
}

WHOLEOP_PRIMITIVE(all_gather, .signature = "(self, token){ranks: i64[], replicas: i64} -> 2",
                  .collective = true) {
  return moved(op, "all_gather", {{"all_gather_dim", std::int64_t{0}}});
}

WHOLEOP_PRIMITIVE(all_to_all, .signature = "(self, token){ranks: i64[], replicas: i64} -> 2",
                  .collective = true) {
  return moved(op, "all_to_all",
               {{"split_dimension", std::int64_t{0}},
                {"concat_dimension", std::int64_t{0}},
                {"split_count", std::int64_t{std::ssize(op.integers("ranks"))}}});
}

// Each of `sources` sends to the target at its place. A replica that is no target gets zeros.
WHOLEOP_PRIMITIVE(
    collective_permute,
    .signature = "(self, token){sources: i64[], targets: i64[], ranks: i64[], replicas: i64} -> 2",
    .collective = true) {
  op.ignore({"ranks", "replicas"});
  const Dims targets = op.integers("targets");
  std::vector<Dims> pairs;
  for (const std::int64_t source : op.integers("sources"))
    pairs.push_back({source, targets.at(pairs.size())});
  const Value x = ordered_bits(op);
  const ir::Attributes routes{{"source_target_pairs", ir::groups_attribute(pairs)}};
  return bits_with_token(op, op.builder().emit("collective_permute", {x}, x.type(), routes));
}

// XLA has no collective_broadcast on the CPU. A sum of integers, of which only the source's are
// not zero, keeps every bit.
WHOLEOP_PRIMITIVE(broadcast,
                  .signature = "(self, token){source: i64, ranks: i64[], replicas: i64} -> 2",
                  .collective = true) {
  const Value x = ordered_bits(op);
  const Value rank = op.builder().emit("replica_id", {}, {DType::U32, {}});
  const Value own = select(equal(rank, op.number("source")), x, 0);
  const Value sent = reduced(op, "all_reduce", own, x.dtype() == DType::Bool ? "or" : "add");
  return bits_with_token(op, sent);
}

}  // namespace wholeop::ops

#include "device/raising/masks.h"

#include <algorithm>
#include <cmath>
#include <string_view>

#include "compiler/settled_numbers.h"
#include "device/backend/tensor.h"
#include "device/raising/mask_structure.h"
#include "device/raising/raised_node.h"
#include "trace/record.h"

namespace wholeop::device::raising {
namespace {

/// A mask this low absorbs any score, so the type that the two are added in does not matter.
constexpr double kAbsorbing = -1e30;

/// As [batch or 1, length].
at::Tensor tokens_of(const Spread& given, Spread::Axis axis, const ir::Shape& scores) {
  const ir::Type& type = given.value->type;
  const ir::Dims stored = ir::row_major_strides(type.shape);
  ir::Dims strides(Spread::kNone + 1);
  for (size_t dim = 0; dim < stored.size(); ++dim) strides[given.axes[dim]] = stored[dim];
  const at::Tensor whole = empty(type.shape, scalar_type_of(type.dtype));
  locked([&] { write(whole, given.value); });
  const std::int64_t batch = strides[Spread::kBatchAxis];
  return whole.as_strided({batch != 0 ? scores[0] : 1, scores[axis]}, {batch, strides[axis]});
}

bool is_worth_raising(const MaskStructure& found, bool is_latest_version, const ir::Shape& scores) {
  static auto& windows = *new compiler::SettledNumbers;
  const auto side = [](std::optional<std::int64_t> given) {
    return given ? static_cast<double>(*given) : INFINITY;
  };
  return found.hidden <= kAbsorbing &&
         (found.left || !found.segments.empty() || is_latest_version) &&
         windows.admits(scores, {side(found.left), side(found.right), found.hidden});
}

}  // namespace

void record_attention(OwnCall call, bool is_always) {
  const auto place_of = [&](std::string_view name) {
    return std::ranges::find_if(call.operands,
                                [&](const auto& each) { return each.first == name; });
  };
  const auto operand = [&](std::string_view name) {
    return place_of(name) != call.operands.end() ? place_of(name)->second : at::Tensor();
  };
  const at::Tensor mask = operand("attn_mask");
  ir::Shape scores = operand("query").sizes().vec();
  scores[3] = operand("key").size(2);
  const bool learns_mask = call.results.size() > 3 && call.results[3].defined();
  if (!mask.defined() || !is_ours(mask) || learns_mask || scores[2] == 1) return record_own(call);
  const bool is_latest_version =
      is_always || operand("sinks").defined() || ir::find(call.attributes, "softcap") != nullptr;
  const std::optional<MaskStructure> found = locked([&]() -> std::optional<MaskStructure> {
    if (!trace::recording().options->raising.contains(kMaskIdiom)) return std::nullopt;
    auto structure = structure_of(read(mask), scores);
    return structure && is_worth_raising(*structure, is_latest_version, scores) ? structure
                                                                                : std::nullopt;
  });
  if (!found) return record_own(call);

  const BelowAutograd below;
  const auto add = [&](const char* name, const at::Tensor& tensor) {
    call.operands.emplace(std::min(place_of("output"), place_of("seed")), name, tensor);
  };
  if (!found->segments.empty()) {
    add("query_segments", tokens_of(found->segments[0], Spread::kQueryAxis, scores).to(at::kLong));
    add("key_segments", tokens_of(found->segments[1], Spread::kKeyAxis, scores).to(at::kLong));
  }
  at::Tensor key_mask;
  for (const auto& [keys, is_negated] : found->key_masks) {
    at::Tensor own = tokens_of(keys, Spread::kKeyAxis, scores);
    if (is_negated) own = own.logical_not();
    key_mask = key_mask.defined() ? key_mask.logical_and(own) : own;
  }
  add("key_mask", key_mask);
  if (const auto& positions = found->positions[0])
    add("query_positions", tokens_of(*positions, Spread::kQueryAxis, scores).to(at::kLong));
  if (const auto& positions = found->positions[1])
    add("key_positions", tokens_of(*positions, Spread::kKeyAxis, scores).to(at::kLong));
  if (found->left) call.attributes.push_back({"window_left", *found->left});
  if (found->right) call.attributes.push_back({"window_right", *found->right});
  const bool hides_any =
      found->left || found->right || key_mask.defined() || !found->segments.empty();
  if (hides_any && std::isfinite(found->hidden))
    call.attributes.push_back({"mask_value", found->hidden});
  place_of("attn_mask")->second.reset();
  record_own(call);
}

}  // namespace wholeop::device::raising

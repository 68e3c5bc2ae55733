#include "runtime/families.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <mutex>
#include <set>
#include <sstream>
#include <unordered_map>

#include "ops/catalogue.h"
#include "runtime/findings.h"
#include "runtime/host.h"

namespace wholeop::runtime {
namespace {

constexpr std::int64_t kVariantsToWarn = 8;
/// Of families, of lines and of calls that are no longer used.
constexpr std::size_t kMostRemembered = 2048;

struct Origin {
  std::string line;
  std::uint64_t noted_at = 0;
};

struct State {
  /// By a hash, since a collision only merges two counts.
  std::unordered_map<std::size_t, std::shared_ptr<Family>> families;
  std::unordered_map<ops::CallRef, Origin> origins;
  std::size_t sweep_at = 0;
  std::mutex origins_mutex;
  std::set<std::string> reported_lines;
  /// Orders the notes of origins and the additions of variants.
  std::atomic<std::uint64_t> clock = 0;
};

State& state() {
  static auto& instance = *new State;
  return instance;
}

Origin origin_for(const ops::CallRef& call) {
  const std::scoped_lock lock(state().origins_mutex);
  const auto found = state().origins.find(call);
  return found == state().origins.end() ? Origin() : found->second;
}

void keep_bounded(auto& container) {
  if (container.size() >= kMostRemembered) container.clear();
}

struct Difference {
  /// "indices of shape [2, 7] and then [2, 9]"
  std::string text;
  bool is_shape = false;
};

std::string text_of(const ir::Number& number) {
  std::ostringstream text;
  std::visit([&](auto value) { text << value; }, number);
  return text.str();
}

std::string text_of(const ir::Attribute& attribute) {
  if (const auto* real = attribute.as_if<double>()) return text_of(ir::Number(*real));
  if (const auto* integer = attribute.as_if<std::int64_t>()) return std::to_string(*integer);
  constexpr std::size_t kLongest = 60;
  return to_string(attribute).substr(0, kLongest);
}

Difference between(const std::string& name, const ir::Type& before, const ir::Type& now) {
  if (before.shape == now.shape) {
    return {name + " of dtype " + std::string(ir::name(before.dtype)) + " and then " +
            std::string(ir::name(now.dtype))};
  }
  return {
      name + " of shape [" + ir::join(before.shape) + "] and then [" + ir::join(now.shape) + ']',
      true};
}

Difference between(const ops::Call& before, const ops::Call& now) {
  for (size_t i = 0; i < std::min(before.operands.size(), now.operands.size()); ++i) {
    if (before.operands[i].type != now.operands[i].type)
      return between('`' + now.operands[i].name + '`', before.operands[i].type,
                     now.operands[i].type);
  }
  if (before.result() != now.result()) return between("a result", before.result(), now.result());
  for (const auto& [name, value] : now.attributes) {
    const ir::Attribute* const old = ir::find(before.attributes, name);
    if (old != nullptr && to_string(*old) != to_string(value))
      return {'`' + name + "` = " + text_of(*old) + " and then " + text_of(value)};
  }
  return {"another number inside it"};
}

/// The ops that stand for views have names that no user has written.
std::string subject_of(const ops::Call& call) {
  const std::string& name = call.entry->name;
  if (name == "read_view") return "A slice or other view";
  if (name == "write_view") return "A write to a slice or other view";
  return '`' + name + '`';
}

std::string sentence(const ops::Call& call, const std::string& line, const Difference& difference) {
  return subject_of(call) + (line.empty() ? "" : " at " + line) + " has " + difference.text + ". " +
         (difference.is_shape
              ? "To avoid that, pad inputs to a few fixed shapes. With Hugging Face, give the "
                "collator pad_to_multiple_of=64, and generate() cache_implementation=\"static\"."
              : "To avoid that, keep the value fixed, change it less often, or apply it as a "
                "tensor.");
}

}  // namespace

std::shared_ptr<Family> Family::of(const compiler::Graph& graph) {
  std::size_t hash = 0;
  const auto mix = [&](std::size_t word) {
    hash = std::rotl((hash ^ word) * 0x9E37'79B9'7F4A'7C15, 23);
  };
  for (const compiler::Graph::Node& node : graph.nodes) {
    mix(std::hash<const void*>()(node.call->entry));
    std::ranges::for_each(node.operands, mix);
  }
  auto& families = state().families;
  if (const auto found = families.find(hash); found != families.end()) return found->second;
  keep_bounded(families);
  return families[hash] = std::make_shared<Family>();
}

void Family::add(const compiler::Graph& graph, const std::optional<ScalarChange>& change,
                 Fate fate) {
  const bool is_compiled = fate == Fate::Compiled;
  // Options and kernels make new programs too, but not new variants.
  if (!change && std::ranges::equal(calls_, graph.nodes, {}, {}, &compiler::Graph::Node::call))
    return;
  if (change && !changed_scalars_.insert(change->value).second) return;
  if (loss_reader() && variants_ > 0 && fate != Fate::Divided) {
    const auto [text, line] = cause_of(graph, change);
    loss_reader()(Loss::NewProgram, (is_compiled ? "Compiled anew. " : "Interpreted. ") + text,
                  line.empty() ? host().user_line() : line);
  }
  if (is_compiled) count_compile(graph, change);
  ++variants_;
  calls_.resize(graph.nodes.size());
  std::ranges::transform(graph.nodes, calls_.begin(), &compiler::Graph::Node::call);
  added_at_ = ++state().clock;
}

std::vector<bool> Family::changed_nodes(const compiler::Graph& graph) const {
  std::vector<bool> changed(calls_.size() == graph.nodes.size() ? calls_.size() : 0);
  for (size_t i = 0; i < changed.size(); ++i) changed[i] = graph.nodes[i].call != calls_[i];
  return changed;
}

void Family::count_compile(const compiler::Graph& graph,
                           const std::optional<ScalarChange>& change) {
  line_ = host().user_line();
  keep_bounded(compiles_at_);
  if (++compiles_at_[line_] != kVariantsToWarn || state().reported_lines.contains(line_)) return;
  // What else has varied in this turn of the loop has the same cause.
  for (const auto& [hash, other] : state().families) {
    if (other->added_at_ >= added_at_ && other->variants_ > 1)
      state().reported_lines.insert(other->line_);
  }
  state().reported_lines.insert(line_);
  host().warn_of_recompiles("the program that runs " +
                                (line_.empty() ? "in backward" : "at " + line_) +
                                " has been compiled in " + std::to_string(kVariantsToWarn) +
                                " variants. " + cause_of(graph, change).text,
                            line_);
}

Family::Cause Family::cause_of(const compiler::Graph& graph,
                               const std::optional<ScalarChange>& change) const {
  Cause cause;
  for (size_t i = 0; i < std::min(calls_.size(), graph.nodes.size()); ++i) {
    const compiler::Graph::Node& node = graph.nodes[i];
    const ops::Call& call = *node.call;
    if (change) {
      const auto& now = graph.values[change->value].number;
      if (!now || std::ranges::count(node.operands, change->value) == 0) continue;
      return {sentence(call, "",
                       {"the scalar " + text_of(change->before) + " and then " + text_of(*now)})};
    }
    if (node.call == calls_[i]) continue;
    // The first call that the user made says more than a view or a copy before it.
    const auto [origin, noted_at] = origin_for(node.call);
    const bool is_users = noted_at > 0;
    const std::string line = noted_at > added_at_ ? origin : "";
    if (cause.text.empty() || is_users)
      cause = {sentence(call, line, between(*calls_[i], call)), line};
    if (is_users) break;
  }
  return cause;
}

void forget_variants() { state().families.clear(); }

void note_new_call(const ops::CallRef& call) {
  Origin origin{host().user_line(), ++state().clock};
  const std::scoped_lock lock(state().origins_mutex);
  auto& origins = state().origins;
  // A call is noted only when it is planned, so it keeps its line for as long as it is in use.
  if (origins.size() >= state().sweep_at) {
    std::erase_if(origins, [](const auto& entry) { return entry.first.use_count() == 1; });
    state().sweep_at = 2 * origins.size() + kMostRemembered;
  }
  origins[call] = std::move(origin);
}

std::string origin_of(const ops::CallRef& call) { return origin_for(call).line; }

}  // namespace wholeop::runtime

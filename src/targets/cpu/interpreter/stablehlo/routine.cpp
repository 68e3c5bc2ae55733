#include "targets/cpu/interpreter/stablehlo/routine.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <ranges>
#include <unordered_map>
#include <utility>

namespace wholeop::interpreter::stablehlo {
namespace {

Step loop_step(const Site& site) {
  if (site.name != "while") return {};
  return [test = site.region(0), body = site.region(1)](Tensors state) {
    for (;;) {
      const bool goes_on = (*test)(state).front().item<bool>();
      if (!goes_on) return state;
      state = (*body)(std::move(state));
    }
  };
}

}  // namespace

Routine::Routine(Library& library, const ir::Function& function, const ir::Block& block) {
  std::unordered_map<ir::ValueId, std::size_t> slots;
  const auto define = [&](ir::ValueId id) {
    require(!is_complex(function.types[id].dtype));
    return slots[id] = slots_++;
  };
  const auto read = [&](ir::ValueId id) {
    const auto found = slots.find(id);
    require(found != slots.end());
    return Read{found->second};
  };
  std::ranges::for_each(block.arguments, define);
  for (const ir::Op& op : block.ops) {
    Instruction instruction;
    std::ranges::transform(op.operands, std::back_inserter(instruction.operands), read);
    std::ranges::transform(op.results, std::back_inserter(instruction.results), define);
    instruction.step = step_for(library, function, block, op);
    instructions_.push_back(std::move(instruction));
  }
  std::ranges::transform(block.results, std::back_inserter(results_), read);
  mark_last_reads();
}

Step Routine::step_for(Library& library, const ir::Function& function, const ir::Block& block,
                       const ir::Op& op) {
  if (op.composite) {
    const std::string& name = op.composite->decomposition;
    RoutineRef& callee = library.routines[name];
    if (!callee) {
      const ir::Function* const body = library.module->find(name);
      if (body == nullptr) throw Unsupported();
      callee = std::make_shared<const Routine>(library, *body, body->body);
    }
    is_elementwise_ = is_elementwise_ && callee->is_elementwise();
    return [callee](Tensors operands) { return (*callee)(std::move(operands)); };
  }
  const Site site{&library, &function, &block, &op,
                  std::string_view(op.name).substr(op.name.find('.') + 1)};
  if (const Step step = elementwise_step(site)) return with_own_loop(site, step);
  is_elementwise_ = false;
  for (const auto make : {shaping_step, combining_step, lookup_step, loop_step}) {
    if (Step step = make(site)) return step;
  }
  throw Unsupported();
}

void Routine::mark_last_reads() {
  std::vector<bool> is_read(slots_);
  const auto mark = [&](std::vector<Read>& reads) {
    for (Read& read : std::views::reverse(reads)) {
      read.is_last = !is_read[read.slot];
      is_read[read.slot] = true;
    }
  };
  mark(results_);
  for (Instruction& instruction : std::views::reverse(instructions_)) {
    for (std::size_t& slot : instruction.results) {
      if (!is_read[slot]) slot = kUnread;
    }
    mark(instruction.operands);
  }
}

Tensors Routine::operator()(Tensors arguments) const {
  std::vector<Tensor> values(slots_);
  std::ranges::move(arguments, values.begin());
  const auto fetch = [&](const std::vector<Read>& reads) {
    Tensors tensors;
    for (const auto [slot, is_last] : reads)
      tensors.push_back(is_last ? std::move(values[slot]) : Tensor(values[slot]));
    return tensors;
  };
  for (const Instruction& instruction : instructions_) {
    Tensors results = instruction.step(fetch(instruction.operands));
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (instruction.results[i] != kUnread) values[instruction.results[i]] = std::move(results[i]);
    }
  }
  return fetch(results_);
}

RoutineRef Site::region(std::size_t index) const {
  return std::make_shared<const Routine>(*library, *function, op->regions.at(index));
}

std::string Site::combiner() const {
  const ir::Block& block = op->regions.at(0);
  if (block.ops.size() != 1 || block.ops[0].operands != block.arguments) return "";
  return block.ops[0].name.substr(block.ops[0].name.find('.') + 1);
}

at::ScalarType held_as(ir::DType dtype) {
  constexpr std::array kTypes{at::kBool,     at::kChar,  at::kShort, at::kInt,  at::kLong,
                              at::kByte,     at::kShort, at::kInt,   at::kLong, at::kHalf,
                              at::kBFloat16, at::kFloat, at::kDouble};
  return kTypes.at(static_cast<std::size_t>(dtype));
}

Tensor ordered(const Tensor& x, ir::DType dtype) {
  if (!is_held_signed(dtype)) return x;
  const std::uint64_t sign = ~std::uint64_t{0} << static_cast<unsigned>(8 * x.element_size() - 1);
  return x.bitwise_xor(static_cast<std::int64_t>(sign));
}

Tensor allocate(const ir::Type& type) {
  return at::detail::empty_cpu(type.shape, held_as(type.dtype));
}

bool is_writable(const Tensor& x) {
  const bool is_whole = x.is_contiguous() && x.nbytes() == x.storage().nbytes();
  return is_whole && x.use_count() == 1 && x.storage().use_count() == 1;
}

Tensor writable(Tensor x) {
  if (is_writable(x)) return x;
  return x.clone(at::MemoryFormat::Contiguous);
}

ir::Dims integers_in(std::string_view text, std::string_view field, char end) {
  const std::size_t start = text.find(field);
  require(start != std::string_view::npos);
  text.remove_prefix(start + field.size());
  text = text.substr(0, text.find(end));
  ir::Dims integers;
  for (std::size_t at = 0;
       (at = text.find_first_of("-0123456789", at)) != std::string_view::npos;) {
    const char* const last = std::to_address(text.end());
    const auto [next, error] = std::from_chars(&text[at], last, integers.emplace_back());
    require(error == std::errc());
    at = text.size() - (last - next);
  }
  return integers;
}

}  // namespace wholeop::interpreter::stablehlo

#include "trace/sink.h"

#include <utility>

namespace wholeop::trace {

void Sink::push() {
  outer_ = std::exchange(innermost(), this);
  is_entered_ = true;
}

void Sink::leave() {
  if (std::exchange(is_entered_, false)) innermost() = outer_;
}

bool has_values() { return is_live() || !Sink::current()->is_abstract(); }

bool is_exporting() {
  const Sink* sink = Sink::current();
  while (sink != nullptr && sink->is_abstract()) sink = sink->outer_;
  return sink != nullptr;
}

void require_live(const std::string& deed, const Sink::Remedy& remedy) {
  if (!is_live()) throw Sink::current()->refusal(deed, remedy);
}

void require_values() {
  if (has_values()) return;
  require_live("reads the values of a tensor, as .item(), .cpu(), print and an if on a tensor do",
               {"Read them outside it and pass the result as an argument, or use torch.where."});
}

}  // namespace wholeop::trace

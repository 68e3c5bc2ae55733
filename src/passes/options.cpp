#include "passes/options.h"

namespace wholeop::passes {

Treatment treatment(const ops::Entry& entry, const Options& recorded, const Options& current) {
  const auto selects = [&](Selection Options::* option) {
    const Selection& then = recorded.*option;
    const Selection& now = current.*option;
    return (then.stamp > now.stamp ? then : now).names.contains(entry.name);
  };
  if (!entry.is_composite() || !selects(&Options::composites) || selects(&Options::decompose)) {
    return Treatment::Inline;
  }
  return selects(&Options::kernels) ? Treatment::Kernel : Treatment::Keep;
}

}  // namespace wholeop::passes

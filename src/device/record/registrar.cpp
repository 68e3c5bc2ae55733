#include "device/record/registrar.h"

#include <torch/library.h>

#include <algorithm>
#include <map>
#include <ranges>

#include "device/raising/watch.h"
#include "device/record/arguments.h"
#include "device/record/recorder.h"

namespace wholeop::device {
namespace {

/// Whether `other` takes the arguments of `functional`, and then `outs` more that it writes to.
/// A factory's `out=` variant takes the dtype and the device from the tensor.
bool has_same_arguments(const c10::FunctionSchema& functional, const c10::FunctionSchema& other,
                        size_t outs) {
  std::vector<c10::Argument> expected = functional.arguments();
  if (std::ranges::any_of(expected, is_placement)) {
    std::erase_if(expected, [](const c10::Argument& argument) {
      return is_placement(argument) || argument.name() == "dtype";
    });
  }
  const auto& found = other.arguments();
  return found.size() == expected.size() + outs &&
         std::cmp_equal(std::ranges::count_if(found, &c10::Argument::is_out), outs) &&
         std::equal(expected.begin(), expected.end(), found.begin(),
                    [](const c10::Argument& a, const c10::Argument& b) {
                      return a.name() == b.name() && *a.type() == *b.type();
                    });
}

std::map<std::string, std::shared_ptr<PlanCache>>& caches() {
  static auto& all = *new std::map<std::string, std::shared_ptr<PlanCache>>;
  return all;
}

class Registrar {
 public:
  Registrar() {
    for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
      if (const auto op = c10::Dispatcher::singleton().findSchema(name))
        overloads_.emplace(name.name, *op);
    }
  }

  void add(const ops::Entry& entry, const std::string& aten) {
    const size_t dot = aten.find('.');
    std::string name = "aten::" + aten.substr(0, dot);
    const auto found = c10::Dispatcher::singleton().findSchema(
        {name, dot == std::string::npos ? "" : aten.substr(dot + 1)});
    if (!found) return;  // It came with a later release of PyTorch.
    const c10::OperatorHandle& op = *found;
    const auto plans = caches()[aten] = std::make_shared<PlanCache>(entry, op);
    add(op, plans, Variant::Functional);

    const size_t results = op.schema().returns().size();
    const auto derive = [&](const std::string& family, Variant variant) {
      const auto [first, end] = overloads_.equal_range(family);
      for (const auto& [key, other] : std::ranges::subrange(first, end)) {
        if (has_same_arguments(op.schema(), other.schema(),
                               variant == Variant::Out ? results : 0) &&
            !other.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
            !other.hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1)) {
          add(other, plans, variant);
          if (variant == Variant::InPlace) plans->set_in_place(other);
        }
      }
    };
    derive(name, Variant::Out);
    if (results != 1) return;
    if (name.ends_with("_functional")) name.resize(name.rfind('_'));
    // The in-place twin of `__lshift__` is `__ilshift__`.
    const bool is_operator = name.ends_with("__");
    derive(is_operator ? name.insert(name.find("__") + 2, "i") : name + '_', Variant::InPlace);
  }

 private:
  void add(const c10::OperatorHandle& op, const std::shared_ptr<PlanCache>& plans,
           Variant variant) {
    const std::string name = c10::toString(op.operator_name());
    library_.impl(name.c_str(),
                  raising::is_watched(name)
                      ? raising::watched_in_inference(name, Recorder(op, plans, variant))
                      : torch::CppFunction::makeFromBoxedFunctor(
                            std::make_unique<Recorder>(op, plans, variant)));
  }

  std::multimap<std::string, c10::OperatorHandle> overloads_;
  // Never destroyed, since that would take the registrations back.
  torch::Library& library_ = *new torch::Library(torch::Library::IMPL, "aten",
                                                 c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
};

}  // namespace

PlanCache& plans_of(const std::string& aten) { return *caches().at(aten); }

void register_catalogue() {
  Registrar registrar;
  for (const auto& [name, entry] : ops::catalogue()) {
    for (const std::string& aten : entry.traits.aten) registrar.add(entry, aten);
  }
}

}  // namespace wholeop::device

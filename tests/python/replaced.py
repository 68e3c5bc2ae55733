"""Prints, for each stage of using wholeop, the attributes of other libraries that it replaced.

The arguments are the modules to import first.
"""

import contextlib
import importlib
import inspect
import json
import sys
from pathlib import Path
from types import ModuleType

import torch
from torch.utils import backend_registration

# Registering a device or a backend changes such values, through the library's own functions.
DATA = (type(None), bool, int, float, str, tuple, list, set)
MISSING = object()


def snapshot():
    modules = [
        module
        for module in list(sys.modules.values())
        if isinstance(module, ModuleType)
        and not module.__name__.startswith(("wholeop", "__main__"))
    ]
    values = [value for module in modules for value in list(vars(module).values())]
    classes = {id(value): value for value in values if issubclass(type(value), type)}
    return {id(owner): (owner, dict(vars(owner))) for owner in (*modules, *classes.values())}


def replaced_since(before):
    for owner, old in before.values():
        is_class = issubclass(type(owner), type)
        for name, value in list(vars(owner).items()):
            was = old.get(name, MISSING)
            if was is MISSING and is_class:
                inherited = (vars(base)[name] for base in owner.__mro__[1:] if name in vars(base))
                was = next(inherited, MISSING)
            if was is not value and was is not MISSING and type(was) not in DATA:
                yield owner, name


def report(stage, before):
    """Each by its target in the table, if it has one."""
    from wholeop import _patches

    targets = {}
    for target in {target for patch in _patches.TABLE for target in patch.targets}:
        targets |= {(id(owner), name): target for owner, name in _patches._places(target)}
    found = {
        targets.get((id(owner), name), f"{owner!r}.{name}")
        for owner, name in replaced_since(before)
    }
    print(json.dumps([stage, sorted(found)]))


for name in sys.argv[1:]:
    importlib.import_module(name)
torch.compiler.list_backends()  # It imports them, which changes PyTorch.
# What this hook replaces is PyTorch's own doing.
backend_registration.rename_privateuse1_backend("wholeop")
backend_registration.rename_privateuse1_backend = lambda name: None
# An optimizer's class has its hooks from now on.
torch.optim.SGD([torch.ones(1)])
# A cached property is no class or module, and is patched inside.
choice = inspect.getattr_static(sys.modules["transformers"].TrainingArguments, "_setup_devices")
start = snapshot() | {id(choice): (choice, dict(vars(choice)))}
sys.path.append(str(Path(importlib.util.find_spec("wholeop").origin).with_name("shims")))

import wholeop  # noqa: E402

report("import", start)
start = snapshot()
wholeop.composite("acme.double")(lambda x: x + x)(torch.ones(1, device="wholeop"))
report("composite", start)


def step(x):
    report("export", start)
    raise SystemExit


start = snapshot()
with contextlib.suppress(SystemExit):
    wholeop.export(step, (torch.ones(1),), Path("never written"))
report("after export", start)
importlib.import_module("torch_xla")
report("torch_xla", start)
trial = importlib.import_module("wholeop.commands.trial")
start = snapshot()
trial.on_eager.install()
trial._Watch(2, Path("never written"), True)
report("compare", start)

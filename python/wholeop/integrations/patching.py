"""Changes another library's module once it has been imported."""

import functools
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Adapter = Callable[[ModuleType], None]
Original = Callable[..., Any]


def around(owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """Puts the decorated function in place of ``owner.name``, which it gets as a first argument."""
    original = getattr(owner, name)

    def replace(wrapper: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def replacement(*arguments: Any, **keywords: Any) -> Any:
            return wrapper(original, *arguments, **keywords)

        setattr(owner, name, replacement)

    return replace


def after_import(adapters: Mapping[str, Adapter]) -> None:
    """Adapts each named module now if it is loaded, and whenever it is executed later."""
    for name, adapter in adapters.items():
        if (module := sys.modules.get(name)) is not None:
            _apply(adapter, module)
    sys.meta_path.insert(0, _Finder(adapters))


def _apply(adapter: Adapter, module: ModuleType) -> None:
    """A version whose insides differ must still import."""
    try:
        adapter(module)
    except (AttributeError, ImportError, KeyError, TypeError) as error:
        warnings.warn(
            f"wholeop cannot adapt this version of {module.__name__} ({error!r}), so it may not "
            "work with the device. wholeop's docs name the versions that do.",
            stacklevel=1,
        )


class _Finder:
    def __init__(self, adapters: Mapping[str, Adapter]) -> None:
        self._adapters = adapters

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._adapters:
            return None
        # Those before this one have had their turn.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.loader is None:
            return spec

        @around(spec.loader, "exec_module")
        def execute_and_adapt(execute: Original, module: ModuleType) -> None:
            execute(module)
            if module.__spec__ is spec:  # A loader may serve other modules too.
                _apply(self._adapters[name], module)

        return spec

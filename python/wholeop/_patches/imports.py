"""Calls a function once a module has been imported, which Python has no hook for."""

import sys
import warnings
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from importlib.machinery import ModuleSpec
from types import ModuleType

_Adapter = Callable[[ModuleType], None]
_adapters: list[tuple[str, _Adapter]] = []
_names: set[str] = set()
_patterns: set[str] = set()
_has_started = False


def after_import(name: str, adapter: _Adapter) -> None:
    """From ``start`` on, adapts the module if it is loaded, and whenever it is executed later.

    The name may have wildcards.
    """
    _adapters.append((name, adapter))
    (_patterns if "*" in name else _names).add(name)
    for module in loaded(name) if _has_started else ():
        _apply(adapter, module)


def loaded(pattern: str) -> list[ModuleType]:
    names = [x for x in list(sys.modules) if _matches(x, pattern)] if "*" in pattern else [pattern]
    return [module for name in names if (module := sys.modules.get(name)) is not None]


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) if "*" in pattern else name == pattern


def start() -> None:
    """Adapters wait for this, so that an import of wholeop that fails has changed nothing."""
    global _has_started
    _has_started = True
    for name, adapter in _adapters.copy():
        for module in loaded(name):
            _apply(adapter, module)
    sys.meta_path.insert(0, _Finder)


def _apply(adapter: _Adapter, module: ModuleType) -> None:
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
    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _names and not any(fnmatchcase(name, each) for each in _patterns):
            return None
        # Those before this one have had their turn.
        later = sys.meta_path[sys.meta_path.index(cls) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_adapt(module: ModuleType) -> None:
            execute(module)
            if module.__spec__ is spec:  # A loader may serve other modules too.
                for adapter in [each for key, each in _adapters if _matches(name, key)]:
                    _apply(adapter, module)

        spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec

"""The one way to replace an attribute of another library. ``table.toml`` must list it."""

import contextlib
import functools
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from wholeop._patches.imports import after_import, loaded

Original = Callable[..., Any]
_Maker = Callable[[Any], object]


class Patch(NamedTuple):
    when: str
    targets: list[str]
    reason: str
    is_optional: bool


def _read_table() -> Iterator[Patch]:
    for when, rows in tomllib.loads(Path(__file__).with_name("table.toml").read_text()).items():
        for row in rows:
            owned = [f"{each}.{name}" for each in row.get("owners", ()) for name in row["targets"]]
            yield Patch(when, owned or row["targets"], row["reason"], row.get("optional", False))


TABLE = tuple(_read_table())
_IS_OPTIONAL = {target: patch.is_optional for patch in TABLE for target in patch.targets}


def replace(*targets: str) -> Callable[[_Maker], None]:
    """Replaces each, once its module is imported, by what the decorated function makes of it."""

    def apply(target: str, make: _Maker, module: ModuleType) -> None:
        for owner, name in _places_in(module, target):
            setattr(owner, name, make(getattr(owner, name)))

    def decorate(make: _Maker) -> None:
        for target in targets:
            after_import(_module_of(target), functools.partial(apply, target, make))

    return decorate


def around(*targets: str) -> Callable[[Callable[..., Any]], None]:
    """Puts the decorated function in place of each, which it gets as a first argument."""
    return lambda wrapper: replace(*targets)(functools.partial(_wrapped, wrapper))


@contextlib.contextmanager
def temporarily(target: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """As ``around``, for one block."""
    with contextlib.ExitStack() as stack:
        for owner, name in _places(target):
            original = getattr(owner, name)
            stack.callback(setattr, owner, name, original)
            setattr(owner, name, _wrapped(wrapper, original))
        yield


def _wrapped(wrapper: Callable[..., Any], original: Original) -> Original:
    @functools.wraps(original)
    def replacement(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    return replacement


def _module_of(target: str) -> str:
    if target not in _IS_OPTIONAL:
        raise LookupError(f"{target} is not in table.toml. Use a hook, or add it with its reason.")
    return target.partition(":")[0]


def _places(target: str) -> list[tuple[Any, str]]:
    return [place for module in loaded(_module_of(target)) for place in _places_in(module, target)]


def _places_in(module: ModuleType, target: str) -> list[tuple[Any, str]]:
    *path, name = target.partition(":")[2].replace("*", "").split(".")
    owners: list[Any] = [functools.reduce(getattr, path, module)]
    if "*" in target.partition(":")[2]:
        for kind in owners:
            owners += kind.__subclasses__()
        return [(kind, name) for kind in dict.fromkeys(owners) if name in vars(kind)]
    return [(x, name) for x in owners if not _IS_OPTIONAL[target] or hasattr(x, name)]

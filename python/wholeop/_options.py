"""The switches, from the environment and from ``options`` blocks."""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from wholeop import _environment, _native
from wholeop._selection import Selection, resolve

_SELECTIONS = ("composites", "decompose", "kernels")


@dataclass(frozen=True)
class _Layer:
    """What one block sets. The environment is the bottom layer and sets everything."""

    selections: dict[str, frozenset[str]]
    strict: bool | None
    stamp: int = field(default_factory=itertools.count().__next__)


_layers: list[_Layer] = []
_lock = threading.Lock()


def options(
    *,
    composites: Selection | None = None,
    decompose: Selection | None = None,
    kernels: Selection | None = None,
    strict: bool | None = None,
) -> contextlib.AbstractContextManager[None]:
    """Changes the switches, for the whole process, within a ``with`` block.

    Each of the first three takes True, False or a selection such as ``"gelu,*_norm,-batch_norm"``.
    A block holds for the ops that it records, even if they run after it, and for those that it
    runs.

    Args:
        composites: Which ops are emitted as composites. The others are emitted as small ops.
        decompose: Which composites the decompose pass inlines.
        kernels: Which surviving composites a kernel may replace.
        strict: Whether a fallback to the CPU raises.
    """
    if strict not in (None, True, False):
        raise ValueError(f"strict must be True or False, not {strict!r}")
    given = zip(_SELECTIONS, (composites, decompose, kernels), strict=True)
    return _applied({name: resolve(v, name) for name, v in given if v is not None}, strict)


def load_environment() -> None:
    def selection(variable: str, default: bool) -> frozenset[str]:
        return resolve(_environment.text(variable) or default, variable)

    listed = selection("XLA_COMPOSITE_OP_LIST", True)
    selections = {
        "composites": listed if _environment.flag("XLA_COMPOSITE_OP", True) else frozenset(),
        "decompose": selection("XLA_COMPOSITE_DECOMPOSE", False),
        "kernels": selection("XLA_COMPOSITE_KERNELS", True),
    }
    _layers.append(_Layer(selections, _environment.flag("WHOLEOP_STRICT", False)))
    _publish()


@contextlib.contextmanager
def _applied(selections: dict[str, frozenset[str]], strict: bool | None) -> Iterator[None]:
    layer = _Layer(selections, strict)
    with _lock:
        _layers.append(layer)
        _publish()
    try:
        yield
    finally:
        with _lock:
            _layers.remove(layer)
            _publish()


def _publish() -> None:
    chosen = {
        name: (list(names), layer.stamp)
        for layer in _layers
        for name, names in layer.selections.items()
    }
    strict = next(layer.strict for layer in reversed(_layers) if layer.strict is not None)
    _native.set_options(chosen["composites"], chosen["decompose"], chosen["kernels"], bool(strict))

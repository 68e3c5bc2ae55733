"""Puts back what an optimizer keeps on the host. The device undoes its own tensors' changes."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_UNCHANGING = frozenset({bool, int, float, str, tuple, type(None)})


class _Snapshot:
    """Each list pairs a thing with what it held."""

    def __init__(self) -> None:
        self.dictionaries: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self.lists: list[tuple[list[Any], list[Any]]] = []
        self.tensors: list[tuple[Tensor, Any]] = []

    def note(self, values: Iterable[Any]) -> None:
        for value in values:
            if type(value) in _UNCHANGING:
                continue
            if isinstance(value, Tensor):
                if value.is_cpu:
                    # Most are counts of steps, which cost less to read than to clone.
                    held = value.detach().clone() if value.ndim else value.item()
                    self.tensors.append((value, held))
            elif isinstance(value, dict):
                self.dictionaries.append((value, dict(value)))
                self.note(value.values())
            elif isinstance(value, list):
                self.lists.append((value, list(value)))
                self.note(value)

    def restore(self) -> None:
        for dictionary, entries in self.dictionaries:
            dictionary.clear()
            dictionary.update(entries)
        for sequence, items in self.lists:
            sequence[:] = items
        with torch.no_grad():
            for tensor, held in self.tensors:
                (tensor.copy_ if isinstance(held, Tensor) else tensor.fill_)(held)


def of_optimizer(optimizer: Optimizer) -> Callable[[], object]:
    """Gives a function that restores it. The state of a parameter on the CPU is left out."""
    snapshot = _Snapshot()
    for group in optimizer.param_groups:
        snapshot.dictionaries.append((group, dict(group)))
        snapshot.note([value for key, value in group.items() if key != "params"])
    states = optimizer.state
    snapshot.note([state for key, state in states.items() if not _is_on_host(key)])
    known = list(states)

    def restore() -> None:
        kept = set(map(id, known))
        for key in [key for key in states if id(key) not in kept and not _is_on_host(key)]:
            del states[key]
        snapshot.restore()

    return restore


def _is_on_host(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cpu

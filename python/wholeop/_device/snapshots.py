"""Puts back what an optimizer keeps on the host. The device undoes its own tensors' changes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from wholeop import _native


def of_optimizer(optimizer: Optimizer) -> Callable[[], object]:
    """Gives a function that restores it. The state of a parameter on the CPU is left out."""
    groups, states = optimizer.param_groups, optimizer.state
    settings = [value for group in groups for key, value in group.items() if key != "params"]
    own = [state for key, state in states.items() if not _is_on_host(key)]
    contents = [(group, dict(group)) for group in groups] + _native.contents_on_host(settings + own)
    known = list(states)

    def restore() -> None:
        kept = set(map(id, known))
        for key in [key for key in states if id(key) not in kept and not _is_on_host(key)]:
            del states[key]
        with torch.no_grad():
            for holder, held in contents:
                _refill(holder, held)

    return restore


def _refill(holder: Any, held: Any) -> None:
    if isinstance(holder, dict):
        holder.clear()
        holder.update(held)
    elif isinstance(holder, list):
        holder[:] = held
    else:
        (holder.copy_ if isinstance(held, Tensor) else holder.fill_)(held)


def _is_on_host(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cpu

"""``optimization_barrier_``, which ``xla_model`` and ``spmd`` share."""

from collections.abc import Iterable

import torch
from torch import Tensor

from wholeop._device import own_calls

from . import _redirection


def optimization_barrier_(tensors: Iterable[Tensor]) -> None:
    """Each tensor keeps its value and its autograd history, and now comes out of the barrier."""
    given = list(tensors)
    for tensor in given:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"optimization_barrier_ takes tensors, not {type(tensor).__name__}")
    if torch.compiler.is_compiling():  # A graph has no place for it.
        return
    for tensor in given:
        _redirection.require_device(tensor.device)
    held = [tensor for tensor in given if tensor.numel() and own_calls.are_plain([tensor])]
    if held:
        own_calls.record("optimization_barrier", [("tensors", each) for each in held], {}, held)

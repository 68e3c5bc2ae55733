"""Keeps a layer as one node of Dynamo's graph, so that it is whole when the device replays that.

It imports Dynamo, so it is itself imported only from there.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from wholeop._composites.marking import fits_in_graph, is_our_backend

_held: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def may_keep(tensor: Tensor, *given: object) -> bool:
    """Other backends get the graph of the library's own code."""
    return (tensor.device.type == "wholeop" or is_our_backend()) and fits_in_graph(given)


def call(function: Callable[..., Any], owner: object, *arguments: Any, **keywords: Any) -> Any:
    """As ``function(owner, ...)``. The graph is then guarded by the owner's id."""
    return layer(_hold(function), _hold(owner, id(owner)), *arguments, **keywords)


def constant(function: Callable[[Any], bool], owner: object) -> bool:
    """``function(owner)``, as it is while the graph is made."""
    return _ask(_hold(function), _hold(owner, id(owner)))


def _ask(function: int, owner: int) -> bool:
    return bool(layer(function, owner))


def _hold(value: object, _guard: int = 0) -> int:
    _held[id(value)] = value
    return id(value)


def layer(function: int, owner: int, /, *arguments: Any, **keywords: Any) -> Any:
    return _held[function](_held[owner], *arguments, **keywords)


torch.compiler.assume_constant_result(_hold)
torch.compiler.assume_constant_result(_ask)
torch.compiler.allow_in_graph(layer)

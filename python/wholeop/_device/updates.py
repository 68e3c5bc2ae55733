"""Records the updates of torch.optim's Adam, AdamW and SGD as one op for each parameter.

Left to choose, they would spell each out in up to eight, which the compiler would have to find.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from wholeop import _native, _patches

recorded_whole: set[int] = set()
"""The id of the first parameter in each group that Adam has updated so, until it is taken out."""

_OTHER_PATHS = ("capturable", "differentiable", "has_complex", "has_sparse_grad")
_LEFT_OPEN = ("foreach", "fused", "grad_scale", "found_inf")


_DECORATING = (torch.__path__[0], _patches.__file__)


def _is_pytorchs(function: object, kind: type) -> bool:
    """Whether it comes from that class's file, inside no decorator but PyTorch's and wholeop's."""
    return inspect.isfunction(function) and _comes_from(function, kind.__module__)


@functools.cache
def _comes_from(function: Any, module: str) -> bool:
    file, inner = function.__code__.co_filename, getattr(function, "__wrapped__", None)
    if inspect.isfunction(inner) and file.startswith(_DECORATING):
        return _comes_from(inner, module)
    return bool(file == sys.modules[module].__file__)


def shortcut_for(step: Callable[..., Any]) -> Callable[[Optimizer], bool] | None:
    """For Adam's or SGD's ``step``: does the same in C++, or gives false and does nothing."""
    kinds = [kind for kind in (Adam, SGD) if _is_pytorchs(step, kind)]
    if not kinds:
        return None
    kind = kinds[0]
    module, name = sys.modules[kind.__module__], kind.__name__.lower()

    def update(optimizer: Any) -> bool:
        return (
            _is_pytorchs(getattr(optimizer._init_group, "__func__", None), kind)
            and _is_pytorchs(getattr(module, name), kind)
            and not optimizer.defaults["differentiable"]
            and vars(optimizer).keys().isdisjoint(("grad_scale", "found_inf"))
            and _native.update(kind is SGD, optimizer.param_groups, optimizer.state)
        )

    return update


def _is_on_device(params: Sequence[Tensor]) -> bool:
    return bool(params) and params[0].device.type == "wholeop"


def _as_on_the_cpu(lists: Sequence[Any], given: dict[str, Any]) -> dict[str, Any]:
    """An accelerator gets foreach, which refuses betas in tensors and updates repeats otherwise."""
    if not lists or given.get("foreach") is not None or not _is_on_device(lists[0]):
        return given
    has_tensors = Tensor in (type(given.get("beta1")), type(given.get("beta2")))
    return given | {"foreach": False} if has_tensors or not _native.are_alike(lists[0]) else given


# It leaves no generator unfinished, since Ctrl-C is lost while Python closes one.
def _can_fuse(params: Sequence[Tensor], grads: Sequence[Tensor], given: dict[str, Any]) -> bool:
    if not _is_on_device(params) or not _native.is_live():
        return False
    if any(map(given.get, _OTHER_PATHS)) or [x for x in _LEFT_OPEN if given.get(x) is not None]:
        return False
    has_tensors = True in [issubclass(kind, Tensor) for kind in set(map(type, given.values()))]
    return not has_tensors and _native.are_alike(params, grads)


@_patches.around("torch.optim.adam:adam")
def _adam(adam: _patches.Original, *lists: Any, **given: Any) -> None:
    """The counts of steps stay on the host, where checkpoints have them."""
    if len(lists) != 6 or not _can_fuse(*lists[:2], given):
        adam(*lists, **_as_on_the_cpu(lists, given))
        return
    adam(*lists, **given | {"fused": True})
    torch.autograd.graph.increment_version(lists[0])
    recorded_whole.add(id(lists[0][0]))


@_patches.around("torch.optim.sgd:sgd")
def _sgd(sgd: _patches.Original, *lists: Any, **given: Any) -> None:
    if len(lists) != 3 or not _can_fuse(*lists[:2], given):
        sgd(*lists, **_as_on_the_cpu(lists, given))
        return
    params, grads, buffers = lists
    is_new = [buffer is None for buffer in buffers]
    if any(is_new) and not all(is_new):
        sgd(*lists, **given)
        return
    if any(is_new):
        # A buffer starts as the gradient. Said so, the first step is like any other.
        buffers[:] = map(torch.zeros_like, grads)
        given["dampening"] = 0.0
    sgd(*lists, **given | {"fused": True})
    torch.autograd.graph.increment_version(params)

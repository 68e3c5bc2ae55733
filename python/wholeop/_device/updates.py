"""Records the updates of torch.optim's Adam, AdamW and SGD as one op for each parameter.

Left to choose, they would spell each out in up to eight, which the compiler would have to find.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from wholeop import _native, _patches

recorded_whole: set[int] = set()
"""The id of the first parameter in each group that Adam has updated so, until it is taken out."""

_OTHER_PATHS = ("capturable", "differentiable", "has_complex", "has_sparse_grad")
_LEFT_OPEN = ("foreach", "fused", "grad_scale", "found_inf")


# It leaves no generator unfinished, since Ctrl-C is lost while Python closes one.
def _can_fuse(params: Sequence[Tensor], grads: Sequence[Tensor], given: dict[str, Any]) -> bool:
    if not params or params[0].device.type != "wholeop" or not _native.is_live():
        return False
    if any(map(given.get, _OTHER_PATHS)) or [x for x in _LEFT_OPEN if given.get(x) is not None]:
        return False
    tensors = [*params, *grads]
    return (
        True not in [isinstance(value, Tensor) for value in given.values()]
        and set(map(type, tensors)) <= {Tensor, nn.Parameter}
        and {tensor.device for tensor in params} == {params[0].device}
        and False not in [dtype.is_floating_point for dtype in {x.dtype for x in params}]
    )


@_patches.around("torch.optim.adam:adam")
def _adam(adam: _patches.Original, *lists: Any, **given: Any) -> None:
    """The counts of steps stay on the host, where checkpoints have them."""
    if len(lists) != 6 or not _can_fuse(*lists[:2], given):
        adam(*lists, **given)
        return
    adam(*lists, **given | {"fused": True})
    torch.autograd.graph.increment_version(lists[0])
    recorded_whole.add(id(lists[0][0]))


@_patches.around("torch.optim.sgd:sgd")
def _sgd(sgd: _patches.Original, *lists: Any, **given: Any) -> None:
    if len(lists) != 3 or not _can_fuse(*lists[:2], given):
        sgd(*lists, **given)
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

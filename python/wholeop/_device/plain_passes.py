"""Hands a backward pass to the device's own loop, where that can run it."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from wholeop import _native, _patches
from wholeop._frames import untraced


@_patches.replace("torch.autograd:_engine_run_backward")
def _with_own_loop(run: _patches.Original) -> _patches.Original:
    @untraced.hidden
    @functools.wraps(run)
    def run_backward(roots: Any, *arguments: Any, **keywords: Any) -> Any:
        match arguments:
            case (gradients, _, _, ()) if _are_ours([*roots, *gradients]) and not _is_traced():
                stand_ins = tuple([root.detach() for root in roots])
                if _native.take_over_pass([x._cdata for x in roots], [x._cdata for x in stand_ins]):
                    roots = stand_ins
        return run(roots, *arguments, **keywords)

    return run_backward


def _are_ours(values: list[Any]) -> bool:
    return False not in [type(each) is Tensor and each.device.type == "wholeop" for each in values]


def _is_traced() -> bool:
    """By a dispatch mode, or by compiled autograd."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(
        torch._C._len_torch_dispatch_stack() or (module and module.compiled_autograd_enabled)
    )

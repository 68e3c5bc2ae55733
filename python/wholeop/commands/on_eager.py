"""Makes the device's name stand for the CPU, so that a script for the device runs on eager.

A function mode would see every call, and so slow down what is to be timed.
"""

import functools
import os
import warnings
from typing import Any

import torch

from wholeop import _patches
from wholeop.engine.targets import allocator

_WHEN = "in the eager run of wholeop compare"
_KERNELS = torch.library.Library("aten", "IMPL")


def install() -> None:
    os.environ["ACCELERATE_USE_CPU"] = "true"
    allocator.keep_freed_memory()
    for patch in _patches.TABLE:
        if patch.when == _WHEN:
            _patches.around(*patch.targets)(_on_the_cpu)
    # The dispatcher calls these only where the device is named.
    with warnings.catch_warnings(action="ignore"):  # That they replace the device's own kernels.
        for op in _ops_that_take_a_device():
            _KERNELS.impl(
                op, functools.partial(_on_the_cpu, op), "PrivateUse1", allow_override=True
            )


def _ops_that_take_a_device() -> list[Any]:
    return [
        getattr(getattr(torch.ops.aten, schema.name[6:]), schema.overload_name or "default")
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("aten::")
        and any(each.name == "device" and each.kwarg_only for each in schema.arguments)
        and torch._C._dispatch_has_kernel(f"{schema.name}.{schema.overload_name}".rstrip("."))
    ]


def _on_the_cpu(original: _patches.Original, *arguments: Any, **keywords: Any) -> Any:
    return original(*map(_moved, arguments), **{name: _moved(x) for name, x in keywords.items()})


def _moved(value: Any) -> Any:
    is_place = isinstance(value, str | torch.device)
    return "cpu" if is_place and str(value).partition(":")[0] in ("wholeop", "xla") else value

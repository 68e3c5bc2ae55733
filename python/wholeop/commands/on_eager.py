"""Makes the device's name stand for the CPU, so that a script for the device runs on eager.

A function mode would see every call, and so slow down what is to be timed.
"""

import os
from typing import Any

import torch

from wholeop import _patches
from wholeop.engine.targets import allocator

_WHEN = "in the eager run of wholeop compare"


def install() -> None:
    os.environ["ACCELERATE_USE_CPU"] = "true"
    allocator.keep_freed_memory()
    for patch in _patches.TABLE:
        if patch.when == _WHEN:
            _patches.around(*patch.targets)(_on_the_cpu)


def _on_the_cpu(original: _patches.Original, *arguments: Any, **keywords: Any) -> Any:
    return original(*map(_moved, arguments), **{name: _moved(x) for name, x in keywords.items()})


def _moved(value: Any) -> Any:
    is_place = isinstance(value, str | torch.device)
    return "cpu" if is_place and str(value).partition(":")[0] in ("wholeop", "xla") else value

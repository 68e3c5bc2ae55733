"""The names that composites have for transformers' activations."""

import importlib
from typing import Any

from torch import nn

BY_NAME = {
    None: "identity",
    "linear": "identity",
    "relu": "relu",
    "relu2": "relu2",
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def name_of(activation: Any) -> str | None:
    """None for one that no composite has, or that must be called since it has been changed."""
    if not isinstance(activation, nn.Module):
        return "silu" if activation is nn.functional.silu else None
    if "forward" in vars(activation) or any(getattr(activation, name) for name in _HOOKS):
        return None
    classes = importlib.import_module("transformers.activations").ACT2CLS
    return {classes.get(given): name for given, name in BY_NAME.items()}.get(type(activation))

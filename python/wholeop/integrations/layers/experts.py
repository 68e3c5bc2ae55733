"""Records the experts of transformers' mixtures as one composite, through its experts interface."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from wholeop import _native
from wholeop._device.own_calls import Call, may_be_whole
from wholeop._patches import Original, imports
from wholeop.integrations.layers import gates
from wholeop.integrations.layers.twins import Twin

# The others are loops that the user has asked for, and kernels for GPUs.
_IMPLEMENTATIONS = ("auto", "grouped_mm", "batched_mm")
_TRAITS = (
    *("has_gate", "has_bias", "has_post_expert_norm"),
    *("is_transposed", "_is_expert_parallel", "_apply_gate"),
)


def _register(moe: ModuleType) -> None:
    for name in _IMPLEMENTATIONS:
        if (original := moe.ALL_EXPERTS_FUNCTIONS.get(name)) is not None:
            moe.ExpertsInterface.register(name, _whole_on_device(original))


def _whole_on_device(original: Original) -> Original:
    def choose(module: Any, *given: Tensor, **replaced: Tensor) -> Any:
        module = Twin(module, **replaced) if replaced else module
        if may_be_whole(*given) and (attributes := _attributes_of(module)) is not None:
            output = _record(original, module, attributes, *given)
            if output is not None:
                return output
        return original(module, *given)

    @functools.wraps(original)
    def forward(
        self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Any:
        given = (hidden_states, top_k_index, top_k_weights)
        if not torch.compiler.is_dynamo_compiling():
            return choose(self, *given)
        from wholeop.integrations.layers import tracing

        if not (tracing.may_keep(hidden_states) and tracing.constant(_may_be_whole, self)):
            return original(self, *given)
        weights = {key: getattr(self, key) for key in _names_of(self).values()}
        return tracing.call(choose, self, *given, **weights)

    return forward


def _may_be_whole(module: Any) -> bool:
    return _attributes_of(module) is not None


def _attributes_of(module: Any) -> dict[str, Any] | None:
    if not all(hasattr(module, name) for name in _TRAITS):
        return None
    if module.has_post_expert_norm:
        _miss("it has a norm after each expert")
        return None
    if (attributes := gates.attributes_of(module)) is None:
        _miss("its gate or its activation has hooks, or is not one that the composite has")
    return attributes


def _names_of(module: Any) -> dict[str, str]:
    """The module's name for each operand that it holds."""
    first = "gate_up_proj" if module.has_gate else "up_proj"
    biases = {"up_bias": f"{first}_bias", "down_bias": "down_proj_bias"} if module.has_bias else {}
    return {"up_weight": first, "down_weight": "down_proj", **biases}


def _miss(reason: str) -> None:
    _native.report_miss(f"experts stays in grouped products, since {reason}.")


def _record(
    original: Original,
    module: Any,
    attributes: dict[str, Any],
    tokens: Tensor,
    indices: Tensor,
    weights: Tensor,
) -> Tensor | None:
    """None for tensors that do not fit, for which transformers has the error."""
    names = _names_of(module)
    own: dict[str, Tensor] = {name: getattr(module, key) for name, key in names.items()}
    if not may_be_whole(*own.values()) or own["up_weight"].dim() != 3:
        return None

    def turned(name: str, tensor: Tensor) -> Tensor:
        return tensor.mT if module.is_transposed and name.endswith("weight") else tensor

    own = {name: turned(name, tensor) for name, tensor in own.items()}
    (count, outputs, width), dtype = own["up_weight"].shape, own["up_weight"].dtype
    shapes = {
        "up_weight": (count, outputs, width),
        "up_bias": (count, outputs),
        "down_weight": (count, width, outputs / (2 if module.has_gate else 1)),
        "down_bias": (count, width),
    }
    if (
        any((x.shape, x.dtype) != (shapes[name], dtype) for name, x in own.items())
        or (indices.dim(), indices.shape) != (2, weights.shape)
        or tokens.shape != (len(indices), width)
        or indices.is_floating_point()
        or not all(x.is_floating_point() and x.numel() for x in (tokens, weights, *own.values()))
    ):
        return None

    def small_ops(input: Tensor, indices: Tensor, weights: Tensor, **given: Tensor) -> list[Tensor]:
        twin = Twin(module, **{key: turned(name, given[name]) for name, key in names.items()})
        return [original(twin, input, indices, weights)]

    is_tracked = torch.is_grad_enabled() and any(
        x.requires_grad for x in (tokens, weights, *own.values())
    )
    call = Call(
        "experts",
        attributes,
        {
            "output": (tokens.shape, dtype),
            "workspace": ((*indices.shape, outputs), dtype) if is_tracked else None,
        },
        small_ops,
        kept=["workspace"],
    )
    operands = {name: own.get(name) for name in shapes}
    # The small ops keep only copies of these, so the caller may overwrite them.
    copies = {"input": tokens.to(dtype), "indices": indices.long(), "weights": weights}
    (output,) = call(**{name: x.clone() for name, x in copies.items()}, **operands)
    return output.to(tokens.dtype)  # type: ignore[no-any-return]


imports.after_import("transformers.integrations.moe", _register)

"""Runs ``flex_attention`` on the device, with gradients.

It is one composite if ``score_mod`` scales, caps, adds to and masks the score, and otherwise
PyTorch's small ops.
"""

import functools
import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from wholeop import _native, _patches
from wholeop._device.own_calls import Call, may_be_whole
from wholeop._patches import imports

_PUBLIC = "torch.nn.attention.flex_attention"


@_patches.around("torch.nn.attention.flex_attention:_validate_device")
def _allow_ours(validate: _patches.Original, query: Tensor, key: Tensor, value: Tensor) -> None:
    if query.device.type != "wholeop":
        validate(query, key, value)


def _register(module: ModuleType) -> None:
    keys: Any = torch.DispatchKey
    op = module.flex_attention
    for key in (keys.AutocastPrivateUse1, keys.AutogradPrivateUse1, keys.PrivateUse1):
        op.py_impl(key)(functools.partial(_attend, module.sdpa_dense))


def _attend(small_ops: _patches.Original, *given: Any) -> tuple[Tensor, Tensor, Tensor]:
    tensors, rest = given[:3], given[3:]
    if torch.is_autocast_enabled("wholeop"):
        dtype = torch.get_autocast_dtype("wholeop")
        tensors = tuple(x if x.dtype == torch.float64 else x.to(dtype) for x in tensors)
    with torch.autocast("wholeop", enabled=False):
        # What nobody takes of these is never computed.
        output, logsumexp, peaks = small_ops(*tensors, *rest)
        if may_be_whole(*tensors) and output.numel() > 0 and tensors[1].numel() > 0:
            try:
                output = _record(*tensors, *rest)
            except _OtherOp as error:
                _native.report_miss(f"flex_attention stays in small ops, since {error}.")
    return output, logsumexp, peaks.detach()


class _OtherOp(Exception):
    pass


@dataclass(frozen=True)
class _Score:
    """Stands for ``scale * product + bias``, with a soft cap on the first term if it has one."""

    scale: float
    softcap: float | None = None
    bias: Any = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__.strip("_")
        if name in ("add", "mul") and isinstance(args[1], cls):
            args = args[::-1]
        if name == "where" and isinstance(args[-1], cls) and not isinstance(args[1], cls):
            args = (~args[0], args[2], args[1])
        if name == "where" and isinstance(args[1], cls):
            args = (args[1], args[0], *args[2:])
        if kwargs or not isinstance(args[0], cls):
            raise _OtherOp(f"its score_mod calls {name} in a way that the composite does not")
        return getattr(args[0], name)(*args[1:])

    def __getattr__(self, name: str) -> Any:
        raise _OtherOp(f"its score_mod uses {name}, which the composite does not have")

    def add(self, term: Any) -> "_Score":
        if isinstance(term, _Score):
            raise _OtherOp("its score_mod uses the score twice")
        return replace(self, bias=term if self.bias is None else self.bias + term)

    def mul(self, factor: Any) -> "_Score":
        if not isinstance(factor, int | float) or not 0 < factor < math.inf:
            raise _OtherOp("its score_mod multiplies by something other than a positive number")
        bias = None if self.bias is None else self.bias * factor
        return _Score(self.scale * factor, self.softcap and self.softcap * factor, bias)

    def sub(self, term: Any) -> "_Score":
        return self.add(-term)

    def div(self, divisor: Any) -> "_Score":
        return self.mul(1 / divisor)

    def tanh(self) -> "_Score":
        if self.softcap or self.bias is not None:
            raise _OtherOp("its score_mod caps more than the scaled product")
        return _Score(self.scale, 1.0)

    def where(self, condition: Tensor, other: Any) -> "_Score":
        if not isinstance(other, float) or other != -math.inf:
            raise _OtherOp("its score_mod replaces scores by something other than -inf")
        return replace(
            self, bias=torch.where(condition, 0.0 if self.bias is None else self.bias, other)
        )

    def masked_fill(self, condition: Tensor, value: Any) -> "_Score":
        return self.where(~condition, value)

    __add__ = __radd__ = add
    __mul__ = __rmul__ = mul
    __sub__ = sub
    __truediv__ = div


def _for_each_score(function: Callable[..., Any], shape: tuple[int, ...]) -> Tensor:
    """Dimensions along which it only repeats have the size 1."""
    indexing = importlib.import_module("torch._dynamo._trace_wrapped_higher_order_op")
    mapped = importlib.import_module(_PUBLIC)._vmap_for_bhqkv(function, prefix=())
    with indexing.TransformGetItemToIndex():
        found: Tensor = mapped(*(torch.arange(size, device="wholeop") for size in shape))
    return found[tuple(slice(None if stride else 1) for stride in found.stride())]


def _record(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any],
    block_mask: tuple[Any, ...],
    scale: float,
    _options: object,
    score_buffers: tuple[Any, ...] = (),
    mask_buffers: tuple[Any, ...] = (),
) -> Tensor:
    scores: list[_Score] = []

    def bias_at(*place: Tensor) -> Tensor:
        try:
            score = score_mod(_Score(scale), *place, *score_buffers)
        except TypeError as error:
            raise _OtherOp(
                "its score_mod uses an operator that the composite does not have"
            ) from error
        if not isinstance(score, _Score):
            raise _OtherOp("its score_mod does not use the score")
        scores.append(score)
        bias = 0.0 if score.bias is None else score.bias
        return bias if isinstance(bias, Tensor) else torch.full((), bias, device="wholeop")

    shape = (*query.shape[:3], key.shape[2])
    wide = torch.promote_types(query.dtype, torch.float32)
    bias = _for_each_score(bias_at, shape).to(wide)
    visible = _for_each_score(lambda *place: block_mask[-1](*place, *mask_buffers), shape)
    mask = torch.where(visible, bias, -math.inf)
    (score,) = scores
    attributes = {"dropout_p": 0.0, "is_causal": False, "scale": float(score.scale)}
    if score.softcap:
        attributes["softcap"] = float(score.softcap)

    def small_ops(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor) -> list[Tensor]:
        key, value = (x.repeat_interleave(shape[1] // x.shape[1], 1) for x in (key, value))
        products = query.to(wide) @ key.to(wide).mT * score.scale
        if score.softcap:
            products = (products / score.softcap).tanh() * score.softcap
        return [torch._safe_softmax(products + attn_mask, -1).to(value.dtype) @ value]

    results = {
        "output": ((*shape[:3], value.shape[3]), query.dtype),
        "logsumexp": (shape[:3], wide),
    }
    call = Call("scaled_dot_product_attention", attributes, results, small_ops, kept=list(results))
    key, value = (x.expand(shape[0], -1, -1, -1) for x in (key, value))
    return call(query=query, key=key, value=value, attn_mask=mask)[0]  # type: ignore[no-any-return]


imports.after_import("torch._higher_order_ops.flex_attention", _register)

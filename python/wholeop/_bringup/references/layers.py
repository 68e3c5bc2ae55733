"""The layers and losses that no one ATen op stands for, as models write them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from wholeop._bringup.references.uses import Use, wide

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}


def random_bits(seed: Tensor, offset: Tensor, shape: Any) -> Tensor:
    """Eager draws other numbers than a composite, whose own the specification defines."""

    def mixed(x: Any, shifts: tuple[int, ...], factors: tuple[int, int], mask: int) -> Any:
        for shift, factor in zip(shifts, factors, strict=False):
            x = (x ^ (x >> shift)) * factor & mask
        return x ^ (x >> shifts[2])

    def mix64(x: int) -> Any:
        return mixed(x % 2**64, (30, 27, 31), (0xBF58476D1CE4E5B9, 0x94D049BB133111EB), 2**64 - 1)

    def mix32(x: Any) -> Any:
        return mixed(x % 2**32, (16, 13, 16), (0x85EBCA6B, 0xC2B2AE35), 2**32 - 1)

    high, low = divmod(mix64(mix64(int(seed)) + (int(offset) + 1) * 0x9E3779B97F4A7C15), 2**32)
    bits = mix32(mix32(np.arange(math.prod(shape), dtype=np.uint64) ^ low) + high)
    return torch.from_numpy(bits.astype(np.int64)).view(tuple(shape))


def _dropped(use: Use, x: Tensor, p: float) -> tuple[Tensor, Tensor]:
    kept = random_bits(use.seed, use.offset, x.shape) < math.floor((1 - p) * 2**32)
    return torch.ops.aten.native_dropout_backward(x, kept, 1 / (1 - p) if p < 1 else 0), kept


def dropout(use: Use) -> tuple[Tensor, Tensor]:
    return _dropped(use, use.input, use.p if use.training else 0)


def swiglu(use: Use) -> Tensor:
    return F.silu(use.gate).mul(use.up)


def rope(use: Use) -> Tensor:
    if use.interleaved:
        turned = torch.stack([-use.self[..., 1::2], use.self[..., 0::2]], -1).flatten(-2)
    else:
        first, second = use.self.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
    return torch.add(use.self * use.cos, turned * use.sin)


def rms_norm(use: Use) -> tuple[Tensor, Tensor]:
    x, row = wide(use.input), [*range(-len(use.normalized_shape), 0)]
    eps = torch.finfo(x.dtype).eps if use.eps is None else use.eps
    rstd = 1 / (x.square().mean(row, keepdim=True) + eps).sqrt().clamp(min=use.min_rms or 0)
    weight = None if use.weight is None else use.weight.to(x.dtype)
    if use.min_rms is None:
        return F.rms_norm(x, use.normalized_shape, weight, eps), rstd
    return x * rstd * (1 if weight is None else weight), rstd


def rms_norm_from_rstd(use: Use) -> Tensor:
    """The gradient has no ``eps``, so this takes the value from ``rstd``, and its slope anew."""
    x, row = wide(use.input), [*range(-len(use.normalized_shape), 0)]
    squares = x.square().mean(row, keepdim=True)
    rstd = use.rstd * (1 + use.rstd.square() * (squares - squares.detach())).rsqrt()
    if use.min_rms is not None:
        rstd = torch.where(use.rstd >= 1 / use.min_rms, use.rstd, rstd)
    return torch.mul(x * rstd, 1 if use.weight is None else use.weight)


def attention(use: Use) -> tuple[Tensor, Tensor]:
    repeats = use.query.shape[1] // max(use.key.shape[1], 1)
    key, value = (x.repeat_interleave(repeats, 1) for x in (use.key, use.value))
    scores = wide(use.query) @ wide(key).mT * use.scale
    if use.softcap is not None:
        scores = torch.tanh(scores / use.softcap) * use.softcap
    if use.hidden is not None:
        scores = scores.masked_fill(use.hidden, use.fill)
    mask = _mask(use, scores)
    scores = joined = scores + mask
    if use.sinks is not None:
        joined = torch.cat([scores, wide(use.sinks)[..., None].expand(*scores.shape[:3], 1)], -1)
    logsumexp = joined.logsumexp(-1)
    is_blind = (logsumexp == -math.inf) & (not use.spelled_out)
    if not (use.spelled_out or use.dropout_p or use.softcap or use.sinks is not None):
        output = F.scaled_dot_product_attention(use.query, key, value, mask, scale=use.scale)
        return output, logsumexp.masked_fill(is_blind, 0)
    weights = joined.masked_fill(is_blind[..., None], 0).softmax(-1)[..., : key.shape[2]]
    weights = weights.masked_fill(is_blind[..., None], 0)
    if use.dropout_p:
        weights = _dropped(use, weights, use.dropout_p)[0]
    return weights @ wide(value), logsumexp.masked_fill(is_blind, 0)


def _mask(use: Use, scores: Tensor) -> Tensor:
    """All that is added to the scores."""
    rows, columns = torch.arange(scores.shape[2])[:, None], torch.arange(scores.shape[3])
    here = rows if use.query_positions is None else use.query_positions[:, None, :, None]
    there = columns if use.key_positions is None else use.key_positions[:, None, None]
    visible = torch.ones(scores.shape[2:], dtype=torch.bool)
    if use.window_left is not None:
        visible = visible & (here - there <= use.window_left)
    if use.window_right is not None:
        visible = visible & (there - here <= use.window_right)
    if use.key_segments is not None:
        visible = visible & (
            use.query_segments[:, None, :, None] == use.key_segments[:, None, None]
        )
    if use.key_mask is not None:
        visible = visible & use.key_mask[:, None, None]
    hiding = -math.inf if use.mask_value is None else use.mask_value
    mask = scores.new_zeros(visible.shape).masked_fill(~visible, hiding)
    mask = mask if use.attn_mask is None else mask + use.attn_mask
    return mask.masked_fill((columns > rows) & use.is_causal, -math.inf)


def cross_entropy(use: Use, logits: Tensor | None = None, weight: Tensor | None = None) -> Tensor:
    logits, weight = (use.self, use.weight) if logits is None else (logits, weight)
    return F.cross_entropy(
        wide(logits),
        use.target.long(),
        None if weight is None else weight.to(wide(logits).dtype),
        reduction=use.reduction,
        ignore_index=use.ignore_index,
        label_smoothing=use.label_smoothing,
    )


def _head(use: Use, prefix: str = "") -> Tensor:
    input_, weight, bias, scale, softcap = (
        use.given[prefix + name] for name in ("input", "weight", "bias", "scale", "softcap")
    )
    logits = wide(F.linear(input_, weight, bias)) * (1 if scale is None else scale)
    return logits if softcap is None else torch.tanh(logits / softcap) * softcap


def _entropy(logits: Tensor) -> Tensor:
    return torch.special.entr(logits.softmax(1)).sum(1)  # type: ignore[no-any-return]


def head_statistics(use: Use) -> list[Tensor]:
    logits = _head(use)
    loss = cross_entropy(use, logits, use.class_weight)
    return [loss, logits.logsumexp(1), logits.log_softmax(1).sum(1), _entropy(logits)]


def head_divergence(use: Use) -> list[Tensor]:
    student, teacher = _head(use), _head(use, "teacher_")
    terms = F.kl_div(student.log_softmax(1), teacher.softmax(1).to(student.dtype), reduction="none")
    return [terms.sum(1), _entropy(teacher)]


def experts(use: Use) -> tuple[Tensor, Tensor]:
    output = torch.zeros_like(wide(use.input))
    workspace = use.input.new_zeros(*use.indices.shape, use.up_weight.shape[1])
    for number, (up, down) in enumerate(zip(use.up_weight, use.down_weight, strict=True)):
        tokens, choices = torch.where(use.indices == number)
        up_bias, down_bias = (x if x is None else x[number] for x in (use.up_bias, use.down_bias))
        projected = F.linear(use.input[tokens], up, up_bias)
        workspace[tokens, choices] = projected.detach()
        result = F.linear(_gate(use, wide(projected)).to(down.dtype), down, down_bias)
        output = output.index_add(0, tokens, wide(result) * use.weights[tokens, choices, None])
    return output, workspace


def _gate(use: Use, x: Tensor) -> Tensor:
    def setting(name: str, otherwise: float) -> Any:
        return otherwise if use.given[name] is None else use.given[name]

    gate, up = x, torch.ones_like(x)
    if use.gated:
        gate, up = (x[:, 0::2], x[:, 1::2]) if use.interleaved else x.chunk(2, 1)
        limit = setting("up_limit", math.inf)
        up = up.clamp(-limit, limit) + setting("up_offset", 0)
    sharpness = setting("sharpness", 1)
    gate = ACTIVATIONS[use.activation](gate.clamp(max=setting("gate_limit", math.inf)) * sharpness)
    return torch.mul((gate / sharpness).clamp(max=setting("activation_limit", math.inf)), up)

"""Gives ``varlen_attn`` kernels for the device. Its sequences become attention's segments."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from wholeop._device.own_calls import record
from wholeop._patches import imports

_ENTRY = "scaled_dot_product_attention"


def _register(varlen: ModuleType) -> None:
    varlen._varlen_attn.register_kernel("wholeop")(_forward)
    varlen._varlen_attn_backward.register_kernel("wholeop")(_backward)


def _by_head(tokens: Tensor) -> Tensor:
    return tokens.transpose(0, 1).unsqueeze(0)


def _check(query: Tensor, key: Tensor, value: Tensor, ends: Sequence[Tensor | None]) -> None:
    shapes = [tuple(x.shape) for x in (query, key, value)]
    if (
        {len(shape) for shape in shapes} != {3}
        or (key.shape[:2], key.shape[2]) != (value.shape[:2], query.shape[2])
        or not key.shape[1]
        or query.shape[1] % key.shape[1]
    ):
        raise ValueError(
            "varlen_attn: query, key and value must be (tokens, heads, width), with the same "
            "tokens and heads in the last two and the same width in the first two, "
            f"but are {shapes}"
        )
    if not query.is_floating_point() or {key.dtype, value.dtype} != {query.dtype}:
        raise ValueError("varlen_attn: query, key and value must have one floating-point dtype")
    kinds = {x if x is None else (x.dim(), x.numel(), x.is_floating_point()) for x in ends}
    if len(kinds) > 1 or kinds != {(1, max(ends[0].numel(), 2), False)}:  # type: ignore[union-attr]
        raise ValueError(
            "varlen_attn: cu_seq_q and cu_seq_k must be integer vectors of one length, from 2 up"
        )


def _arguments(
    tensors: Sequence[Tensor],
    ends: Sequence[Tensor],
    is_causal: bool,
    scale: float | None,
    window: Sequence[int] | None,
) -> tuple[list[tuple[str, Tensor | None]], dict[str, Any]]:
    query, key, value = tensors
    left, right = window or (-1, -1)
    sides = {"window_left": left, "window_right": 0 if is_causal else right}
    longest = len(query) + len(key)
    windows = {name: min(side, longest) for name, side in sides.items() if side >= 0}
    places = [torch.arange(len(x), device=x.device) for x in (query, key)]
    of_query, of_key = (
        torch.searchsorted(each.long(), place, right=True)
        for each, place in zip(ends, places, strict=True)
    )
    # A window is measured from the ends of the two sequences.
    last = len(ends[0]) - 1
    positions = None
    if windows and ends[0] is not ends[1]:
        positions = (places[0] + (ends[1] - ends[0])[of_query.clamp(0, last)])[None]
    operands = [
        *zip(("query", "key", "value"), map(_by_head, (query, key, value)), strict=True),
        ("query_segments", of_query[None]),
        ("key_segments", of_key.masked_fill(of_key > last, -1)[None]),
        ("query_positions", positions),
    ]
    scale = 1 / math.sqrt(query.shape[2]) if scale is None else scale
    return operands, {"dropout_p": 0.0, "is_causal": False, "scale": scale, **windows}


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    _max_q: int,
    _max_k: int,
    is_causal: bool = False,
    scale: float | None = None,
    window_size: list[int] | None = None,
    _enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    _num_splits: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    if seqused_k is not None or block_table is not None:
        raise NotImplementedError("varlen_attn: wholeop takes neither seqused_k nor block_table")
    _check(query, key, value, (cu_seq_q, cu_seq_k))
    tokens, heads, _ = query.shape
    output = query.new_zeros(tokens, heads, value.shape[2])
    logsumexp = query.new_zeros(
        heads, tokens, dtype=torch.promote_types(query.dtype, torch.float32)
    )
    if len(key) > 0:
        given = _arguments((query, key, value), (cu_seq_q, cu_seq_k), is_causal, scale, window_size)
        record(_ENTRY, *given, [_by_head(output), logsumexp[None]])
    return output, logsumexp, query.new_empty(2, dtype=torch.uint64)


def _backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    _max_q: int,
    _max_k: int,
    is_causal: bool,
    _rng_state: Tensor,
    scale: float | None = None,
    window_size: list[int] | None = None,
) -> tuple[Tensor, ...]:
    tensors = (query, key, value)
    gradients = tuple(x.new_zeros(x.shape) for x in tensors)
    if len(query) > 0 and len(key) > 0:
        operands, attributes = _arguments(
            tensors, (cu_seq_q, cu_seq_k), is_causal, scale, window_size
        )
        kept = [("output", _by_head(out)), ("logsumexp", lse[None])]
        record(
            f"{_ENTRY}_backward",
            [("grad_output", _by_head(grad_out)), *operands, *kept],
            attributes,
            list(map(_by_head, gradients)),
        )
    return gradients


imports.after_import("torch.nn.attention.varlen", _register)

"""Records transformers' linear-time layers as composites.

Its models have a copy each of the same few functions, named after the GPU kernels that they stand
in for. Each function here has the parameters of one of those, and gives None to leave a call to it.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wholeop._device.own_calls import Call, may_be_whole
from wholeop._patches import Original, replace
from wholeop.integrations.layers import activations

_Whole = Callable[..., Any]
_NARROW_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def _in_place_of(name: str) -> Callable[[_Whole], _Whole]:
    def decorate(whole: _Whole) -> _Whole:
        replace(f"transformers.models.*.modeling_*:{name}")(functools.partial(_wrapped, whole))
        return whole

    return decorate


def _wrapped(whole: _Whole, original: Any) -> Any:
    """A function with other parameters means something else, and stays as it is."""
    function = getattr(original, "forward", original)
    names = list(inspect.signature(function).parameters) if callable(function) else []
    if [name for name in names if name != "self"] != list(inspect.signature(whole).parameters)[1:]:
        return original

    forward = type(original).forward if isinstance(original, nn.Module) else None

    def plain(owner: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return forward(owner, *arguments, **keywords) if forward else owner(*arguments, **keywords)

    def choose(owner: Any, /, *arguments: Any, **keywords: Any) -> Any:
        tensors = [x for x in (*arguments, *keywords.values()) if isinstance(x, Tensor)]
        is_packed = keywords.get("cu_seqlens") is not None or keywords.get("seq_idx") is not None
        floats = [x for x in tensors if x.is_floating_point()]
        result = None
        if floats and not is_packed and torch.compiler.is_dynamo_compiling():
            from wholeop.integrations.layers import tracing

            if tracing.may_keep(floats[0], arguments, keywords):
                return tracing.call(choose, owner, *arguments, **keywords)
        elif not is_packed and may_be_whole(*floats):
            result = whole(functools.partial(plain, owner), *arguments, **keywords)
        return plain(owner, *arguments, **keywords) if result is None else result

    if forward is None:
        return functools.wraps(original)(lambda *given, **named: choose(original, *given, **named))
    # With the kernels package it is the one module of a class of its own, which pickles look up.
    type(original).forward = functools.update_wrapper(choose, forward)
    return original


def _fit(*pairs: tuple[Tensor | None, tuple[int, ...]]) -> bool:
    """These functions compute in float32 whatever they are given."""
    return all(
        x is None or (x.shape == shape and x.dtype in _NARROW_FLOATS and x.numel() > 0)
        for x, shape in pairs
    )


@_in_place_of("causal_conv1d_fn")
def _causal_conv1d(
    original: Original,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **kwargs: Any,
) -> Tensor | None:
    if hidden_states.dim() != 3 or weight.dim() != 2 or activation not in activations.BY_NAME:
        return None
    batch, channels, length = hidden_states.shape
    shapes = (hidden_states, hidden_states.shape), (weight, (channels, weight.shape[1]))
    if not _fit(*shapes, (bias, (channels,))) or dilation < 1:
        return None
    is_mixed = torch.is_autocast_enabled("wholeop")
    dtype = torch.get_autocast_dtype("wholeop") if is_mixed else weight.dtype
    call = Call(
        "causal_conv1d",
        {"activation": activations.BY_NAME[activation], "dilation": dilation},
        {"output": ((batch, length, channels), dtype)},
        lambda input, weight, bias: [original(input.mT, weight, bias, activation, dilation).mT],
    )
    (output,) = call(
        input=hidden_states.mT.to(dtype),
        weight=weight.to(dtype),
        bias=None if bias is None else bias.to(dtype),
    )
    return output.to(hidden_states.dtype).mT  # type: ignore[no-any-return]


def _state_of(key: Tensor, value: Tensor) -> tuple[int, ...] | None:
    """Its shape, if these are the keys and the values of linear attention."""
    if key.dim() != 4 or value.dim() != 4 or key.shape[:2] != value.shape[:2] or not key.numel():
        return None
    batch, _, heads, width = value.shape
    return None if heads % key.shape[2] else (batch, heads, key.shape[3], width)


@_in_place_of("torch_chunk_gated_delta_rule")
@_in_place_of("chunk_kimi_delta_attention")
def _gated_delta_rule(
    original: Original,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None] | None:
    state, gate = _state_of(key, value), value.shape[:3]
    decays = (*gate, *key.shape[3:]) if g.dim() == 4 else gate
    pairs = (query, key.shape), (key, key.shape), (value, value.shape), (g, decays), (beta, gate)
    if state is None or not _fit(*pairs, (initial_state, state)):
        return None
    norm = {"norm_eps": 1e-6} if use_qk_l2norm_in_kernel else {}
    call = Call(
        "gated_delta_rule",
        {"scale": key.shape[3] ** -0.5, **norm},
        {
            "output": (value.shape, query.dtype),
            "final_state": (state, torch.float32) if output_final_state else None,
        },
        functools.partial(
            original,
            chunk_size=chunk_size,
            output_final_state=output_final_state,
            use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        ),
    )
    output, last = call(
        query=query, key=key, value=value, g=g, beta=beta, initial_state=initial_state
    )
    return output, last


@_in_place_of("mamba2_chunk_scan")
def _mamba2_scan(
    original: Original,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    return_final_states: bool = False,
    **kwargs: Any,
) -> Tensor | tuple[Tensor, Tensor] | None:
    shape = hidden_states.shape
    if (state := _state_of(B, hidden_states)) is None or not _fit(
        *((hidden_states, shape), (dt, shape[:3]), (B, B.shape), (C, B.shape)),
        *((A, shape[2:3]), (D, shape[2:3]), (initial_states, (*state[:2], state[3], state[2]))),
    ):
        return None
    if dt_bias is not None:
        dt = dt + dt_bias.to(dt.dtype)
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)

    def small_ops(initial_state: Tensor | None, d: Tensor | None, **rest: Tensor) -> list[Tensor]:
        output, last = original(
            *rest.values(),
            chunk_size,
            d,
            initial_states=None if initial_state is None else initial_state.mT,
            dt_limit=(-float("inf"), float("inf")),
            return_final_states=True,
        )
        return [output, last.mT]

    results = {
        "output": (shape, torch.float32),
        "final_state": (state, torch.float32) if return_final_states else None,
    }
    first = None if initial_states is None else initial_states.mT
    output, last = Call("mamba2_scan", {}, results, small_ops)(
        input=hidden_states, dt=dt, a=A, b=B, c=C, d=D, initial_state=first
    )
    return (output, last.mT.contiguous()) if return_final_states else output


@_in_place_of("mamba_selective_scan")
def _selective_scan(
    original: Original,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    use_mambapy: bool = False,
    use_associative_scan: bool = False,
    **kwargs: Any,
) -> Tensor | tuple[Tensor, Tensor] | None:
    if hidden_states.dim() != 3 or A.dim() != 2:
        return None
    shape, size = hidden_states.shape, A.shape[1]
    batch, channels, length = shape
    if not _fit(
        *((hidden_states, shape), (dt, shape), (A, (channels, size)), (D, (channels,))),
        *((B, (batch, size, length)), (C, (batch, size, length))),
    ):
        return None
    dt = dt.mT if delta_bias is None else dt.mT + delta_bias.to(dt.dtype)
    if delta_softplus:
        dt = F.softplus(dt)

    def small_ops(input: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Any) -> Any:
        output, last = original(input.mT, dt.mT, a, b.mT, c.mT, d, return_last_state=True)
        return output.mT, last

    dtype = torch.promote_types(hidden_states.dtype, (hidden_states if D is None else D).dtype)
    results = {
        "output": ((batch, length, channels), dtype),
        "final_state": ((batch, channels, size), torch.float32) if return_last_state else None,
    }
    output, last = Call("selective_scan", {}, results, small_ops)(
        input=hidden_states.mT, dt=dt, a=A, b=B.mT, c=C.mT, d=D
    )
    output = (output if z is None else output * F.silu(z.mT)).mT
    return (output, last) if return_last_state else output

"""The layers that go through a sequence, a token at a time."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wholeop._bringup.references.layers import ACTIVATIONS
from wholeop._bringup.references.uses import Use


def causal_conv1d(use: Use) -> Tensor:
    use = use.widened()
    channels, taps = use.weight.shape
    padded = F.pad(use.input.mT, ((taps - 1) * use.dilation, 0))
    sums = F.conv1d(padded, use.weight[:, None], use.bias, dilation=use.dilation, groups=channels)
    return ACTIVATIONS[use.activation](sums.mT)


def _linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    strength: Tensor,
    state: Any,
    corrects: bool,
) -> tuple[Tensor, Tensor]:
    batch, length, heads, width = value.shape
    query, key = (x.repeat_interleave(heads // x.shape[2], 2) for x in (query, key))
    state = value.new_zeros(batch, heads, key.shape[3], width) if state is None else state
    rows = []
    for t in range(length):
        state = state * log_decay[:, t].exp().view(batch, heads, -1, 1)
        written = value[:, t, :, None] - (key[:, t, :, None] @ state if corrects else 0)
        state = state + key[:, t, :, :, None] * written * strength[:, t, :, None, None]
        rows.append((query[:, t, :, None] @ state).squeeze(2))
    return torch.stack(rows, 1), state


def gated_delta_rule(use: Use) -> tuple[Tensor, Tensor]:
    use = use.widened()
    query, key = use.query, use.key
    if use.norm_eps is not None:
        query, key = (x * (x.square().sum(3, True) + use.norm_eps).rsqrt() for x in (query, key))
    return _linear_attention(
        query * use.scale, key, use.value, use.g, use.beta, use.initial_state, True
    )


def mamba2_scan(use: Use) -> tuple[Tensor, Tensor]:
    use = use.widened()
    y, state = _linear_attention(
        use.c, use.b, use.input, use.dt * use.a, use.dt, use.initial_state, False
    )
    return y if use.d is None else y + use.input * use.d[:, None], state


def selective_scan(use: Use) -> tuple[Tensor, Tensor]:
    use = use.widened()
    state, rows = use.input.new_zeros(len(use.input), *use.a.shape), []
    for x, dt, b, c in zip(
        *(each.unbind(1) for each in (use.input, use.dt, use.b, use.c)), strict=True
    ):
        state = (dt[..., None] * use.a).exp() * state + (dt * x)[..., None] * b[:, None]
        rows.append((state * c[:, None]).sum(2) + (0 if use.d is None else use.d * x))
    return torch.stack(rows, 1), state


def recurrent_layer(use: Use) -> list[Tensor | None]:
    use = use.widened()
    cell = getattr(
        torch, f"rnn_{use.nonlinearity}_cell" if use.name == "rnn" else f"{use.name}_cell"
    )
    weights = use.weight_ih, use.weight_hh, use.bias_ih, use.bias_hh
    if use.name == "lstm" and use.weight_hr is not None:
        cell = functools.partial(_projected_lstm, use.weight_hr)
    state, rows = [use.hx, use.cx] if use.name == "lstm" else [use.hx], {}
    for t in range(len(use.input))[:: -1 if use.reverse else 1]:
        is_running = torch.tensor(True) if use.lengths is None else t < use.lengths[:, None]
        new = cell(use.input[t], state if use.name == "lstm" else state[0], *weights)
        new = list(new) if use.name == "lstm" else [new]
        state = [torch.where(is_running, a, b) for a, b in zip(new, state, strict=True)]
        rows[t] = torch.where(is_running, state[0], 0)
    return [torch.stack([rows[t] for t in sorted(rows)]), *state, None]


def _projected_lstm(projection: Tensor, x: Tensor, state: Any, *weights: Any) -> Any:
    """PyTorch has no such cell, so this is a layer over one time step."""
    given = [weight for weight in (*weights, projection) if weight is not None]
    settings = len(given) > 3, 1, 0.0, False, False, False
    _, hy, cy = torch.lstm(x[None], [each[None] for each in state], given, *settings)
    return hy[0], cy[0]


def lstm_cell(use: Use) -> list[Tensor | None]:
    use = use.widened()
    same = torch.eye(use.input_gates.shape[1], dtype=use.cx.dtype)
    state = use.hidden_gates, use.cx
    return [*_lstm(use.input_gates, state, same, use.input_bias, use.hidden_bias), None]


def _lstm(gates: Tensor, state: Any, same: Tensor, *biases: Any) -> Any:
    """The cell has its products done, so PyTorch's gets their sum through an identity matrix."""
    hidden_gates, cx = state
    nothing = same.new_zeros(len(same), cx.shape[1])
    return torch.lstm_cell(gates + hidden_gates, [torch.zeros_like(cx), cx], same, nothing, *biases)


def gru_cell(use: Use) -> list[Tensor | None]:
    use = use.widened()
    (ir, iz, in_), (hr, hz, hn) = (
        (gates if bias is None else gates + bias).chunk(3, 1)
        for gates, bias in ((use.input_gates, use.input_bias), (use.hidden_gates, use.hidden_bias))
    )
    new = torch.tanh(in_ + torch.sigmoid(ir + hr) * hn)
    return [torch.lerp(new, use.hx, torch.sigmoid(iz + hz)), None]


def ctc_loss(use: Use) -> list[Tensor | None]:
    operands = use.log_probs, use.targets, use.input_lengths, use.target_lengths
    return [torch.ops.aten._ctc_loss.Tensor(*operands, use.blank)[0], None]


def ctc_loss_backward(use: Use) -> Any:
    operands = use.log_probs, use.targets, use.input_lengths, use.target_lengths
    saved = torch.ops.aten._ctc_loss.Tensor(*operands, use.blank)
    backward = torch.ops.aten._ctc_loss_backward.Tensor
    return backward(use.grad, *operands, *saved, use.blank, use.zero_infinity)

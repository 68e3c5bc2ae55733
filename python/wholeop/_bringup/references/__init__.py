"""What eager PyTorch gives for a composite. No decomposition has a part in it."""

import warnings
from typing import Any

import torch
from torch import Tensor

from wholeop._bringup.references import aten, layers, sequences, updates
from wholeop._bringup.references.uses import Reference, Use, gradient_of
from wholeop._catalogue.selecting import CATALOGUE

_WITH_STATE = ("grad_output", "grad_final_state")


def _rope_backward(use: Use) -> Any:
    return gradient_of(layers.rope)(use.with_given(self=torch.zeros_like(use.grad_output)))


def _attention_backward(use: Use) -> Any:
    sinks = None if use.sinks is None else use.sinks.expand(use.logsumexp.shape)
    return gradient_of(layers.attention)(use.with_given(sinks=sinks))


def _head(statistics: Reference, upstream: tuple[str, ...]) -> Reference:
    """Its results are a loss, the three gradients of a linear layer, and more statistics."""

    def reference(use: Use) -> list[Any]:
        loss, *others = statistics(use)
        if all(use.given[name] is None for name in upstream):
            return [loss, None, None, None, *others]
        layer = use.with_given()
        layer.all_results = use.all_results[1:4]
        return [loss, *gradient_of(statistics, upstream)(layer), *others]

    return reference


def _segment_reduce(use: Use) -> Any:
    named = {name: use.given[name] for name in ("lengths", "offsets", "axis", "initial")}
    return torch.segment_reduce(use.data, use.reduce, unsafe=True, **named)


_REFERENCES: dict[str, Reference] = {
    **dict.fromkeys(("kthvalue", "median_dim", "mode", "nanmedian_dim"), aten.unless_tied),
    "adafactor": updates.adafactor,
    "adagrad": updates.adagrad,
    "adam": updates.adam,
    "adamw": updates.adam,
    "amp_unscale": updates.amp_unscale,
    "amp_update_scale": updates.amp_update_scale,
    "causal_conv1d": sequences.causal_conv1d,
    "causal_conv1d_backward": gradient_of(sequences.causal_conv1d),
    "clip_grad_norm": updates.clip_grad_norm,
    "cross_entropy": layers.cross_entropy,
    "cross_entropy_backward": gradient_of(layers.cross_entropy),
    "ctc_loss": sequences.ctc_loss,
    "ctc_loss_backward": sequences.ctc_loss_backward,
    "dropout": layers.dropout,
    "experts": layers.experts,
    "experts_backward": gradient_of(layers.experts),
    "gated_delta_rule": sequences.gated_delta_rule,
    "gated_delta_rule_backward": gradient_of(sequences.gated_delta_rule, _WITH_STATE),
    "gru": sequences.recurrent_layer,
    "gru_cell": sequences.gru_cell,
    "histc": lambda use: aten.call(
        use if use.self.is_floating_point() else use.with_given(self=use.self.double())
    ),
    "linalg_det": lambda use: [torch.linalg.det(use.A), None, None],
    "linalg_eigh": lambda use: [aten.call(use)[0], None],
    "linalg_slogdet": lambda use: [*torch.linalg.slogdet(use.A), None, None],
    "linalg_lstsq": lambda use: [
        torch.linalg.lstsq(use.A, use.B, use.rcond, driver="gelsd")[0],
        *[None] * 4,
    ],
    "linalg_svd": lambda use: [None, torch.linalg.svdvals(use.A), None],
    "linear_cross_entropy": _head(
        layers.head_statistics, ("grad_output", "grad_logsumexp", "grad_log_prob_sum")
    ),
    "linear_kl_div": _head(layers.head_divergence, ("grad_output",)),
    "lstm": sequences.recurrent_layer,
    "lstm_cell": sequences.lstm_cell,
    "mamba2_scan": sequences.mamba2_scan,
    "mamba2_scan_backward": gradient_of(sequences.mamba2_scan, _WITH_STATE),
    "muon": updates.muon,
    "rms_norm": layers.rms_norm,
    "rms_norm_backward": gradient_of(layers.rms_norm_from_rstd),
    "rmsprop": updates.rmsprop,
    "rnn": sequences.recurrent_layer,
    "rope": layers.rope,
    "rope_backward": _rope_backward,
    "scaled_dot_product_attention": layers.attention,
    "scaled_dot_product_attention_backward": _attention_backward,
    "segment_reduce": _segment_reduce,
    "selective_scan": sequences.selective_scan,
    "selective_scan_backward": gradient_of(sequences.selective_scan, _WITH_STATE),
    "sgd": updates.sgd,
    "swiglu": layers.swiglu,
    "swiglu_backward": gradient_of(layers.swiglu),
    "topk": aten.stable_topk,
}


def has_reference(composite: str, version: int) -> bool:
    """Not for other makers' composites, random numbers, or gradients that read a workspace."""
    name = composite.removeprefix("composite.")
    entry = CATALOGUE.get(name) if name != composite else None
    if entry is None or version not in entry["versions"]:
        return False
    return name in _REFERENCES or bool(entry["aten"] and not entry["random"])


def evaluate(use: Use) -> list[Tensor | None]:
    """One for each of the use's results, in its type. It is None where eager has no one value."""
    # oneDNN's results depend on the CPU, and its GELU of an infinity is NaN.
    without_onednn = torch.backends.mkldnn.flags(False, None, None, None)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), without_onednn:
        found = _REFERENCES.get(use.name, aten.call)(use)
    results = found if isinstance(found, tuple | list) else [found]
    picked = [results[place] for place in use.places]
    return [
        None if x is None else x.detach().resolve_conj().to(dtype).reshape(shape)
        for x, (shape, dtype) in zip(picked, use.results, strict=True)
    ]

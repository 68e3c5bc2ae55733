"""Accelerate finds the device by itself. These are the cases in which it would go wrong."""

import math
import os
from typing import Any

import torch

from wholeop._device.own_calls import are_plain
from wholeop._patches import Original, around
from wholeop.integrations import placement


@around("accelerate.state:PartialState._prepare_backend")
def _choose_ours(
    choose: Original,
    state: Any,
    cpu: bool = False,
    sagemaker_dp: bool = False,
    backend: str | None = None,
) -> Any:
    chosen, kind = choose(state, cpu, sagemaker_dp, backend)
    if cpu or kind != type(kind).NO or backend not in (None, "wholeop"):
        return chosen, kind
    device = state.device or state.default_device
    if _processes() == "1" or not placement.is_ours(device):
        return chosen, kind
    # This kind wraps the model in plain DistributedDataParallel, and names no device.
    state.device = device
    return "wholeop", type(kind).MULTI_CPU


def _processes() -> str:
    return os.environ.get("WORLD_SIZE") or "1"


@around("accelerate.accelerator:Accelerator._clip_grad_norm_dtensor_aware")
def _clip_as_one_op(
    clip: Original,
    accelerator: Any,
    parameters: Any,
    max_norm: float,
    norm_type: float = 2,
    foreach: bool | None = None,
) -> Any:
    parameters = list(parameters)
    if max_norm == math.inf or norm_type == 0 or not are_plain([p.grad for p in parameters]):
        return clip(accelerator, parameters, max_norm, norm_type, foreach)
    return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, foreach=foreach)


@around("accelerate.accelerator:Accelerator.prepare_model")
def _check_and_prepare(
    prepare: Original,
    accelerator: Any,
    model: Any,
    device_placement: bool | None = None,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    is_alone = accelerator.state.backend != "wholeop"
    if placement.is_ours(accelerator.device) and _processes() != "1" and is_alone:
        raise RuntimeError(
            f"on the wholeop device, these {_processes()} processes would each train alone. "
            "Leave the backend unset, or choose the CPU with cpu=True or use_cpu=True."
        )
    if accelerator.device_placement if device_placement is None else device_placement:
        placement.warn_if_leaving(
            model,
            accelerator.device,
            "Accelerate",
            "import wholeop before making the Accelerator, and leave cpu=True out",
        )
    return prepare(accelerator, model, device_placement, *arguments, **keywords)

"""Where the training libraries put a model."""

import itertools
import warnings

import torch

NAME = "wholeop"


def device() -> torch.device:
    return torch.device(NAME, 0)


def is_ours(place: object) -> bool:
    """Takes whatever libraries call a device, as numbers and "disk"."""
    return isinstance(place, str | torch.device) and str(place).partition(":")[0] == NAME


def holds(model: torch.nn.Module) -> bool:
    tensors = itertools.chain(model.parameters(), model.buffers())
    return any(is_ours(tensor.device) for tensor in tensors)


def warn_if_leaving(model: torch.nn.Module, target: torch.device, mover: str, remedy: str) -> None:
    if not is_ours(target) and holds(model):
        warnings.warn(
            f"{mover} is moving a model from the wholeop device to {target}, and will run it "
            f"there. To stay on the device, {remedy}.",
            stacklevel=2,
        )

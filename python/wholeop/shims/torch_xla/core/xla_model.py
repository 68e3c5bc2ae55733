"""Stands for ``torch_xla.core.xla_model``."""

from typing import Any

import torch

import wholeop


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    return torch.device("wholeop", n or 0)


def mark_step(wait: bool = False) -> None:
    wholeop.sync(wait)


def wait_device_ops() -> None:
    wholeop.sync(wait=True)


def optimizer_step(
    optimizer: torch.optim.Optimizer,
    barrier: bool = False,
    optimizer_args: dict[str, Any] | None = None,
) -> Any:
    """Every optimizer step ends the program, whatever ``barrier`` says."""
    return optimizer.step(**(optimizer_args or {}))

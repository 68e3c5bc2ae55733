"""Stands for torch_xla under ``wholeop run``. It is not importable otherwise."""

import torch

import wholeop


def device(index: int | None = None) -> torch.device:
    return torch.device("wholeop", index or 0)


def sync(wait: bool = False) -> None:
    wholeop.sync(wait)

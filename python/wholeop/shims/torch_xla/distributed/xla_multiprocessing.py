"""Stands for ``torch_xla.distributed.xla_multiprocessing``."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _missing, _world, runtime


def spawn(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> None:
    """Calls ``fn(0, *args)`` in this process."""
    if nprocs not in (None, 1):
        raise _world.refuse(f"spawn asks for {nprocs} processes", "Pass nprocs=None.")
    fn(runtime.global_ordinal(), *args)


class MpModelWrapper:
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def to(self, device: torch.device | str) -> torch.nn.Module:
        return self._model.to(device)


class MpSerialExecutor:
    def run(self, fn: Callable[[], Any]) -> Any:
        return fn()


_missing.explain(__name__)

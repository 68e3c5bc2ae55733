"""Stands for ``torch_xla.distributed.xla_multiprocessing``."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from wholeop import engine
from wholeop._distributed import launching

from .. import _missing, _world, runtime


def spawn(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> None:
    """Calls ``fn(index, *args)`` in this process if it is the only one, or one of torchrun's."""
    count = (engine.targets.chips() or engine.torch_xla_devices()) if nprocs is None else nprocs
    if not 1 <= count <= engine.MOST_HOST_DEVICES:
        raise ValueError(f"nprocs must be from 1 to {engine.MOST_HOST_DEVICES}, not {nprocs}")
    if count == 1 or _world.size() > 1 or runtime.is_spmd():
        _world.join()
        fn(_world.local_rank(), *args)
        return
    with launching.loopback_store() as meeting:
        multiprocessing: Any = torch.multiprocessing
        multiprocessing.start_processes(_start, (meeting, count, fn, args), count, True, daemon)


def _start(
    index: int, meeting: dict[str, str], count: int, fn: Callable[..., Any], args: Sequence[Any]
) -> None:
    os.environ.update(meeting | launching.variables(index, count), CPU_NUM_DEVICES="1")
    torch.set_num_threads(max(torch.get_num_threads() // count, 1))
    joined = _world.join()
    fn(index, *args)
    if joined is not None:
        joined.flush()


class MpModelWrapper:
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def to(self, device: torch.device | str) -> torch.nn.Module:
        return self._model.to(device)


class MpSerialExecutor:
    def run(self, fn: Callable[[], Any]) -> Any:
        return fn()


_missing.explain(__name__)

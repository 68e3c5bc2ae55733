"""Stands for ``torch_xla.distributed.parallel_loader``. Batches move when they are asked for."""

from collections.abc import Sequence
from typing import Any, Self

import torch

from .. import _missing, _moving, _redirection, _steps
from . import spmd


class ParallelLoader:
    """One pass over the batches."""

    def __init__(
        self,
        cpu_loader: Any,
        devices: Sequence[torch.device | str],
        batchdim: int = 0,
        batches_per_execution: int = 1,
        loader_prefetch_size: int = 16,
        device_prefetch_size: int = 8,
        host_to_device_transfer_threads: int = 1,
        input_sharding: object = None,
    ) -> None:
        if len(devices) != 1:
            raise ValueError(f"a process has one device, so pass [device], not {len(devices)}")
        if batches_per_execution < 1:
            raise ValueError(f"batches_per_execution must be positive, not {batches_per_execution}")
        self.batches_per_execution = batches_per_execution
        self._device = _redirection.require_device(devices[0])
        self._sharding = input_sharding
        self._loader = cpu_loader
        self._batches = iter(cpu_loader)

    def per_device_loader(self, device: torch.device | str) -> "PerDeviceLoader":
        _redirection.require_device(device)
        return PerDeviceLoader(self)

    def per_device_samples(self) -> int:
        return len(self._loader)

    def close(self) -> None:
        self._batches = iter(())


class PerDeviceLoader:
    """Ends the step between batches, and after the last."""

    def __init__(self, loader: ParallelLoader) -> None:
        self._loader = loader
        self._count = 0

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return self._loader.per_device_samples()

    def __next__(self) -> Any:
        if self._count % self._loader.batches_per_execution == 0:
            _steps.sync()
        self._count += 1
        try:
            batch = next(self._loader._batches)
        except StopIteration:
            _steps.sync()
            raise
        with torch.no_grad():
            moved = _moving.moved(batch, self._loader._device)
        return spmd.with_sharding(moved, self._loader._sharding)

    next = __next__


class MpDeviceLoader:
    def __init__(self, loader: Any, device: torch.device | str, **kwargs: Any) -> None:
        self._loader = loader
        self._device = _redirection.require_device(device)
        self._settings = kwargs

    def __iter__(self) -> PerDeviceLoader:
        return PerDeviceLoader(ParallelLoader(self._loader, [self._device], **self._settings))

    def __len__(self) -> int:
        return len(self._loader)


_missing.explain(__name__)

"""Stands for ``torch_xla.core.xla_model``, with the calls that older releases had."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TextIO, TypeAlias

import torch

import wholeop
from wholeop import _native, engine

from .. import _missing, _moving, _redirection, _steps, _world, runtime
from .._barrier import optimization_barrier_ as optimization_barrier_
from ..distributed import spmd
from ._channels import recv as recv
from ._channels import send as send
from ._collectives import *  # noqa: F403
from ._collectives import Groups, reduce_gradients

_Device: TypeAlias = torch.device | str | None

mark_step = _steps.sync


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    return _redirection.device_at(n or 0)


def get_xla_supported_devices(
    devkind: str | int | None = None, max_devices: int | None = None
) -> list[str]:
    is_other_kind = isinstance(devkind, str) and devkind != runtime.device_type()
    return [] if is_other_kind else ["xla:0"]


def xla_real_devices(devices: Sequence[_Device] | None = None) -> list[str]:
    return [f"{xla_device_hw(device)}:0" for device in devices or [None]]


def xla_device_hw(device: _Device = None) -> str:
    _redirection.require_device(device)
    return runtime.device_type()


def xla_device_kind(device: _Device = None) -> str:
    _redirection.require_device(device)
    return str(_native.with_engine(lambda running: running.device_kind()))


def is_xla_tensor(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "wholeop"


def xrt_world_size(defval: int = 1) -> int:
    return runtime.world_size()


def get_ordinal(defval: int = 0) -> int:
    return runtime.global_ordinal()


def get_local_ordinal(defval: int = 0) -> int:
    return runtime.local_ordinal()


def is_master_ordinal(local: bool = True) -> bool:
    return (runtime.local_ordinal() if local else runtime.global_ordinal()) == 0


def master_print(
    *args: object, fd: TextIO | None = None, local: bool = False, flush: bool = False
) -> None:
    if is_master_ordinal(local):
        print(*args, file=fd, flush=flush)


def wait_device_ops(devices: Sequence[_Device] = ()) -> None:
    wholeop.sync(wait=True)


def unlazy(tensors: Iterable[torch.Tensor]) -> None:
    wholeop.sync(wait=True)


def add_step_closure(
    closure: Callable[..., object], args: Sequence[Any] = (), run_async: bool = False
) -> None:
    """It runs at the end of the next ``torch_xla.sync``, on that thread."""
    _steps.closures.append(functools.partial(closure, *args))


def optimizer_step(
    optimizer: torch.optim.Optimizer,
    barrier: bool = False,
    optimizer_args: dict[str, Any] | None = None,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Any:
    """Every optimizer step ends the program. With ``barrier``, the step's closures run too."""
    reduce_gradients(optimizer, groups)
    loss = optimizer.step(**(optimizer_args or {}))
    if barrier:
        _steps.sync()
    return loss


def _fetch_gradients(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """Private in torch_xla, but its guide to mixed precision calls it."""
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    return [p.grad.detach() for p in parameters if p.grad is not None]


def save(
    data: Any, file_or_path: Any, master_only: bool = True, global_master: bool = False
) -> None:
    """The file holds CPU tensors."""
    wholeop.sync()
    with torch.no_grad():
        on_host = _moving.moved(data, "cpu")
    # Under SPMD each process is the master replica, and yet only one may write.
    if not master_only or (_world.rank() if global_master else _world.local_rank()) == 0:
        torch.save(on_host, file_or_path)


def send_cpu_data_to_device(datas: Any, device: _Device, input_sharding: object = None) -> Any:
    """As in torch_xla, a lone tensor comes back in a list."""
    listed = [datas] if isinstance(datas, torch.Tensor) else datas
    return spmd.with_sharding(
        _moving.moved(listed, _redirection.require_device(device)), input_sharding
    )


def get_stablehlo(tensors: Sequence[torch.Tensor] | None = None) -> str:
    """With no tensors, the program of all that are pending."""
    if isinstance(tensors, torch.Tensor) or tensors:
        return wholeop.stablehlo(tensors)
    return str(torch.ops.wholeop.pending_text())


def get_stablehlo_bytecode(tensors: Sequence[torch.Tensor] | None = None) -> bytes:
    tools, text = engine.mlir_tools(), get_stablehlo(tensors)
    return bytes(tools.to_artifact(text, tools.oldest_version(text), locations=False))


def get_rng_state(device: _Device = None) -> int:
    """The seed, and above its 64 bits, how far the generator has advanced."""
    _redirection.require_device(device)
    seed, offset = _native.random_state()
    return offset << 64 | seed


def set_rng_state(seed: int, device: _Device = None) -> None:
    _redirection.require_device(device)
    _native.set_random_state(int(seed) % 2**64, max(int(seed), 0) >> 64)


@contextlib.contextmanager
def fork_rng(device: _Device = None, enabled: bool = True) -> Iterator[None]:
    state = get_rng_state(device)
    try:
        yield
    finally:
        if enabled:
            set_rng_state(state)


def get_memory_info(device: _Device = None) -> dict[str, int]:
    """The limit is the host's memory, so it is given only where the CPU is the platform."""
    _redirection.require_device(device)
    info = {
        "bytes_used": torch.accelerator.memory_allocated(),
        "peak_bytes_used": torch.accelerator.max_memory_allocated(),
    }
    if runtime.device_type() == "CPU":
        info["bytes_limit"] = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return info


class RateTracker:
    """Counts per second: ``rate`` since it was last asked, smoothed, and ``global_rate`` in all."""

    def __init__(self, smooth_factor: float | None = None) -> None:
        default = float(os.environ.get("RATE_TRACKER_SMOOTHING", 0.4))
        self._smoothing = default if smooth_factor is None else smooth_factor
        self._start = self._asked_at = time.perf_counter()
        self._total = self._total_when_asked = 0.0
        self._rate: float | None = None

    def add(self, count: float) -> None:
        self._total += count

    def rate(self) -> float:
        now = time.perf_counter()
        if now > self._asked_at:
            latest = (self._total - self._total_when_asked) / (now - self._asked_at)
            earlier = latest if self._rate is None else self._rate
            self._rate = latest + self._smoothing * (earlier - latest)
            self._asked_at, self._total_when_asked = now, self._total
        return self._rate or 0.0

    def global_rate(self) -> float:
        elapsed = time.perf_counter() - self._start
        return self._total / elapsed if elapsed > 0 else 0.0


_missing.explain(__name__)

"""Routes the storage methods that expect addressable memory through a copy on the CPU."""

import functools
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions

_Method = Callable[..., Any]


def install() -> None:
    for name in ("_write_file", "__iter__"):
        _override(name, _reading)
    for name in ("_set_from_file", "_byteswap"):
        _override(name, _writing)
    for name in ("_share_fd_cpu_", "_share_filename_cpu_"):
        _override(name, _refusing)
    ForkingPickler.register(torch.UntypedStorage, _reduce_for_another_process)


def _is_ours(storage: torch.UntypedStorage) -> bool:
    return storage.device.type == "wholeop"


def _override(name: str, on_device: _Method) -> None:
    original = getattr(torch.UntypedStorage, name)

    @functools.wraps(original)
    def method(storage: torch.UntypedStorage, *arguments: Any, **keywords: Any) -> Any:
        call = functools.partial(on_device, original) if _is_ours(storage) else original
        return call(storage, *arguments, **keywords)

    setattr(torch.UntypedStorage, name, method)


def _on_host(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    host = torch.UntypedStorage(storage.nbytes(), device="cpu")
    host.copy_(storage)
    return host


def _reading(original: _Method, storage: torch.UntypedStorage, *arguments: Any) -> Any:
    return original(_on_host(storage), *arguments)


def _writing(original: _Method, storage: torch.UntypedStorage, *arguments: Any) -> Any:
    host = _on_host(storage)
    result = original(host, *arguments)
    storage.copy_(host)
    return storage if result is host else result


def _refusing(*_: object) -> None:
    raise RuntimeError("a wholeop storage cannot be put in shared memory; move it to the CPU first")


def _reduce_for_another_process(storage: torch.UntypedStorage) -> Any:
    """The other process has a device of its own, so it gets a copy."""
    if _is_ours(storage):
        return _rebuild, (bytearray(_as_tensor(_on_host(storage)).numpy()),)
    return reductions.reduce_storage(storage)


def _as_tensor(host: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(host)


def _rebuild(data: bytearray) -> torch.UntypedStorage:
    storage = torch.UntypedStorage(len(data), device="wholeop")
    if data:
        storage.copy_(torch.frombuffer(data, dtype=torch.uint8).untyped_storage())
    return storage

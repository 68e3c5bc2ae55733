"""Stands for ``torch_xla.runtime``."""

import os

from wholeop import _native
from wholeop.engine import targets

from . import _missing, _redirection, _world

_is_spmd = False


def device_type() -> str:
    chosen = targets.expected()
    return "PLUGIN" if os.sep in chosen or "." in chosen else chosen.upper()


def set_device_type(pjrt_device: str) -> None:
    """It counts only before the device is first used."""
    os.environ["PJRT_DEVICE"] = pjrt_device


def world_size() -> int:
    """Of replicas. Under SPMD, all processes together are one."""
    return 1 if is_spmd() else _world.size()


def global_ordinal() -> int:
    return 0 if is_spmd() else _world.rank()


def local_ordinal() -> int:
    return 0 if is_spmd() else _world.local_rank()


def addressable_device_count() -> int:
    return 1


def local_device_count() -> int:
    return 1 if is_spmd() else _world.local_size()


def addressable_runtime_device_count() -> int:
    return int(_native.with_engine(lambda engine: engine.device_count()))


def global_runtime_device_count() -> int:
    return _world.size() * addressable_runtime_device_count()


def host_index() -> int:
    return _world.rank() // _world.local_size()


global_device_count = world_size
process_count = _world.size
process_index = _world.rank
local_process_count = _world.local_size


def runtime_device_attributes(device: str) -> dict[str, object]:
    _redirection.require_device(device)
    return {"name": f"{device_type()}:0"}


def global_runtime_device_attributes() -> list[dict[str, object]]:
    return [{"name": f"{device_type()}:{i}"} for i in range(global_runtime_device_count())]


def using_pjrt() -> bool:
    return True


def is_bf16_supported() -> bool:
    return True


def use_spmd(auto: bool = False) -> None:
    global _is_spmd
    _is_spmd = True


def is_spmd() -> bool:
    return _is_spmd or os.environ.get("XLA_USE_SPMD") in ("1", "true")


def initialize_cache(path: str | os.PathLike[str], readonly: bool = False) -> None:
    from wholeop.engine import cache

    cache.use_folder(path, read_only=readonly)


_missing.explain(__name__)

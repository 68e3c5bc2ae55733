"""Stands for ``torch_xla.runtime``."""

import os

from . import _missing, _redirection, _world

_is_spmd = False


def device_type() -> str:
    chosen = os.environ.get("WHOLEOP_PLATFORM") or os.environ.get("PJRT_DEVICE") or "CPU"
    return "PLUGIN" if os.sep in chosen or "." in chosen else chosen.upper()


def set_device_type(pjrt_device: str) -> None:
    """It counts only before the device is first used."""
    os.environ["PJRT_DEVICE"] = pjrt_device


def world_size() -> int:
    _world.require_alone()
    return 1


def global_ordinal() -> int:
    _world.require_alone()
    return 0


process_count = local_process_count = world_size
global_device_count = local_device_count = addressable_device_count = world_size
global_runtime_device_count = addressable_runtime_device_count = world_size
local_ordinal = process_index = host_index = global_ordinal


def runtime_device_attributes(device: str) -> dict[str, object]:
    _redirection.require_device(device)
    return {"name": f"{device_type()}:0"}


def global_runtime_device_attributes() -> list[dict[str, object]]:
    return [runtime_device_attributes("xla")]


def using_pjrt() -> bool:
    return True


def is_bf16_supported() -> bool:
    return True


def use_spmd(auto: bool = False) -> None:
    global _is_spmd
    _world.require_alone()
    _is_spmd = True


def is_spmd() -> bool:
    return _is_spmd or os.environ.get("XLA_USE_SPMD") in ("1", "true")


def initialize_cache(path: str | os.PathLike[str], readonly: bool = False) -> None:
    from wholeop.engine import cache

    cache.use_folder(path, read_only=readonly)


_missing.explain(__name__)

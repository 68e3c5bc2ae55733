"""``torch.wholeop``: what PyTorch expects of a device's module, as ``torch.cuda`` is to CUDA."""

import contextlib
import struct

import torch
from torch import Event as Event
from torch import Stream as Stream
from torch.accelerator import current_stream as current_stream
from torch.accelerator import empty_cache as empty_cache
from torch.accelerator import max_memory_allocated as max_memory_allocated
from torch.accelerator import max_memory_reserved as max_memory_reserved
from torch.accelerator import memory_allocated as memory_allocated
from torch.accelerator import memory_reserved as memory_reserved
from torch.accelerator import memory_stats as memory_stats
from torch.accelerator import reset_accumulated_memory_stats as reset_accumulated_memory_stats
from torch.accelerator import reset_peak_memory_stats as reset_peak_memory_stats
from torch.accelerator import set_stream as set_stream

from wholeop import _native

# Activation checkpointing restores the generator only for a device that says this.
_initialized = True

_STATE = struct.Struct("<QQ")  # seed, offset


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _lazy_init() -> None:
    """Without this, torch 2.11 takes the device for unused, and does not synchronize it."""


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: torch.device | str | int) -> None:
    torch.accelerator.set_device_index(device)


def get_device_name(device: object = None) -> str:
    return "wholeop"


default_stream = current_stream


def stream(stream: Stream | None) -> contextlib.AbstractContextManager[None]:
    """All streams are the one stream."""
    return contextlib.nullcontext()


def device(device: object) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def synchronize(device: object = None) -> None:
    _native.sync(True)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def manual_seed(seed: int) -> None:
    _native.set_random_state(int(seed) % 2**64, 0)


def seed() -> None:
    manual_seed(torch.Generator().seed())


manual_seed_all = manual_seed
seed_all = seed


def initial_seed() -> int:
    return _native.random_state()[0]


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: list[torch.Tensor]) -> None:
    (state,) = new_states
    set_rng_state(state)


def get_rng_state(device: object = None) -> torch.Tensor:
    return torch.tensor(list(_STATE.pack(*_native.random_state())), dtype=torch.uint8, device="cpu")


def set_rng_state(new_state: torch.Tensor, device: object = None) -> None:
    if new_state.dtype != torch.uint8 or new_state.shape != (_STATE.size,):
        raise ValueError(
            f"the state must be {_STATE.size} bytes from get_rng_state, "
            f"not {new_state.dtype} of shape {tuple(new_state.shape)}"
        )
    _native.set_random_state(*_STATE.unpack(bytes(new_state.tolist())))


def _is_in_bad_fork() -> bool:
    """``torch.manual_seed``, which each data loader worker calls, then leaves the device alone."""
    try:
        _native.random_state()
    except RuntimeError:
        return True
    return False

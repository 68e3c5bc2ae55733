"""``torch.wholeop``: what PyTorch expects of a device's module, as ``torch.cuda`` is to CUDA."""

import contextlib
import struct

import torch

from wholeop import _native

# Activation checkpointing restores the generator only for a device that says this.
_initialized = True

_STATE = struct.Struct("<QQ")  # seed, offset


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def device(device: object) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def synchronize(device: object = None) -> None:
    _native.sync(True)


def get_amp_supported_dtype() -> list[torch.dtype]:
    """None, so ``torch.autocast("wholeop")`` warns and stays off."""
    return []


def manual_seed(seed: int) -> None:
    _native.set_random_state(int(seed) % 2**64, 0)


manual_seed_all = manual_seed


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
    return False

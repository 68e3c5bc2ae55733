"""Function modes whose lives do not nest with the script's own ``with`` blocks."""

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack


def add(mode: TorchFunctionMode) -> None:
    """Beneath the modes of open blocks, each of which pops the top one when it ends."""
    modes = _get_current_function_mode_stack()
    # The mode of set_default_device insists on the very bottom.
    default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    modes.insert(1 if modes and modes[0] is default else 0, mode)
    _replace(modes)


def remove(mode: TorchFunctionMode) -> None:
    modes = _get_current_function_mode_stack()
    if mode in modes:
        modes.remove(mode)
        _replace(modes)


def _replace(modes: list[TorchFunctionMode]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)

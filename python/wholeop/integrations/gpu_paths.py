"""Keeps PyTorch on the CPU's path, where it takes any registered device for a GPU."""

from types import ModuleType

from wholeop.integrations import placement
from wholeop.integrations.patching import Original, around


def adapt_data_parallel(module: ModuleType) -> None:
    """``nn.DataParallel`` would move a CPU model to the device, or refuse it."""

    @around(module, "_get_available_device_type")
    def unless_ours(available: Original) -> object:
        found = available()
        return None if found == placement.NAME else found


def adapt_averaging(module: ModuleType) -> None:
    """The GPU's path of ``AveragedModel`` fails on integer buffers."""

    @around(module, "_get_foreach_kernels_supported_devices")
    def without_ours(supported: Original) -> list[str]:
        return [name for name in supported() if name != placement.NAME]

"""Finds this machine's accelerators and their plugins. It loads no library, and starts nothing."""

import importlib.metadata
import importlib.util
import itertools
import os
from pathlib import Path

INSTALL_CUDA = 'pip install "wholeop[cuda]", or in a clone, pip install ".[cuda]"'

_ROOT = Path("/")
_GOOGLE = "0x1ae0"
# Its other PCI devices are the disks and network cards of any cloud machine.
_TPUS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x007c", "0x0083"}


def nvidia_cards() -> int:
    """How many this process may use."""
    count = len(list(_ROOT.glob("dev/nvidia[0-9]*")))
    if not count and (_ROOT / "usr/lib/wsl/lib/libcuda.so.1").exists():
        count = 1  # Under Windows, all cards are behind one device file.
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return count
    names = (name.strip() for name in visible.split(","))
    return min(count, len(list(itertools.takewhile(lambda x: x and x[0] != "-", names))))


def has_tpu() -> bool:
    return any(
        vendor.read_text().strip() == _GOOGLE
        and vendor.with_name("device").read_text().strip() in _TPUS
        for vendor in _ROOT.glob("sys/bus/pci/devices/*/vendor")
    )


def plugins() -> list[str]:
    """The modules of the PJRT plugins that are installed for JAX."""
    return [plugin.value for plugin in importlib.metadata.entry_points(group="jax_plugins")]


def has_plugin(name: str) -> bool:
    return any(name in plugin for plugin in plugins())


def accelerator() -> str | None:
    """The platform whose device and plugin are both here, of those that can be told so."""
    if nvidia_cards() and has_plugin("cuda"):
        return "cuda"
    if (_ROOT / "dev/kfd").exists() and has_plugin("rocm"):
        return "rocm"
    if importlib.util.find_spec("libtpu") is not None and has_tpu():
        return "tpu"
    return None

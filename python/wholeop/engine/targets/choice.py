"""Starts the PJRT client that a setting asks for: by a platform's name, or by a plugin's path."""

import ctypes
import hashlib
import os
import re
import struct
import warnings
from pathlib import Path

import jax
from jax._src import cloud_tpu_init, xla_bridge
from jaxlib import xla_client

from wholeop.engine.targets import BY_PATH, GENERIC, cpu, cuda, hardware, host
from wholeop.engine.targets.generic import Settings, Target

# What "gpu" stands for: the first of these that is installed.
_GPUS = ("cuda", "rocm", "oneapi")
_INSTALL = {
    "cuda": hardware.INSTALL_CUDA + ' (for an older driver, "jax[cuda12]=={version}")',
    "rocm": 'pip install "jax[rocm7-local]=={version}"',
    "tpu": 'pip install "jax[tpu]=={version}"',
}


def default(settings: Settings) -> Target:
    """Starts the accelerator whose plugin is installed, and with none, the CPU."""
    name = hardware.accelerator()
    # Only another maker's plugin can tell whether its device is here.
    if name is None and any(not re.search("cuda|rocm", each) for each in hardware.plugins()):
        name = min(set(_known()) - {"cpu", "cuda", "rocm", "tpu"}, default=None)
    if name is not None:
        return start("PJRT_DEVICE is unset (set it to CPU for the CPU)", name, settings)
    if hardware.nvidia_cards():
        warnings.warn(
            "wholeop runs on the CPU, though this machine has an NVIDIA GPU, because the CUDA "
            f"plugin is not installed. Run: {hardware.INSTALL_CUDA}. To stay on the CPU without "
            "this warning, set PJRT_DEVICE=CPU.",
            stacklevel=2,
        )
    return cpu.start(settings)


def start(variable: str, value: str, settings: Settings) -> Target:
    """Starts that platform and no other, or raises a ValueError that names ``variable``."""
    if value.lower() == "cpu":
        return cpu.start(settings)
    if value.lower() == GENERIC:
        return Target(GENERIC, host.client(host.threads(), settings.host_devices))
    try:
        is_path = os.sep in value or "." in value
        target = _by_path(Path(value).expanduser()) if is_path else _by_name(value.lower())
        if target.client is None or not target.client.local_devices():
            raise RuntimeError("its plugin finds no device")
    except (OSError, RuntimeError, ValueError) as error:
        raise ValueError(f"{variable}: cannot start {value!r}: {error}") from None
    return target


def _known() -> dict[str, str]:
    """JAX's names of the platforms, by their names in lower case."""
    # JAX's public get_backend obeys JAX_PLATFORMS, and without that starts every backend. This only
    # lets the installed plugins say how they are started.
    xla_bridge._discover_and_register_pjrt_plugins()
    return {key.lower(): key for key in xla_bridge._backend_factories}


def _by_name(name: str) -> Target:
    known = _known()
    if name == "gpu":
        name = next((each for each in _GPUS if each in known), "cuda")
    # JAX lists the TPU whether or not its plugin is there.
    if name not in known or (name == "tpu" and cloud_tpu_init.get_tpu_library_path() is None):
        raise RuntimeError(_why_missing(name, others=set(known) - {"cpu", "cuda", "tpu"}))
    # One client serves us and the user's JAX, whichever comes first: a client may take most of a
    # GPU's memory, or the whole of a TPU.
    with xla_bridge._backend_lock:
        client = xla_bridge._backends.get(known[name])
        if client is None:
            registration = xla_bridge._backend_factories[known[name]]
            options = {"options": cuda.first_options()} if name == "cuda" else {}
            client = registration.factory(**options)
            registration.factory = lambda **_: client
    return cuda.Cuda(client) if name == "cuda" else Target(name, client)


def _why_missing(name: str, others: set[str]) -> str:
    if name not in _INSTALL:
        names = ", ".join(["CPU", "CUDA", "TPU", *sorted(other.upper() for other in others)])
        return (
            f"no installed plugin has that name. Give one of {names}, or the path of a PJRT "
            "plugin, or install that platform's plugin for JAX."
        )
    command = _INSTALL[name].format(version=jax.__version__)
    for plugin in hardware.plugins():
        if name in plugin:
            return (
                f"{plugin} is installed, but did not load; JAX has logged why. Check the "
                f"device and its driver. For a plugin that matches this JAX, run: {command}"
            )
    return f"the {name.upper()} plugin is not installed. Run: {command}"


def _by_path(path: Path) -> Target:
    path = path.resolve()
    _check_plugin(path)
    # jaxlib knows a plugin by a name. With one of our own, the user's JAX never sees it.
    key = "wholeop_" + hashlib.sha256(bytes(path)).hexdigest()[:8]
    if not xla_client.pjrt_plugin_loaded(key):
        xla_client.load_pjrt_plugin_dynamically(key, str(path))
    if not xla_client.pjrt_plugin_initialized(key):
        xla_client.initialize_pjrt_plugin(key)
    # Whatever it calls itself, it has its own table of FFI handlers, and ours are not in that.
    return Target(BY_PATH, xla_client.make_c_api_client(key))


def _check_plugin(path: Path) -> None:
    """jaxlib explains some of these faults poorly, and crashes on the others."""
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise RuntimeError(f"{path} {problem}. Give the path of a PJRT plugin's shared library.")
    if _is_cut_short(path):
        raise RuntimeError(f"{path} is cut short. Copy or install it again.")
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise RuntimeError(f"it cannot be loaded as a shared library: {error}") from None
    if not hasattr(library, "GetPjrtApi"):
        raise RuntimeError("this library is not a PJRT plugin, since it exports no GetPjrtApi")
    library.GetPjrtApi.restype = ctypes.c_void_p
    if library.GetPjrtApi() is None:
        raise RuntimeError("its GetPjrtApi returned a null pointer")


def _is_cut_short(path: Path) -> bool:
    """Whether a 64-bit ELF file ends before its section headers. Loading one ends in SIGBUS."""
    with path.open("rb") as file:
        header = file.read(64)
    if len(header) < 64 or not header.startswith(b"\x7fELF\x02\x01"):
        return False
    offset, size, count = struct.unpack("<40xQ10xHH2x", header)
    return bool(path.stat().st_size < offset + size * count)

"""Turns a module into an executable, through the cache on disk."""

import hashlib
import importlib.metadata
import os
from typing import Any

import jaxlib.version
import numpy as np
from jaxlib import xla_client

from wholeop import _native
from wholeop.engine import cache, host, progress

# Without this, results in half types skip their rounding.
_OPTIONS: dict[str, str | bool] = {"xla_allow_excess_precision": False}
_CPU_OPTIONS: dict[str, str | bool] = {
    # The algebraic simplifier changes values: it makes 41 / 41 less than 1 by multiplying with a
    # reciprocal, regroups constants, and cancels log(exp(x)). Without it to clean up, the reshape
    # mover never settles, and can add so many ops that the compiler overflows its stack.
    "xla_disable_hlo_passes": "algsimp,reshape-mover",
    # The library's reductions, which are on by default, drop NaN from a maximum.
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
    ),
    # Without this, weights are copied before they are updated in place.
    "xla_cpu_copy_insertion_use_region_analysis": True,
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}


class Compiler:
    def __init__(self, platform: str, client: Any, threads: int) -> None:
        self._client = client
        device = client.local_devices()[0]
        self._overrides = list((_OPTIONS | (_CPU_OPTIONS if platform == "cpu" else {})).items())
        features = host.features() if platform == "cpu" else device.device_kind
        # Our options and kernels are in the module itself, which calls kernels by name.
        self._setting = features and [
            importlib.metadata.version("wholeop"),
            jaxlib.version.__version__,
            client.platform_version,
            features,
            max(threads, len(client.local_devices())),
            self._overrides,
            [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")],
        ]

    def executable(self, module: str, devices: list[Any], replicas: int) -> tuple[Any, bool]:
        """Also gives whether it came from the cache. Devices that are no replicas are a mesh."""
        numbers = np.array([device.id for device in devices]).reshape(replicas, -1)
        placement = xla_client.DeviceList(tuple(devices)), self._options(numbers)
        store = cache.current if self._setting else None
        if store is None:
            return self._compile(module, placement), False
        facts = repr([self._setting, _native.active_variant(), numbers.tolist()])
        key = hashlib.sha256(f"{facts}\n{module}".encode()).hexdigest()
        if (content := store.read(key)) is not None:
            try:
                return self._client.deserialize_executable(content, *placement), True
            except RuntimeError as error:
                store.complain(f"has an entry that XLA cannot load: {error}")
        executable = self._compile(module, placement)
        try:
            store.write(key, executable.serialize())
        except RuntimeError as error:
            store.complain(f"cannot store a program of this platform: {error}")
        return executable, False

    def _compile(self, module: str, placement: tuple[Any, Any]) -> Any:
        count = module.count('"stablehlo.')
        with progress.shown(f"compiling a program of {count:,} ops"):
            return self._client.compile_and_load(module, *placement)

    def _options(self, devices: np.ndarray[Any, Any]) -> Any:
        options = xla_client.CompileOptions()
        options.env_option_overrides = self._overrides
        if devices.any():
            options.num_replicas, options.num_partitions = devices.shape
            options.device_assignment = xla_client.DeviceAssignment.create(devices)
        if devices.shape[1] > 1:
            options.executable_build_options.use_spmd_partitioning = True
            options.executable_build_options.use_shardy_partitioner = True
        return options

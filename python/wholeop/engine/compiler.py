"""Turns a module into an executable, through the cache on disk."""

import hashlib
import importlib.metadata
import os
from typing import Any

import jaxlib.version
import numpy as np
from jaxlib import xla_client

from wholeop.engine import cache, progress
from wholeop.engine.targets.generic import Target

# Without this, results in half types skip their rounding.
_OPTIONS: dict[str, str | bool] = {"xla_allow_excess_precision": False}


class Compiler:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._client = target.client
        # Our options and kernels are in the module itself, which calls kernels by name.
        self._setting = [
            importlib.metadata.version("wholeop"),
            jaxlib.version.__version__,
            target.client.platform_version,
            [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")],
        ]

    def executable(self, module: str, devices: list[Any], replicas: int) -> tuple[Any, bool]:
        """Also gives whether it came from the cache. Devices that are no replicas are a mesh."""
        self._target.before_compile(module, self.alone)
        options = options_for(self._target, devices, replicas)
        placement = xla_client.DeviceList(tuple(devices)), options
        fingerprint = self._target.fingerprint()
        store = cache.current if fingerprint else None
        if store is None:
            return self._compile(module, placement), False
        numbers = [device.id for device in devices]
        facts = repr([self._setting, _overrides(self._target), fingerprint, numbers, replicas])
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

    def alone(self, module: str) -> Any:
        """An executable for the first device, with no cache."""
        device = self._client.local_devices()[0]
        placement = xla_client.DeviceList((device,)), options_for(self._target, [device], 1)
        return self._client.compile_and_load(module, *placement)

    def _compile(self, module: str, placement: tuple[Any, Any]) -> Any:
        count = module.count('"stablehlo.')
        with progress.shown(f"compiling a program of {count:,} ops"):
            return self._client.compile_and_load(module, *placement)


def options_for(target: Target, devices: list[Any], replicas: int) -> Any:
    numbers = np.array([device.id for device in devices]).reshape(replicas, -1)
    options = xla_client.CompileOptions()
    options.env_option_overrides = _overrides(target)
    if numbers.any():
        options.num_replicas, options.num_partitions = numbers.shape
        options.device_assignment = xla_client.DeviceAssignment.create(numbers)
    if numbers.shape[1] > 1:
        options.executable_build_options.use_spmd_partitioning = True
        options.executable_build_options.use_shardy_partitioner = True
    return options


def _overrides(target: Target) -> list[tuple[str, str | bool]]:
    return list((_OPTIONS | target.compile_options()).items())

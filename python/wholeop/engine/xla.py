"""Compiles and runs modules on one PJRT device. The extension calls this, under its lock."""

import os
from collections.abc import Callable
from operator import methodcaller
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np
from jaxlib import xla_client

from wholeop import _native
from wholeop.engine import allocator, mlir, shutdown
from wholeop.engine.platforms import Platform

_DTYPES: dict[str, np.dtype[Any]] = {
    "i1": np.dtype(bool),
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"complex<f{bits}>": np.dtype(f"complex{2 * bits}") for bits in (32, 64)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
}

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


# In characters: a whole step, which takes far longer to compile than its pages take to fault in.
_LARGE_MODULE = 100_000


class _Program(NamedTuple):
    """Neither of these runs any bytecode. jaxlib's other ways to unpack results do."""

    execute: Callable[[list[Any]], Any]
    unpack: Callable[[Any], list[Any]]


class Engine:
    def __init__(self, platform: Platform, observers: list[Callable[[str], None]]) -> None:
        self.platform = platform.name
        self._observers = observers
        self._process = os.getpid()
        self._client = platform.client
        self._device = self._client.local_devices()[0]
        self._sharding = jax.sharding.SingleDeviceSharding(self._device)
        self._running: list[Any] = []
        for target, kernel_platform, handler in _native.kernel_handlers():
            if kernel_platform == self.platform:
                jax.ffi.register_ffi_target(target, handler, platform=kernel_platform)

    def upload(self, data: memoryview, dtype: str, shape: list[int]) -> Any:
        self._admit_caller()
        array = np.frombuffer(data, _DTYPES[dtype]).reshape(shape)
        allocator.expect(array.nbytes)
        # Left to its defaults, this would alias the caller's memory and narrow 64-bit types.
        return xla_client.batched_device_put(
            jax.core.ShapedArray(array.shape, array.dtype),
            self._sharding,
            [array],
            [self._device],
            force_copy=True,
            host_buffer_semantics=xla_client.HostBufferSemantics.IMMUTABLE_ONLY_DURING_CALL,
            enable_x64=True,
        )

    def download(self, buffer: Any, data: memoryview) -> None:
        self._admit_caller()
        # The view must not outlive this call, since it would keep the buffer from being donated.
        view = np.asarray(buffer)
        np.frombuffer(data, view.dtype).reshape(view.shape)[...] = view

    def compile(self, module: str, emitted: str) -> _Program:
        self._admit_caller()
        if self._observers:
            text = mlir.pretty(emitted)
            for observer in self._observers:
                observer(text)
        options = xla_client.CompileOptions()
        overrides = _OPTIONS | (_CPU_OPTIONS if self.platform == "cpu" else {})
        options.env_option_overrides = list(overrides.items())
        executable = self._client.compile_and_load(
            module, xla_client.DeviceList((self._device,)), options
        )
        # What earlier programs freed seldom fits a new one's blocks, and would stay resident.
        if len(module) > _LARGE_MODULE:
            allocator.release_gaps()
        if self.platform == "cpu":
            needs = executable.get_compiled_memory_stats()
            fresh = needs.output_size_in_bytes - needs.alias_size_in_bytes
            allocator.expect(fresh + needs.temp_size_in_bytes)
        types = (jax.core.ShapedArray(shape, _DTYPES[name]) for shape, name in mlir.results(module))
        handlers = [
            xla_client.array_result_handler(kind, self._sharding, committed=True, _skip_checks=True)
            for kind in types
        ]
        return _Program(executable.execute_sharded, methodcaller("consume_with_handlers", handlers))

    def run(self, program: _Program, arguments: list[Any], results: list[Any]) -> None:
        """Appends one list, of the outputs, to ``results``."""
        self._admit_caller()
        # No bytecode runs between the execution and the append, so a signal handler cannot raise
        # there and lose the results of a program that has used up its donated inputs.
        results.extend(map(program.unpack, map(program.execute, [arguments])))
        if self.platform != "cpu":
            self._running = results[0]
            return
        try:
            results[0][0].block_until_ready()
        except RuntimeError:
            results.clear()
            raise

    def wait(self) -> None:
        running, self._running = self._running, []
        for buffer in running:
            buffer.block_until_ready()

    def pretty(self, module: str) -> str:
        return mlir.pretty(module)

    def _admit_caller(self) -> None:
        shutdown.note_thread()
        if os.getpid() != self._process:
            raise RuntimeError(
                "wholeop cannot be used in a forked child once its parent has used it, since "
                "XLA's threads do not survive a fork. Use the 'spawn' start method."
            )

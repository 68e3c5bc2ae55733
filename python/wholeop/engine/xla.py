"""Compiles and runs modules on one PJRT device. The extension calls this, under its lock."""

import ctypes
import os
import threading
from collections.abc import Callable
from operator import methodcaller
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np
from jaxlib import xla_client

from wholeop import _native
from wholeop.engine import allocator, differences, host, mlir, shutdown
from wholeop.engine.compiler import Compiler
from wholeop.engine.platforms import Platform

_DTYPES: dict[str, np.dtype[Any]] = {
    "i1": np.dtype(bool),
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"complex<f{bits}>": np.dtype(f"complex{2 * bits}") for bits in (32, 64)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
}

# In characters: a whole step, which takes far longer to compile than its pages take to fault in.
_LARGE_MODULE = 100_000


class _Program(NamedTuple):
    module: str
    results: list[tuple[list[int], str]]
    was_stored: bool
    # Neither of these runs any bytecode. jaxlib's other ways to unpack results do.
    execute: Callable[[list[Any]], Any]
    unpack: Callable[[Any], list[Any]]


class _Client:
    """XLA's pools cannot be resized, so a client gives way to the next when the threads change."""

    def __init__(self, number: int, platform: Platform, threads: host.Threads) -> None:
        self.number = number
        self.threads = threads
        self.device = platform.client.local_devices()[0]
        self.sharding = jax.sharding.make_single_device_sharding(self.device)
        self.compiler = Compiler(platform.name, platform.client, threads.number)


class Engine:
    def __init__(self, platform: Platform, observers: list[Callable[[str], None]]) -> None:
        self.platform = platform.name
        self.observers = observers
        self._process = os.getpid()
        self._client = _Client(0, platform, host.threads())
        self._running: list[Any] = []
        for target, kernel_platform, handler in _native.kernel_handlers():
            if kernel_platform == self.platform:
                jax.ffi.register_ffi_target(target, handler, platform=kernel_platform)

    def follow_threads(self) -> int:
        """Gives the number of the client to use now.

        Only the main thread is followed. Autograd's keep the count that they started with.
        """
        self.admit_caller()
        if self.platform == "cpu" and threading.current_thread() is threading.main_thread():
            wanted = host.threads()
            if wanted != self._client.threads:
                platform = Platform("cpu", host.client(wanted))
                self._client = _Client(self._client.number + 1, platform, wanted)
        return self._client.number

    def take_over(self, held: Any) -> Any:
        """Moves an earlier client's buffer or program to this one."""
        if isinstance(held, _Program):
            # An executable that was read from the cache serializes without its code.
            return self.compile(held.module, held.results)
        return self._put(self._view(held))

    def upload(self, data: memoryview, dtype: str, shape: list[int]) -> Any:
        self.admit_caller()
        return self._put(np.frombuffer(data, _DTYPES[dtype]).reshape(shape))

    def download(self, buffer: Any, data: memoryview) -> None:
        self.admit_caller()
        # The view must not outlive this call, since it would keep the buffer from being donated.
        view = self._view(buffer)
        np.frombuffer(data, view.dtype).reshape(view.shape)[...] = view

    def address(self, buffer: Any) -> int:
        return int(buffer.block_until_ready().unsafe_buffer_pointer())

    def announce(self, emitted: str) -> None:
        self.admit_caller()
        text = mlir.pretty(emitted)
        for observer in self.observers:
            observer(text)

    def compile(self, module: str, results: list[tuple[list[int], str]]) -> _Program:
        executable, was_stored = self._client.compiler.executable(module)
        # What earlier programs freed seldom fits a new one's blocks, and would stay resident.
        if len(module) > _LARGE_MODULE:
            allocator.release_gaps()
        if self.platform == "cpu":
            needs = executable.get_compiled_memory_stats()
            fresh = needs.output_size_in_bytes - needs.alias_size_in_bytes
            allocator.expect(fresh + needs.temp_size_in_bytes)
        types = (jax.core.ShapedArray(shape, _DTYPES[name]) for shape, name in results)
        handlers = [differences.result_handler(kind, self._client.sharding) for kind in types]
        unpack = methodcaller("consume_with_handlers", handlers)
        return _Program(module, results, was_stored, executable.execute_sharded, unpack)

    def run(self, program: _Program, arguments: list[Any], results: list[Any]) -> None:
        """Appends one list, of the outputs, to ``results``."""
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

    def free_and_total_bytes(self) -> tuple[int, int]:
        if self.platform == "cpu":
            return host.free_and_total_bytes()
        stats = self._client.device.memory_stats() or {}
        if "bytes_limit" not in stats:
            raise NotImplementedError("this platform's plugin does not tell how much memory it has")
        return stats["bytes_limit"] - stats["bytes_in_use"], stats["bytes_limit"]

    def pretty(self, module: str) -> str:
        return mlir.pretty(module)

    def admit_caller(self) -> None:
        shutdown.note_thread()
        if os.getpid() != self._process:
            raise RuntimeError(
                "wholeop cannot be used in a forked child once its parent has used it, since "
                "XLA's threads do not survive a fork. Use the 'spawn' start method."
            )

    def _put(self, array: np.ndarray[Any, Any]) -> Any:
        allocator.expect(array.nbytes)
        # Left to its defaults, this would alias the caller's memory and narrow 64-bit types.
        return xla_client.batched_device_put(
            jax.core.ShapedArray(array.shape, array.dtype),
            self._client.sharding,
            [array],
            [self._client.device],
            force_copy=True,
            host_buffer_semantics=xla_client.HostBufferSemantics.IMMUTABLE_ONLY_DURING_CALL,
            enable_x64=True,
        )

    def _view(self, buffer: Any) -> np.ndarray[Any, Any]:
        if self.platform != "cpu" or not buffer.size:
            return np.asarray(buffer)
        # jax may keep a copy of what it has read, and the interpreter writes to donated buffers.
        memory = (ctypes.c_char * buffer.nbytes).from_address(self.address(buffer))
        return np.frombuffer(memory, buffer.dtype).reshape(buffer.shape)

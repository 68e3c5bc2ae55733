"""Compiles and runs modules through PJRT. One thread at a time does that, while any may upload."""

import functools
import hashlib
import itertools
import math
import os
import threading
import zlib
from collections.abc import Callable, Iterable
from operator import methodcaller
from typing import Any, NamedTuple

import jax
import numpy as np

from wholeop import _native
from wholeop.engine import differences, meshes, mlir, shutdown
from wholeop.engine.clients import DTYPES, Array, Client, Index
from wholeop.engine.cluster import Cluster
from wholeop.engine.memory import Memory
from wholeop.engine.peers import Peers
from wholeop.engine.shardings import Sharding
from wholeop.engine.targets import generic, name_for_handlers

# In elements: enough for a batch. The checksums of all weights would cost as much as a step.
_ALWAYS_COMPARED = 65_536

_Result = tuple[list[int], str, Sharding | None]


class _Program(NamedTuple):
    module: str
    results: list[_Result]
    replicas: int
    was_stored: bool
    # None of these runs any bytecode. jaxlib's other ways to unpack results do.
    stages: list[Callable[[Any], Any]]
    digest: str | None
    """If it is sharded across processes."""
    blocks: list[int]
    """The sizes of what a run allocates."""


class Engine:
    def __init__(self, target: generic.Target, observers: list[Callable[[str], None]]) -> None:
        self.platform = target.name
        self.observers = observers
        self.cluster: Cluster | None = None
        self.client = Client(0, target)
        self._process = os.getpid()
        self.memory = Memory(
            lambda: self.client.target.memory_stats(), lambda size: self.client.allocates(size)
        )
        self._assemblies = itertools.count()
        self._gathering = functools.lru_cache(64)(self._compile_gathering)
        for name, platform, handler in _native.kernel_handlers():
            if platform == target.name:
                jax.ffi.register_ffi_target(name, handler, platform=name_for_handlers(platform))

    @property
    def client_number(self) -> int:
        return self.client.number

    def follow_threads(self) -> int:
        """Gives the number of the client to use now.

        Only the main thread is followed. Autograd's keep the count that they started with.
        """
        self.admit_caller()
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and self.cluster is None:
            self._use(self.client.target.for_current_threads())
        return self.client.number

    def device_count(self) -> int:
        """Of this process."""
        return self.client.target.device_count()

    def device_kind(self) -> str:
        return str(self.client.target.devices()[0].device_kind)

    def provide_devices(self, count: int) -> None:
        if self.cluster is not None:
            self.cluster.expect_meetings()
        else:
            self._use(self.client.target.with_devices(count))
        self.client.devices(count)

    def join(self, peers: Peers, address: dict[str, str]) -> Cluster:
        target, self.cluster = self.client.target.join(peers, address)
        self._use(target)
        return self.cluster

    def take_over(self, held: Any) -> Any:
        """Moves an earlier client's buffer or program to this one."""
        if isinstance(held, _Program):
            # An executable that was read from the cache serializes without its code.
            return self.compile(held.module, held.results, held.replicas)
        return self.client.put(self._whole(held))

    def upload(self, data: memoryview, dtype: str, shape: list[int]) -> Any:
        self.admit_caller()
        return self.client.put(np.frombuffer(data, DTYPES[dtype]).reshape(shape))

    def expect(self, size: int) -> None:
        """Before the core allocates this many bytes on the host."""
        self.admit_caller()
        self.client.target.before_upload(size)

    def download(self, buffer: Any, data: memoryview) -> None:
        self.admit_caller()
        # The view must not outlive this call, since it would keep the buffer from being donated.
        view = self._whole(buffer)
        np.frombuffer(data, view.dtype).reshape(view.shape)[...] = view

    def copy(self, buffer: Any, sharding: Sharding | None) -> Any:
        whole = self._whole(buffer)
        placed = self.client.put(whole, sharding)
        if self.cluster is not None and sharding is not None:
            origin = f"a tensor of shape {list(whole.shape)} {_checksum([whole])}"
            self.cluster.agreement.require(origin)
            self.cluster.label(placed, origin)
        return placed

    def move(self, buffer: Any, sharding: Sharding | None) -> Any:
        """As ``copy``, for a buffer that is not used again. One rank may do this alone."""
        if sharding is None and buffer.is_fully_replicated:
            return buffer._arrays[0]
        whole = self._whole(buffer)
        placed = self.client.put(whole, sharding)
        if self.cluster is not None and not placed.is_fully_replicated:
            self.cluster.label(placed, _checksum([whole]))
        return placed

    def assemble(
        self, shape: tuple[int, ...], sharding: Sharding, part_at: Callable[[Index], Array]
    ) -> Any:
        """From the parts of this process's devices. All ranks do this in the same order."""
        placed = self.client.put_parts(shape, sharding, part_at)
        if self.cluster is not None:
            self.cluster.label(placed, f"assembly {next(self._assemblies)}")
        return placed

    address = staticmethod(generic.address)
    propagate = staticmethod(meshes.propagate)

    def announce(self, emitted: str) -> None:
        self.admit_caller()
        text = mlir.pretty(emitted)
        for observer in self.observers:
            observer(text)

    def compile(self, module: str, results: list[_Result], replicas: int) -> _Program:
        client, sharding = self.client, results[0][2]
        count = replicas if sharding is None else math.prod(sharding[1])
        devices = client.devices(count) if count > 1 else [client.device]
        executable, was_stored = client.compiler.executable(module, devices, replicas)
        blocks = client.target.after_compile(module, _blocks_of(executable), devices)
        stages = [executable.execute_sharded, *self._unpacking(results, replicas)]
        spans = sharding is not None and self.cluster is not None
        digest = hashlib.sha256(module.encode()).hexdigest()[:16] if spans else None
        return _Program(module, results, replicas, was_stored, stages, digest, blocks)

    def run(self, program: _Program, arguments: list[Any], results: list[Any]) -> None:
        """Appends one list, of the outputs, to ``results``."""
        has_room = self.memory.has_room(program.blocks)
        if self.cluster is not None and program.digest is not None:
            most = math.inf if self.cluster.is_new(program.digest) else _ALWAYS_COMPARED
            copies = (self._whole(x) for x in arguments if x.is_fully_replicated and x.size <= most)
            has_room = self.cluster.meet(program.digest, arguments, _checksum(copies), has_room)
        if not has_room:
            raise RuntimeError(
                f"RESOURCE_EXHAUSTED: Out of memory allocating {sum(program.blocks)} bytes."
            )
        if self.cluster is None or (program.replicas == 1 and program.digest is None):
            self._run(program, arguments, results)
            return
        with self.cluster.running(program.digest, results):
            self._run(program, arguments, results)

    def wait(self) -> None:
        self.memory.wait()

    def free_and_total_bytes(self) -> tuple[int, int]:
        return self.client.target.free_and_total_bytes()

    def pretty(self, module: str) -> str:
        return mlir.pretty(module)

    def admit_caller(self) -> None:
        shutdown.note_thread()
        if os.getpid() != self._process:
            raise RuntimeError(
                "wholeop cannot be used in a forked child once its parent has used it, since "
                "XLA's threads do not survive a fork. Use the 'spawn' start method. For a "
                "DataLoader, keep the dataset on the CPU and move each batch in the loop, or pass "
                "multiprocessing_context='spawn'."
            )

    def _use(self, target: generic.Target) -> None:
        if target is not self.client.target:
            self.client = Client(self.client.number + 1, target)
            self._gathering.cache_clear()

    def _unpacking(self, results: list[_Result], replicas: int) -> list[Callable[[Any], Any]]:
        if replicas > 1:
            apart = methodcaller("disassemble_into_single_device_arrays")
            return [apart, itertools.chain.from_iterable, list]
        handlers = [
            differences.result_handler(
                jax.core.ShapedArray(shape, DTYPES[name]), self.client.layout(sharding)
            )
            for shape, name, sharding in results
        ]
        return [methodcaller("consume_with_handlers", handlers)]

    def _run(self, program: _Program, arguments: list[Any], results: list[Any]) -> None:
        outcome: Iterable[Any] = [arguments]
        for stage in program.stages:
            outcome = map(stage, outcome)
        # No bytecode runs between the execution and the append, so a signal handler cannot raise
        # there and lose the results of a program that has used up its donated inputs.
        results.extend(outcome)
        if not self.memory.is_hosts:
            self.memory.note_run(results[0])
            return
        try:
            results[0][0].block_until_ready()
        except RuntimeError:
            results.clear()
            raise

    def _whole(self, buffer: Any) -> Array:
        """It may be a view of the buffer. If that is split across processes, all must call this."""
        if not isinstance(buffer.sharding, jax.sharding.NamedSharding):
            return self.client.view(buffer)
        if buffer.is_fully_replicated:
            return self.client.view(buffer._arrays[0])
        if buffer.is_fully_addressable:
            whole = np.empty(buffer.shape, buffer.dtype)
            for index, part in self.client.parts(buffer):
                whole[index] = part
            return whole
        element = next(name for name, dtype in DTYPES.items() if dtype == buffer.dtype)
        program = self._gathering(*meshes.gathering_module(buffer, element), buffer.shape, element)
        results: list[Any] = []
        self.run(program, [buffer], results)
        return self._whole(results[0][0]).copy()

    def _compile_gathering(
        self, module: str, sharding: Sharding, shape: tuple[int, ...], element: str
    ) -> _Program:
        program = self.compile(module, [(list(shape), element, sharding)], 1)
        if self.cluster is not None and program.digest is not None:
            self.cluster.gatherings.add(program.digest)
        return program


def _blocks_of(executable: Any) -> list[int]:
    """For one device: its temporaries, and the results that take over no argument."""
    try:
        needs = executable.get_compiled_memory_stats()
    except RuntimeError:  # Not every plugin tells.
        return []
    return [needs.temp_size_in_bytes, needs.output_size_in_bytes - needs.alias_size_in_bytes]


def _checksum(arrays: Iterable[Array]) -> str:
    total = 0
    for array in arrays:
        total = zlib.crc32(array.reshape(-1).view(np.uint8).data, total)
    return f"with the checksum {total:08x}"

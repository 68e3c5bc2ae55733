"""jaxlib's own CPU client, whose threads follow PyTorch's and whose memory is the host's."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxlib import _jax, version

from wholeop import _native, _versions
from wholeop.engine import coordination
from wholeop.engine.cluster import Cluster
from wholeop.engine.peers import Peers
from wholeop.engine.targets import allocator, generic, host

# In characters: a whole step, which takes far longer to compile than its pages take to fault in.
_LARGE_MODULE = 100_000

# In bytes. Recording makes and visits so many small objects that it also gains from huge pages.
_SMALL_OBJECTS = 64 * 2**20

# A program makes this call for the thread that starts it; see its keep_denormals pass.
_KEEP_DENORMALS = '"wholeop_keep_denormals"'
_KEEP_DENORMALS_IN_POOL = f"""func.func @main() -> tensor<i1> {{
  %0 = "stablehlo.custom_call"() {{call_target_name = {_KEEP_DENORMALS}, api_version = 4 : i32,
    has_side_effect = true, backend_config = {{whole_pool = true, bits = 0 : i64}}}}
    : () -> tensor<i1>
  return %0 : tensor<i1>
}}"""


class Cpu(generic.Target):
    def __init__(self, client: Any, host_devices: int) -> None:
        super().__init__("cpu", client)
        self._host_devices = host_devices
        self._threads = host.threads()
        self._pool_keeps_denormals = False

    def devices(self) -> list[Any]:
        return list(self.client.devices())

    def device_count(self) -> int:
        return max(super().device_count(), self._host_devices)

    def fingerprint(self) -> object | None:
        features = host.features()
        pool = max(self._threads.number, len(self.client.local_devices()))
        return features and (features, pool, _native.active_variant())

    def free_and_total_bytes(self) -> tuple[int, int]:
        return host.free_and_total_bytes()

    def view(self, buffer: Any) -> np.ndarray[Any, Any]:
        if not buffer.size:
            return super().view(buffer)
        # jax may keep a copy of what it has read, and the interpreter writes to donated buffers.
        memory = (ctypes.c_char * buffer.nbytes).from_address(generic.address(buffer))
        return np.frombuffer(memory, buffer.dtype).reshape(buffer.shape)

    def before_upload(self, size: int) -> None:
        allocator.expect(size)

    def before_compile(self, module: str, compile_alone: Callable[[str], Any]) -> None:
        if not self._pool_keeps_denormals and _KEEP_DENORMALS in module:
            compile_alone(_KEEP_DENORMALS_IN_POOL).execute([])[0].block_until_ready()
            self._pool_keeps_denormals = True

    def after_compile(self, module: str, blocks: list[int], devices: list[Any]) -> list[int]:
        # What earlier programs freed seldom fits a new one's blocks, and would stay resident.
        if len(module) > _LARGE_MODULE:
            allocator.release_gaps()
        allocator.expect(sum(blocks))
        return blocks * len(set(devices) & set(self.client.local_devices()))

    def for_current_threads(self) -> generic.Target:
        if host.threads() == self._threads:
            return self
        return self._successor(len(self.client.local_devices()))

    def with_devices(self, count: int) -> generic.Target:
        return self._successor(count) if count > len(self.client.local_devices()) else self

    def join(self, peers: Peers, address: dict[str, str]) -> tuple[generic.Target, Cluster]:
        """``address`` has the ``hostname`` or the ``interface`` that Gloo listens on."""
        service = coordination.Relayed(peers)
        cluster = Cluster(
            peers,
            service,
            lambda: host.client(
                host.threads(),
                self._host_devices,
                distributed_client=service.runtime,
                node_id=peers.rank,
                num_nodes=peers.size,
                collectives=_jax.make_gloo_tcp_collectives(service.runtime, **address),
            ),
        )
        # These releases tag a collective's messages with its place in the program, whatever its
        # channel and launch id. So it waits for ever unless each rank runs the very same program.
        cluster.isolates_collectives = _versions.release(version.__version__) >= (0, 12, 1)
        return Cpu(cluster.client, self._host_devices), cluster

    def _successor(self, devices: int) -> "Cpu":
        return Cpu(host.client(host.threads(), devices), self._host_devices)


def start(settings: generic.Settings) -> Cpu:
    started = Cpu(host.client(host.threads()), settings.host_devices)
    if settings.keeps_freed_memory:
        allocator.keep_freed_memory(settings.uses_huge_pages)
        allocator.expect(_SMALL_OBJECTS)
        _native.round_all_tensors()
    return started

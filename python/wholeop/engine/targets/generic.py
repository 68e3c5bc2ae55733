"""Any PJRT client. A target that needs more overrides these methods."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from wholeop import _native
from wholeop.engine.cluster import Cluster
from wholeop.engine.peers import Peers
from wholeop.engine.targets import host


class Settings(NamedTuple):
    """The user's, for a target that runs on the host."""

    host_devices: int = 1
    keeps_freed_memory: bool = False
    uses_huge_pages: bool = False


class Target:
    """Its client is fixed. When that no longer fits, the target gives a successor."""

    def __init__(self, name: str, client: Any) -> None:
        self.name = name
        """Kernels and the target in src/targets are chosen by this."""
        self.client = client

    def devices(self) -> list[Any]:
        """Those that programs may run on."""
        return list(self.client.local_devices())

    def device_count(self) -> int:
        """The most that this process can have."""
        return len(self.client.local_devices())

    def fingerprint(self) -> object | None:
        """What compiled code depends on, or None if that cannot be told."""
        device = self.client.local_devices()[0]
        kind = host.features() if device.platform == "cpu" else device.device_kind
        return kind and (kind, len(self.client.local_devices()))

    def compile_options(self) -> dict[str, str | bool]:
        """XLA's debug options, as they are now."""
        return _native.compile_options(self.name)

    def memory_stats(self) -> dict[str, int]:
        """Of the first device. One that tells none is taken to use the host's memory."""
        stats = self.client.local_devices()[0].memory_stats() or {}
        return stats if "bytes_limit" in stats else {}

    def free_and_total_bytes(self) -> tuple[int, int]:
        stats = self.memory_stats()
        if not stats:
            raise NotImplementedError("this platform's plugin does not tell how much memory it has")
        return stats["bytes_limit"] - stats["bytes_in_use"], stats["bytes_limit"]

    def view(self, buffer: Any) -> np.ndarray[Any, Any]:
        """For a buffer on one device, which must outlive this."""
        return np.asarray(buffer)

    def before_upload(self, size: int) -> None:
        """``size`` is in bytes."""

    def before_compile(self, module: str, compile_alone: Callable[[str], Any]) -> None:
        """``compile_alone`` makes an executable for the first device."""

    def after_compile(self, module: str, blocks: list[int], devices: list[Any]) -> list[int]:
        """From the blocks that one device allocates in a run, gives those to make room for."""
        return blocks

    def for_current_threads(self) -> "Target":
        return self

    def with_devices(self, count: int) -> "Target":
        return self

    def join(self, peers: Peers, address: dict[str, str]) -> tuple["Target", Cluster]:
        raise NotImplementedError(
            f"wholeop trains across processes on the CPU and on CUDA, not on {self.name}"
        )


def address(buffer: Any) -> int:
    return int(buffer.block_until_ready().unsafe_buffer_pointer())

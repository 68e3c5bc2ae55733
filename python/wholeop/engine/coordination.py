"""The service through which the processes of XLA's distributed runtime find each other."""

import contextlib
import itertools
import os
import socket
import tempfile
import threading
from collections.abc import Iterator
from typing import Any, Protocol

from jaxlib import _jax

from wholeop.engine.peers import Peers

_FOLDERS = ("cpu:local_topology", "cpu:global_topology", "cpu:gloo")
_RELAY_SECONDS = 0.005
# The watchdog notices a dead rank. A heartbeat would only abort a process that was paused.
_NEVER = 10**6


class Service(Protocol):
    runtime: Any
    """What XLA's client is given."""

    def connecting(self) -> contextlib.AbstractContextManager[None]:
        """For the first collective among some devices, which all must start within 30 s."""

    def close(self) -> None: ...


class Relayed:
    """XLA aborts when the process that hosts its service ends, with no error that Python could
    catch. So each hosts one for itself alone, and passes its keys on through PyTorch's store.
    """

    def __init__(self, peers: Peers) -> None:
        self._store: Any = peers.store
        self._copied: set[str] = set()
        self._taken = 0
        peers.meet(peers.store, "join", range(peers.size))
        # A socket's path has at most 107 bytes.
        parent = None if len(os.fsencode(tempfile.gettempdir())) < 64 else "/tmp"
        self._folder = tempfile.TemporaryDirectory(prefix="wholeop-", dir=parent)
        address = f"unix:{self._folder.name}/service"
        self._service = _jax.get_distributed_runtime_service(address, 1, heartbeat_timeout=_NEVER)
        self.runtime = _connected(address, 0)

    @contextlib.contextmanager
    def connecting(self) -> Iterator[None]:
        done = threading.Event()

        def relay() -> None:
            with contextlib.suppress(RuntimeError):  # XLA or the watchdog then gives up.
                while not done.wait(_RELAY_SECONDS):
                    self._relay()
                self._relay()

        thread = threading.Thread(target=relay, name="wholeop relay", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def close(self) -> None:
        self._service.shutdown()
        self._folder.cleanup()

    def _relay(self) -> None:
        store = self._store
        listed = (self.runtime.key_value_dir_get_bytes(folder) for folder in _FOLDERS)
        for key, value in itertools.chain.from_iterable(listed):
            if key not in self._copied:
                self._copied.add(key)
                store.set(f"relayed/{store.add('relayed', 1)}", key.encode() + b"\0" + value)
        while store.check([f"relayed/{self._taken + 1}"]):
            self._taken += 1
            name, value = store.get(f"relayed/{self._taken}").split(b"\0", 1)
            if (key := name.decode()) not in self._copied:
                self._copied.add(key)
                self.runtime.key_value_set_bytes(key, value)


class Shared:
    """Rank 0 hosts it, so the others abort if that ends long before them. NCCL needs this kind,
    since its keys lie in no folder that could be listed.
    """

    def __init__(self, peers: Peers, address: dict[str, str]) -> None:
        self._service = None
        if peers.rank == 0:
            host = address.get("hostname") or socket.gethostname()
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            with socket.create_server((host, 0), family=family) as free:
                place = f"{f'[{host}]' if ':' in host else host}:{free.getsockname()[1]}"
            # Recoverable ranks do not wait for each other to disconnect.
            self._service = _jax.get_distributed_runtime_service(
                place, peers.size, heartbeat_timeout=_NEVER, recoverable=True
            )
            peers.store.set("service", place)
        peers.meet(peers.store, "join", range(peers.size))
        with peers.watched("XLA's coordination service"):
            self.runtime = _connected(peers.store.get("service").decode(), peers.rank)

    def connecting(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def close(self) -> None:
        if self._service is not None:
            self._service.shutdown()


def _connected(address: str, number: int) -> Any:
    runtime = _jax.get_distributed_runtime_client(
        address, number, heartbeat_timeout=_NEVER, shutdown_on_destruction=False
    )
    runtime.connect()
    return runtime

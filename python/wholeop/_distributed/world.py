"""This process's place among the others. It joins once, and stays until it exits."""

import atexit
import contextlib
import os
import socket
import sys
from typing import Any

import torch

from wholeop import _environment, _native, _program
from wholeop.engine.peers import Peers, RankError, Refusals, private_store

# Odd, and with its bits well mixed.
_SALT = 0x9E3779B97F4A7C15


class World:
    def __init__(self, store: Any, rank: int, size: int, seconds: float) -> None:
        self.address = _address_for(store)
        self.peers = Peers(private_store(store, size), rank, size, seconds)
        self._process = os.getpid()
        try:
            self.cluster = _native.with_engine(lambda engine: engine.join(self.peers, self.address))
        except BaseException:
            self.peers.leave(lingers=False)
            raise
        self.refusals: Refusals | None = None
        """For the collective that the ranks have last agreed on."""
        # Each collective takes this and gives the next, which keeps them alive and in order.
        self._token = torch.zeros(()).to("wholeop")
        _native.set_mask_salt(rank * _SALT % 2**64)
        atexit.register(self._leave)

    def record(
        self, name: str, x: torch.Tensor, result: torch.Tensor, **attributes: object
    ) -> None:
        attributes["replicas"] = self.peers.size
        if self.cluster.isolates_collectives:
            x = x.clone(memory_format=torch.contiguous_format)
            _program.sync()
        _native.record_collective(
            name, attributes, x._cdata, result._cdata, self._token._cdata, self.refusals
        )
        if self.cluster.isolates_collectives:
            _program.sync()

    def flush(self) -> None:
        """Runs the pending collectives. Others may wait for them, so call it before waiting."""
        self._token.item()

    def _leave(self) -> None:
        if os.getpid() != self._process:
            return
        is_well = not hasattr(sys, "last_value") and self.peers.failure is None
        try:
            if is_well:
                self.flush()
        finally:
            self.cluster.service.runtime.shutdown()
            self.peers.leave(lingers=is_well)
            self.cluster.service.close()


current: World | None = None


def join(store: Any, rank: int, size: int, seconds: float) -> World:
    global current
    if current is None:
        current = World(store, rank, size, seconds)
    peers = current.peers
    if (peers.rank, peers.size) != (rank, size):
        raise RankError(
            f"this process is rank {peers.rank} of {peers.size}, and cannot become rank {rank} of "
            f"{size}. Start a new one."
        )
    peers.seconds = seconds
    return current


def _address_for(store: Any) -> dict[str, str]:
    """Where Gloo listens: on the way to the store, so a job on loopback stays there."""
    if interface := _environment.text("GLOO_SOCKET_IFNAME"):
        return {"interface": interface.split(",")[0]}
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    host = getattr(store, "host", None) or socket.gethostname()
    with contextlib.suppress(OSError):
        found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
        family, kind, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        with socket.socket(family, kind) as route:
            route.connect(address)  # This sends nothing.
            return {"hostname": route.getsockname()[0]}
    return {"hostname": "127.0.0.1"}

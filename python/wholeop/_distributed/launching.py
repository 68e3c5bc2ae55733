"""What a launcher gives the processes that it starts on one machine."""

import contextlib
import socket
from collections.abc import Iterator
from typing import Any

import torch

_LOOPBACK = "127.0.0.1"


@contextlib.contextmanager
def loopback_store() -> Iterator[dict[str, str]]:
    """Hosts a store, and gives the variables that lead to it. PyTorch's own takes any interface."""
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    dist: Any = torch.distributed
    store = dist.TCPStore(
        _LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    yield {
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    del store


def variables(rank: int, size: int) -> dict[str, str]:
    places = dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
    return places | dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(size))

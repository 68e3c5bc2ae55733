"""The "xla" backend of torch.distributed, and ``xla://``. With one rank, neither needs a socket."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qs, urlparse

from wholeop._distributed import process_group

from . import _world

ProcessGroupXla = process_group.ProcessGroup


def install() -> None:
    process_group.install("xla")
    _world.dist.register_rendezvous_handler("xla", _rendezvous)


def _rendezvous(url: str, **_: object) -> Iterator[tuple[Any, int, int]]:
    query = parse_qs(urlparse(url).query)
    rank, size = _world.rank(), _world.size()
    asked = int(query.get("rank", [rank])[0]), int(query.get("world_size", [size])[0])
    if asked != (rank, size):
        raise ValueError(
            f"init_process_group asks for rank {asked[0]} of {asked[1]}, but this process was "
            f"started as rank {rank} of {size}. Use torch_xla.launch or torchrun."
        )
    yield _world.store() if size > 1 else _world.dist.HashStore(), rank, size

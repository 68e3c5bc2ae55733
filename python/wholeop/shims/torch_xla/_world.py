"""The processes of the job. Each is one replica, with or without a process group."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import torch

from wholeop._distributed import process_group, world

dist: Any = torch.distributed


def size() -> int:
    if dist.is_initialized():
        return int(dist.get_world_size())
    return int(os.environ.get("WORLD_SIZE") or 1)


def rank() -> int:
    return int(dist.get_rank() if dist.is_initialized() else os.environ.get("RANK") or 0)


def local_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or size())


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK") or rank())


@functools.cache
def store() -> Any:
    if dist.is_initialized():
        return dist.distributed_c10d._get_default_store()
    return next(dist.rendezvous("env://", rank(), size()))[0]


def join() -> world.World | None:
    if world.current is not None or size() == 1:
        return world.current
    own = dist.PrefixStore("torch_xla", store())
    return world.join(own, rank(), size(), dist.default_pg_timeout.total_seconds())


def group(groups: Sequence[Sequence[int]] | None = None) -> process_group.ProcessGroup:
    """The one that has this process."""
    everyone = list(range(size()))
    if groups and sorted(each for ranks in groups for each in ranks) != everyone:
        raise ValueError(f"the groups {groups} must hold each of the {size()} replicas once")
    return among(next(ranks for ranks in groups or [everyone] if rank() in ranks))


def among(ranks: Sequence[int]) -> process_group.ProcessGroup:
    if rank() not in ranks or not set(ranks) <= set(range(size())):
        raise ValueError(f"replica {rank()} of {size()} cannot meet the replicas {list(ranks)}")
    return _made(tuple(ranks))


@functools.cache
def _made(ranks: tuple[int, ...]) -> process_group.ProcessGroup:
    joined = join()
    own = joined and dist.PrefixStore(f"torch_xla/{ranks}", joined.peers.store)
    timeout = dist.default_pg_timeout
    return process_group.ProcessGroup(joined, own, ranks.index(rank()), ranks, timeout, "xla")

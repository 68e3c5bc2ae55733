"""XLA's CUDA plugin: how its client takes memory and cards, and how ranks find each other."""

import os
from typing import Any

from jax._src import lib
from jaxlib import xla_client

from wholeop import _environment
from wholeop.engine import coordination
from wholeop.engine.cluster import Cluster
from wholeop.engine.peers import Peers
from wholeop.engine.targets import generic, hardware

# JAX would take three quarters of the card at once, and never more. Its variables still hold.
_MEMORY: dict[str, Any] = {"preallocate": False, "memory_fraction": 0.95}
_MOST_RANKS = 4096


class Cuda(generic.Target):
    def __init__(self, client: Any) -> None:
        super().__init__("cuda", client)

    def devices(self) -> list[Any]:
        return list(self.client.devices())

    def compile_options(self) -> dict[str, str | bool]:
        # Where pip has put ptxas and libdevice.
        found = {"xla_gpu_cuda_data_dir": lib.cuda_path} if lib.cuda_path else {}
        return super().compile_options() | found

    def join(self, peers: Peers, address: dict[str, str]) -> tuple[generic.Target, Cluster]:
        """XLA then runs the collectives with NCCL."""
        service = coordination.Shared(peers, address)
        options = _options(_own_cards() or [peers.rank % max(hardware.nvidia_cards(), 1)])
        options |= {"node_id": peers.rank, "num_nodes": peers.size}
        cluster = Cluster(
            peers, service, lambda: xla_client.make_c_api_client("cuda", options, service.runtime)
        )
        return type(self)(cluster.client), cluster


def first_options() -> dict[str, Any]:
    """For the client of a process that has joined no others."""
    return _options(_own_cards())


def _options(cards: list[int]) -> dict[str, Any]:
    chosen = {"visible_devices": cards} if cards else {}
    return _MEMORY | dict(xla_client.generate_pjrt_gpu_plugin_options()) | chosen


def _own_cards() -> list[int]:
    """This process's share of the machine's, if a launcher has started several."""
    ranks, cards = _environment.count("LOCAL_WORLD_SIZE", _MOST_RANKS) or 1, hardware.nvidia_cards()
    if ranks == 1 or not cards:
        return []
    share = max(cards // ranks, 1)
    first = int(os.environ.get("LOCAL_RANK", "0")) * share % cards
    return list(range(first, first + share))

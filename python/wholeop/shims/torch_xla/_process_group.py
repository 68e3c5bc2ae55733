"""The "xla" backend of torch.distributed, and ``xla://``. With one rank, neither needs a socket."""

from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch
from torch import Tensor

from . import _world

# Their type stubs leave out how a backend is written in Python.
dist: Any = torch.distributed
c10d: Any = torch._C._distributed_c10d


def install() -> None:
    dist.Backend.register_backend("xla", _create, devices=["wholeop", "cpu"])
    dist.register_rendezvous_handler("xla", _rendezvous)


def _rendezvous(url: str, **_: object) -> Iterator[tuple[Any, int, int]]:
    _world.require_alone()
    query = parse_qs(urlparse(url).query)
    _require_one(int(query.get("rank", [0])[0]), int(query.get("world_size", [1])[0]))
    yield dist.HashStore(), 0, 1


def _create(store: Any, rank: int, size: int, timeout: object) -> "ProcessGroupXla":
    _require_one(rank, size)
    return ProcessGroupXla(rank, size)


def _require_one(rank: int, size: int) -> None:
    if (rank, size) != (0, 1):
        raise _world.refuse(
            f"init_process_group asks for rank {rank} of {size}", "Pass rank=0 and world_size=1."
        )


def _done(result: object) -> Any:
    future: torch.futures.Future[object] = torch.futures.Future()
    future.set_result(result)
    return c10d._create_work_from_future(future)


def _copied(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Any:
    with torch.no_grad():
        for output, source in zip(outputs, inputs, strict=True):
            if (output.numel(), output.dtype) != (source.numel(), source.dtype):
                raise ValueError(
                    f"with one rank the output must match the input's {source.numel()} elements "
                    f"of {source.dtype}, but has {output.numel()} of {output.dtype}"
                )
            output.copy_(source.reshape(output.shape))
    return _done(list(outputs))


def _only(lists: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """From lists that have a tensor for each rank."""
    for tensors in lists:
        if len(tensors) != 1:
            raise _world.refuse(f"a list has tensors for {len(tensors)} ranks", "Pass one.")
    return [tensors[0] for tensors in lists]


class ProcessGroupXla(dist.ProcessGroup):  # type: ignore[misc]
    """Each collective gives the one rank its own data."""

    _name = ""

    def getBackendName(self) -> str:
        return "xla"

    # The base class keeps the name in its backends, and this group has none.
    def _set_group_name(self, name: str) -> None:
        self._name = name

    @property
    def group_name(self) -> Any:
        return self._name

    def getGroupName(self) -> str:
        return self._name

    def _unchanged(self, tensors: Any, *_: Any, **__: Any) -> Any:
        return _done(tensors)

    def _copy(self, output: Any, source: Any, *_: Any, **__: Any) -> Any:
        return _copied([output], [source])

    def _copy_each(self, outputs: Any, inputs: Any, *_: Any, **__: Any) -> Any:
        return _copied(outputs, inputs)

    def _gather(self, outputs: Any, inputs: Any, *_: Any, **__: Any) -> Any:
        return _copied(_only(outputs), inputs)

    def _scatter(self, outputs: Any, inputs: Any, *_: Any, **__: Any) -> Any:
        return _copied(outputs, _only(inputs))

    def _to_another(self, *_: Any, **__: Any) -> Any:
        raise _world.refuse("send and recv need another rank", "Leave the call out.")

    def barrier(self, *_: Any, **__: Any) -> Any:
        return _done([])

    allreduce = allreduce_coalesced = broadcast = reduce = _unchanged
    allgather = gather = _gather
    reduce_scatter = scatter = _scatter
    all_gather_single = reduce_scatter_single = all_to_all_single = _copy
    _allgather_base = _reduce_scatter_base = alltoall_base = _copy
    alltoall = all_gather_single_coalesced = reduce_scatter_single_coalesced = _copy_each
    allgather_into_tensor_coalesced = reduce_scatter_tensor_coalesced = _copy_each
    send = recv = recv_anysource = _to_another

"""The "wholeop" backend of torch.distributed.

Collectives on device tensors are recorded, so their work is done as soon as it is returned:
whatever reads the result waits for it. CPU tensors, and what StableHLO has no op for, go through
PyTorch's own Gloo.
"""

import datetime
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from wholeop import _frames, _native
from wholeop._distributed import collectives, world
from wholeop.engine.peers import Agreement, private_store

# Their type stubs leave out how a backend is written in Python.
dist: Any = torch.distributed
c10d: Any = torch._C._distributed_c10d

_SAME_COLLECTIVES = "Every rank must call the same collectives in the same order."


def install(name: str = "wholeop") -> None:
    def create(options: Any, _: object) -> ProcessGroup:
        ranks = options.global_ranks_in_group or range(options.group_size)
        store, rank, timeout = options.store, options.group_rank, options.timeout
        joined = _joined(store, rank, ranks, timeout.total_seconds())
        return ProcessGroup(joined, store, rank, ranks, timeout, name)

    dist.Backend.register_backend(name, create, extended_api=True, devices=["wholeop", "cpu"])


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(
        self,
        joined: world.World | None,
        store: Any,
        rank: int,
        ranks: Sequence[int],
        timeout: datetime.timedelta,
        backend: str = "wholeop",
    ) -> None:
        """``rank`` is a place in ``ranks``."""
        super().__init__(rank, len(ranks))
        self._backend = backend
        self._name = ""
        self._world = joined if len(ranks) > 1 else None
        self._recorded = collectives.Collectives(self._world, ranks, rank)
        if self._world is None:
            return
        peers = self._world.peers
        store = private_store(store, len(ranks))
        self._agreement = Agreement(peers, store, "collective", _SAME_COLLECTIVES)
        self._world.flush()
        peers.meet(store, "join the group", ranks)
        with self._world.cluster.service.connecting():
            self.barrier()
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(**self._world.address)]
        options._timeout = timeout
        self._gloo = dist.ProcessGroupGloo(store, rank, len(ranks), options)

    def getBackendName(self) -> str:
        return self._backend

    # The base class keeps the name in its backends, and this group has none.
    def _set_group_name(self, name: str) -> None:
        self._name = name

    @property
    def group_name(self) -> Any:
        return self._name

    def getGroupName(self) -> str:
        return self._name

    def shutdown(self) -> None:
        if self._world is not None and self._world.peers.failure is None:
            self._world.flush()
            self._agreement.end()

    def barrier(self, opts: Any = None) -> Any:
        self._announce("barrier", [])
        if self._world is not None:
            self._recorded.all_reduce(torch.zeros((), device="wholeop"), "SUM")
            self._world.flush()
        return _done([])

    @torch.no_grad()
    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Any:
        opts = opts or dist.AllreduceOptions()
        reduction = _reduction(opts, tensors)
        if self._announce(f"all_reduce ({reduction})", tensors):
            return self._gloo.allreduce(tensors, opts)
        return _filled(tensors, [self._recorded.all_reduce(x, reduction) for x in tensors])

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Any:
        each = dist.AllreduceOptions()
        each.reduceOp = (opts or each).reduceOp
        for tensor in tensors:
            self.allreduce([tensor], each).wait()
        return _done(tensors)

    @torch.no_grad()
    def reduce(self, tensors: list[Tensor], opts: Any) -> Any:
        reduction = _reduction(opts, tensors)
        if self._announce(f"reduce ({reduction}) to {self._root(opts)}", tensors):
            return self._gloo.reduce(tensors, opts)
        totals = [self._recorded.all_reduce(x, reduction) for x in tensors]
        return _filled(tensors, totals) if self.rank() == opts.rootRank else _done(tensors)

    @torch.no_grad()
    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> Any:
        opts = opts or dist.BroadcastOptions()
        if self._announce(f"broadcast from {self._root(opts)}", tensors):
            return self._gloo.broadcast(tensors, opts)
        return _filled(tensors, [self._recorded.broadcast(x, opts.rootRank) for x in tensors])

    @torch.no_grad()
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Any:
        (parts,), (x,) = outputs, inputs
        self._require_parts("all_gather", parts, x)
        if self._announce("all_gather", inputs):
            return self._gloo.allgather(outputs, inputs, opts or c10d.AllgatherOptions())
        return _filled(parts, self._recorded.all_gather(x).view(len(parts), x.numel()).unbind())

    @torch.no_grad()
    def all_gather_single(self, output: Tensor, x: Tensor, opts: Any = None) -> Any:
        _require_like("all_gather", output, x, self.size() * x.numel())
        if self._announce("all_gather", [x]):
            whole = output.new_empty(self.size(), *x.shape)
            self._gloo.allgather([list(whole.unbind())], [x]).wait()
            return _filled([output], [whole])
        return _filled([output], [self._recorded.all_gather(x)])

    def reduce_scatter(self, outputs: list[Tensor], inputs: Any, opts: Any = None) -> Any:
        (output,), (parts,) = outputs, inputs
        self._require_parts("reduce_scatter", parts, output)
        return self.reduce_scatter_single(output, _joined_parts(parts), opts)

    @torch.no_grad()
    def reduce_scatter_single(self, output: Tensor, x: Tensor, opts: Any = None) -> Any:
        _require_like("reduce_scatter", x, output, self.size() * output.numel())
        each = dist.AllreduceOptions()
        each.reduceOp = (opts or each).reduceOp
        reduction = _reduction(each, [x])
        if self._announce(f"reduce_scatter ({reduction})", [x]):
            total = x.clone(memory_format=torch.contiguous_format)
            self._gloo.allreduce([total], each).wait()
            return _filled([output], [total.view(self.size(), output.numel())[self.rank()]])
        return _filled([output], [self._recorded.reduce_scatter(x, reduction)])

    @torch.no_grad()
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Any:
        self._require_parts("all_to_all", inputs, inputs[0])
        self._require_parts("all_to_all", outputs, inputs[0])
        sent = _joined_parts(inputs)
        received = torch.empty_like(sent)
        self.all_to_all_single(received, sent, [], []).wait()
        return _filled(outputs, received.view(len(outputs), inputs[0].numel()).unbind())

    @torch.no_grad()
    def all_to_all_single(
        self, output: Tensor, x: Tensor, taken: list[int], given: list[int], opts: Any = None
    ) -> Any:
        if self._world is not None and (taken or given):
            self._announce("all_to_all with split sizes", [])
            return self._on_host("alltoall_base", output, x, taken, given)
        _require_like("all_to_all", output, x, x.numel())
        if not x.dim() or len(x) % self.size():
            raise ValueError(f"all_to_all cannot split {list(x.shape)} among {self.size()} ranks")
        if self._announce("all_to_all", [x]):
            return self._gloo.alltoall_base(output, x, [], [])
        return _filled([output], [self._recorded.all_to_all(x)])

    @torch.no_grad()
    def permuted(self, x: Tensor, pairs: Sequence[Sequence[int]]) -> Tensor:
        """For a tensor on the device. PyTorch's own groups have no such call."""
        routes = collectives.checked_pairs(pairs, self.size())
        self._announce(f"collective_permute {routes}", [x])
        return self._recorded.permute(x, routes)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Any:
        if self._world is None:
            return self.allgather(outputs, inputs)
        self._announce(f"gather to {self._root(opts)}", inputs)
        return self._on_host("gather", outputs, inputs, opts)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Any:
        if self._world is None:
            return self.reduce_scatter(outputs, inputs)
        self._announce(f"scatter from {self._root(opts)}", outputs)
        return self._on_host("scatter", outputs, inputs, opts)

    def send(self, tensors: list[Tensor], rank: int, tag: int) -> Any:
        return self._on_host("send", None, tensors, rank, tag)

    def recv(self, tensors: list[Tensor], rank: int, tag: int) -> Any:
        return self._on_host("recv", tensors, rank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Any:
        return self._on_host("recv_anysource", tensors, tag)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return _each(self.all_gather_single, outputs, inputs, None)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return _each(self.reduce_scatter_single, outputs, inputs, opts)

    # C++, and other releases of PyTorch, call them by these names.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def _announce(self, name: str, tensors: Sequence[Tensor]) -> bool:
        """Checks that the other ranks do the same. Gives whether the tensors are for Gloo."""
        if self._world is None:
            return False
        _native.prepare_collective()
        kinds = (f" of {x.numel()} {x.dtype} on {x.device.type}" for x in tensors)
        self._agreement.require(name + ",".join(kinds), _frames.user_line())
        self._world.refusals = self._agreement.refusals()
        is_for_gloo = any(x.device.type != "wholeop" for x in tensors)
        if is_for_gloo:
            self._world.flush()
        return is_for_gloo

    def _root(self, opts: Any) -> str:
        if not 0 <= opts.rootRank < self.size():
            raise ValueError(f"a group of {self.size()} has no rank {opts.rootRank}")
        return f"rank {opts.rootRank}"

    def _require_parts(self, name: str, parts: Sequence[Tensor], like: Tensor) -> None:
        if len(parts) != self.size():
            raise ValueError(
                f"{name} needs a tensor for each of {self.size()} ranks, not {len(parts)}"
            )
        for part in parts:
            _require_like(name, part, like, like.numel())

    def _on_host(self, method: str, outputs: Any, *others: Any) -> Any:
        if self._world is None:
            raise ValueError("send and recv need another rank, and this group has only one")
        self._world.flush()

        def on_host(tensor: Tensor) -> Tensor:
            return tensor if tensor.is_cpu else tensor.detach().cpu().contiguous()

        copies, *arguments = _pytree.tree_map_only(Tensor, on_host, [outputs, *others])
        work = getattr(self._gloo, method)(*([] if outputs is None else [copies]), *arguments)
        pairs = zip(_pytree.tree_leaves(outputs), _pytree.tree_leaves(copies), strict=True)
        moved = [(output, copy) for output, copy in pairs if output is not copy]
        return _CopiesBack(work, moved) if moved else work


class _CopiesBack(dist.Work):  # type: ignore[misc]
    def __init__(self, work: Any, pairs: list[tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self._work = work
        self._pairs = pairs

    def wait(self, timeout: datetime.timedelta = datetime.timedelta()) -> bool:
        if self._pairs:
            self._work.wait(timeout)
            _filled(*zip(*self._pairs, strict=True))
            self._pairs = []
        return True

    def is_completed(self) -> bool:
        return not self._pairs or (self._work.is_completed() and self.wait())

    def _source_rank(self) -> Any:
        return self._work._source_rank()


def _joined(store: Any, rank: int, ranks: Sequence[int], seconds: float) -> world.World | None:
    """A group of one needs no other process, and opens no socket."""
    if len(ranks) == 1:
        return None
    is_everyone = not dist.is_initialized() or len(ranks) == dist.get_world_size()
    if world.current is not None and dist.is_initialized():
        return world.current
    if not is_everyone:
        raise ValueError(
            'a "wholeop" group of some ranks needs one of all ranks first. Call '
            'init_process_group("wholeop").'
        )
    return world.join(store, ranks[rank], len(ranks), seconds)


def _reduction(opts: Any, tensors: Sequence[Tensor]) -> str:
    name = str(opts.reduceOp.op.name)
    for tensor in tensors:
        collectives.require_reduction(name, tensor.dtype)
    return name


def _require_like(name: str, given: Tensor, like: Tensor, elements: int) -> None:
    if (given.numel(), given.dtype, given.device) != (elements, like.dtype, like.device):
        raise ValueError(
            f"{name} needs {elements} elements of {like.dtype} on {like.device}, but a tensor has "
            f"{given.numel()} of {given.dtype} on {given.device}"
        )


def _joined_parts(parts: Sequence[Tensor]) -> Tensor:
    return torch.stack([part.detach().reshape(-1) for part in parts])


def _done(result: object) -> Any:
    future: torch.futures.Future[object] = torch.futures.Future()
    future.set_result(result)
    return c10d._create_work_from_future(future)


def _filled(outputs: Sequence[Tensor], results: Sequence[Tensor]) -> Any:
    for output, result in zip(outputs, results, strict=True):
        if output.is_sparse:  # Its `.data` would take the new entries alone.
            output.copy_(result)
        else:
            # As with other backends, autograd does not see the change.
            output.data.copy_(result.reshape(output.shape))
    return _done(list(outputs))


def _each(collective: Callable[..., Any], outputs: Any, inputs: Any, opts: Any) -> Any:
    for output, x in zip(outputs, inputs, strict=True):
        collective(output, x, opts).wait()
    return _done(outputs)

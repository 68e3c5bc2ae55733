"""The collectives of ``xla_model``."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _moving, _redirection, _steps, _world, runtime

Groups: TypeAlias = Sequence[Sequence[int]] | None
_Tensors: TypeAlias = Tensor | list[Tensor]
_Map: TypeAlias = Callable[[Tensor], Tensor]

REDUCE_SUM, REDUCE_MUL, REDUCE_AND = "sum", "mul", "and"
REDUCE_OR, REDUCE_MIN, REDUCE_MAX = "or", "min", "max"
_REDUCTIONS = {
    "sum": "SUM",
    "mul": "PRODUCT",
    "and": "BAND",
    "or": "BOR",
    "min": "MIN",
    "max": "MAX",
}


def all_reduce(
    reduce_type: str,
    inputs: _Tensors,
    scale: float = 1.0,
    groups: Groups = None,
    pin_layout: bool = True,
) -> _Tensors:
    """One tensor gives a new one, and those in a list are changed in place."""
    replicas = _Replicas(groups, reduce_type)

    def reduced(x: Tensor) -> Tensor:
        return _scaled(replicas.apply(replicas.reduce, replicas.reduce, x), scale)

    if isinstance(inputs, Tensor):
        return reduced(inputs)
    with torch.no_grad():
        for tensor in inputs if replicas.count > 1 or scale != 1 else ():
            tensor.copy_(reduced(tensor))
    return inputs


def all_gather(
    value: _Tensors,
    dim: int = 0,
    groups: Groups = None,
    output: _Tensors | None = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> _Tensors:
    replicas = _Replicas(groups)
    gather, scatter = _along(dim, replicas.gather), _along(dim, replicas.scatter)
    return _each(lambda x: replicas.apply(gather, scatter, x), value, output)


def reduce_scatter(
    reduce_type: str,
    input: _Tensors,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: _Tensors | None = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> _Tensors:
    replicas = _Replicas(groups, reduce_type)
    replicas.require_count("shard_count", shard_count)
    gather, scatter = _along(scatter_dim, replicas.gather), _along(scatter_dim, replicas.scatter)
    return _each(lambda x: _scaled(replicas.apply(scatter, gather, x), scale), input, output)


def all_to_all(
    value: Tensor,
    split_dimension: int,
    concat_dimension: int,
    split_count: int,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Tensor:
    replicas = _Replicas(groups)
    replicas.require_count("split_count", split_count)
    sent = torch.stack(value.tensor_split(split_count, split_dimension))
    received = replicas.apply(replicas.exchange, replicas.exchange, sent)
    return torch.cat(received.unbind(), concat_dimension)


def collective_permute(value: Tensor, pairs: Sequence[Sequence[int]]) -> Tensor:
    """Each pair is a source and its target. A replica that is no target gets zeros."""
    _redirection.require_device(value.device)
    replicas = _Replicas(None)
    reverse = [list(pair)[::-1] for pair in pairs]
    permuted = replicas.group.permuted
    return replicas.apply(lambda x: permuted(x, pairs), lambda x: permuted(x, reverse), value)


def collective_broadcast(
    tensors: list[Tensor], root_ordinal: int = 0, groups: Groups = None, pin_layout: bool = True
) -> None:
    ranks = next((each for each in groups or () if root_ordinal in each), None)
    if groups and (ranks is None or _world.rank() not in ranks):
        raise ValueError(f"the root {root_ordinal} is not in the group of replica {_world.rank()}")
    options = _world.dist.BroadcastOptions()
    options.rootRank = root_ordinal if ranks is None else list(ranks).index(root_ordinal)
    for tensor in tensors:
        _Replicas(groups).group.broadcast([tensor], options).wait()


def broadcast_master_param(model: torch.nn.Module) -> None:
    collective_broadcast([*model.parameters(), *model.buffers()])
    _steps.sync()


def reduce_gradients(
    optimizer: torch.optim.Optimizer, groups: Groups = None, pin_layout: bool = True
) -> None:
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    gradients = [p.grad for p in parameters if p.grad is not None]
    # torch_xla divides by all replicas, whatever the groups.
    all_reduce(REDUCE_SUM, gradients, 1 / runtime.world_size(), groups)


def rendezvous(tag: str, payload: bytes = b"", replicas: Sequence[int] = ()) -> list[bytes]:
    if not isinstance(payload, bytes):
        raise TypeError(f"the payload must be bytes, not {type(payload).__name__}")
    group = _world.among(replicas) if replicas else _world.group()
    _steps.sync()
    lengths = torch.empty(group.size(), dtype=torch.int64, device="cpu")
    group.all_gather_single(lengths, torch.tensor([len(payload)], device="cpu"))
    padded = bytearray(payload.ljust(int(lengths.max()) + 1))
    rows = torch.empty(group.size(), len(padded), dtype=torch.uint8, device="cpu")
    group.all_gather_single(rows, torch.frombuffer(padded, dtype=torch.uint8))
    return [row[:length].numpy().tobytes() for row, length in zip(rows, lengths, strict=True)]


def mesh_reduce(tag: str, data: Any, reduce_fn: Callable[[list[Any]], Any]) -> Any:
    _steps.sync()
    with torch.no_grad():
        on_host = _moving.moved(data, "cpu")
    if _world.size() == 1:
        return reduce_fn([on_host])
    return reduce_fn([pickle.loads(each) for each in rendezvous(tag, pickle.dumps(on_host))])


def do_on_ordinals(
    target: Callable[..., Any], data: Sequence[Any] = (), ordinals: Sequence[int] = (0,)
) -> Any:
    _steps.sync()
    on_host = _moving.moved(data, "cpu")
    result = target(*on_host) if _world.rank() in ordinals else None
    rendezvous("do_on_ordinals")
    return result


class _Replicas:
    """Each collective gives a new tensor, and splits or joins along the first dimension."""

    def __init__(self, groups: Groups, reduce_type: str = REDUCE_SUM) -> None:
        if reduce_type not in _REDUCTIONS:
            raise ValueError(f"reduce_type must be one of {[*_REDUCTIONS]}, not {reduce_type!r}")
        # Under SPMD all processes together are one replica.
        self.group = _world.among([_world.rank()]) if runtime.is_spmd() else _world.group(groups)
        self.count: int = self.group.size()
        self._is_linear = reduce_type == REDUCE_SUM or self.count == 1
        self._options = _world.dist.AllreduceOptions()
        self._options.reduceOp = getattr(_world.dist.ReduceOp, _REDUCTIONS[reduce_type])

    def require_count(self, name: str, given: int) -> None:
        if given != self.count:
            raise ValueError(f"{name} is {given}, but the group has {self.count} replicas")

    def apply(self, forward: _Map, backward: _Map, x: Tensor) -> Tensor:
        linear: Any = _Linear
        result: Tensor = linear.apply(x, forward, backward if self._is_linear else None)
        return result

    def reduce(self, x: Tensor) -> Tensor:
        total = x.clone()
        self.group.allreduce([total], self._options).wait()
        return total

    def gather(self, x: Tensor) -> Tensor:
        whole = x.new_empty(self.count * len(x), *x.shape[1:])
        self.group.all_gather_single(whole, x).wait()
        return whole

    def scatter(self, x: Tensor) -> Tensor:
        part = x.new_empty(len(x) // self.count, *x.shape[1:])
        self.group.reduce_scatter_single(part, x, self._options).wait()
        return part

    def exchange(self, x: Tensor) -> Tensor:
        received = x.new_empty(x.shape)
        self.group.all_to_all_single(received, x.contiguous(), [], []).wait()
        return received


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: _Map, backward: _Map | None) -> Tensor:
        ctx.transposed = backward
        return forward(x).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if ctx.transposed is None:
            raise NotImplementedError(
                "of the reductions across replicas, only a sum has a gradient"
            )
        return ctx.transposed(grad), None, None


def _along(dim: int, collective: _Map) -> _Map:
    return lambda x: collective(torch.atleast_1d(x).movedim(dim, 0)).movedim(0, dim)


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else (x * scale).to(x.dtype)


def _each(function: _Map, given: _Tensors, output: Any) -> _Tensors:
    if not isinstance(given, Tensor):
        outputs = [None] * len(given) if output is None else output
        return [_one(function, *pair) for pair in zip(given, outputs, strict=True)]
    return _one(function, given, output)


def _one(function: _Map, given: Tensor, output: Tensor | None) -> Tensor:
    result = function(given)
    if output is not None and output.shape != result.shape:
        raise ValueError(f"the output has the shape {list(output.shape)}, not {list(result.shape)}")
    return result if output is None else output.copy_(result)

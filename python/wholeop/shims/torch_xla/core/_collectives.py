"""The collectives of ``xla_model``, among one replica."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _moving, _steps, _world

Groups: TypeAlias = Sequence[Sequence[int]] | None
_Tensors: TypeAlias = Tensor | list[Tensor]

REDUCE_SUM, REDUCE_MUL, REDUCE_AND = "sum", "mul", "and"
REDUCE_OR, REDUCE_MIN, REDUCE_MAX = "or", "min", "max"
_REDUCTIONS = (REDUCE_SUM, REDUCE_MUL, REDUCE_AND, REDUCE_OR, REDUCE_MIN, REDUCE_MAX)


def all_reduce(
    reduce_type: str,
    inputs: _Tensors,
    scale: float = 1.0,
    groups: Groups = None,
    pin_layout: bool = True,
) -> _Tensors:
    """One tensor gives a new one, and those in a list are changed in place."""
    if reduce_type not in _REDUCTIONS:
        raise ValueError(f"reduce_type must be one of {_REDUCTIONS}, not {reduce_type!r}")
    _world.require_groups(groups)
    if isinstance(inputs, Tensor):
        return inputs.clone() if scale == 1 else (inputs * scale).to(inputs.dtype)
    if scale != 1:
        with torch.no_grad():
            for tensor in inputs:
                tensor.copy_(tensor * scale)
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
    _world.require_groups(groups)
    return _each(Tensor.clone, value, output)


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
    _require("shard_count", shard_count, 1)
    return _each(lambda tensor: all_reduce(reduce_type, tensor, scale, groups), input, output)


def all_to_all(
    value: Tensor,
    split_dimension: int,
    concat_dimension: int,
    split_count: int,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Tensor:
    _require("split_count", split_count, 1)
    _world.require_groups(groups)
    return value.clone()


def collective_broadcast(
    tensors: list[Tensor], root_ordinal: int = 0, groups: Groups = None, pin_layout: bool = True
) -> None:
    _require("root_ordinal", root_ordinal, 0)
    _world.require_groups(groups)


def broadcast_master_param(model: torch.nn.Module) -> None:
    _world.require_alone()
    _steps.sync()


def reduce_gradients(
    optimizer: torch.optim.Optimizer, groups: Groups = None, pin_layout: bool = True
) -> None:
    _world.require_groups(groups)


def rendezvous(tag: str, payload: bytes = b"", replicas: Sequence[int] = ()) -> list[bytes]:
    if not isinstance(payload, bytes):
        raise TypeError(f"the payload must be bytes, not {type(payload).__name__}")
    _world.require_groups([replicas] if replicas else None)
    _steps.sync()
    return [payload]


def mesh_reduce(tag: str, data: Any, reduce_fn: Callable[[list[Any]], Any]) -> Any:
    rendezvous(tag)
    with torch.no_grad():
        on_host = _moving.moved(data, "cpu")
    return reduce_fn([on_host])


def do_on_ordinals(
    target: Callable[..., Any], data: Sequence[Any] = (), ordinals: Sequence[int] = (0,)
) -> Any:
    rendezvous("do_on_ordinals")
    return target(*_moving.moved(data, "cpu")) if 0 in ordinals else None


def _require(name: str, given: int, only: int) -> None:
    if given != only:
        raise _world.refuse(f"{name} is {given}", f"Pass {only}.")


def _each(function: Callable[[Tensor], Any], given: _Tensors, output: Any) -> _Tensors:
    if not isinstance(given, Tensor):
        outputs = [None] * len(given) if output is None else output
        return [_one(function, *pair) for pair in zip(given, outputs, strict=True)]
    return _one(function, given, output)


def _one(function: Callable[[Tensor], Any], given: Tensor, output: Tensor | None) -> Tensor:
    if output is not None and output.shape != given.shape:
        raise _world.refuse(
            f"the output has the shape {tuple(output.shape)}", f"Give it {tuple(given.shape)}."
        )
    result: Tensor = function(given)
    return result if output is None else output.copy_(result)

"""Stands for ``torch_xla.distributed.spmd``."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils import _pytree

import wholeop
from wholeop import _native

from .. import _barrier, _missing, _redirection, _world, runtime


class Mesh:
    def __init__(
        self, device_ids: Any, mesh_shape: Sequence[int], axis_names: Sequence[str] | None = None
    ) -> None:
        self.device_ids = np.asarray(device_ids)
        count = runtime.global_runtime_device_count()
        if sorted(self.device_ids.ravel()) != list(range(count)) or math.prod(mesh_shape) != count:
            raise ValueError(
                f"a mesh of shape {tuple(mesh_shape)} has the devices {self.device_ids.tolist()}, "
                f"but there are {count}. Size it by xr.global_runtime_device_count(), or set "
                "CPU_NUM_DEVICES."
            )
        if axis_names is not None and not len(set(axis_names)) == len(axis_names) == len(
            mesh_shape
        ):
            raise ValueError(
                f"{len(mesh_shape)} axes need as many distinct names, not {axis_names}"
            )
        self.mesh_shape, self.axis_names = mesh_shape, axis_names
        _world.join()
        # The order of the devices changes no value, so they keep their own.
        self._ours = wholeop.Mesh(mesh_shape, [str(each) for each in self.shape()])

    def size(self) -> int:
        return math.prod(self.mesh_shape)

    def shape(self) -> OrderedDict[str | int, int]:
        names = self.axis_names or range(len(self.mesh_shape))
        return OrderedDict(zip(names, self.mesh_shape, strict=True))

    def get_logical_mesh(self) -> Any:
        return self.device_ids.reshape(self.mesh_shape)

    def get_axis_name_idx(self, name: str) -> int | None:
        names = list(self.axis_names or ())
        return names.index(name) if name in names else None


class HybridMesh(Mesh):
    def __init__(
        self,
        *,
        ici_mesh_shape: Sequence[int],
        dcn_mesh_shape: Sequence[int] | None = None,
        axis_names: Sequence[str] | None = None,
    ) -> None:
        pairs = zip(ici_mesh_shape, dcn_mesh_shape or [1] * len(ici_mesh_shape), strict=True)
        shape = tuple(inner * outer for inner, outer in pairs)
        super().__init__(range(math.prod(shape)), shape, axis_names)


_global_mesh: Mesh | None = None


def set_global_mesh(mesh: Mesh) -> None:
    global _global_mesh
    _global_mesh = mesh


def get_global_mesh() -> Mesh | None:
    return _global_mesh


def get_1d_mesh(axis_name: str | None = None) -> Mesh:
    count = runtime.global_runtime_device_count()
    return Mesh(range(count), (count,), None if axis_name is None else (axis_name,))


@dataclass
class ShardingSpec:
    mesh: Mesh
    partition_spec: Sequence[Any]
    minibatch: bool = False

    def __post_init__(self) -> None:
        _spec(self.mesh, self.partition_spec)
        if self.minibatch and runtime.process_count() > 1:
            raise NotImplementedError("give every process the whole batch, with minibatch=False")

    def can_apply(self, t: Tensor) -> bool:
        return t.dim() == len(self.partition_spec)

    def apply(self, t: Tensor) -> None:
        mark_sharding(t, self.mesh, self.partition_spec)


def mark_sharding(t: Tensor, mesh: Mesh, partition_spec: Sequence[Any]) -> Tensor:
    _redirection.require_device(t.device)
    if len(partition_spec) != t.dim():
        raise ValueError(
            f"the partition spec {partition_spec} needs an entry for each of the tensor's "
            f"{t.dim()} dimensions"
        )
    return wholeop.shard(t, mesh._ours, _spec(mesh, partition_spec))


mark_sharding_with_gradients = mark_sharding


def clear_sharding(t: Tensor) -> Tensor:
    _native.shard(t._cdata, None)
    return t


def apply_backward_optimization_barrier(m: nn.Module) -> None:
    """The gradients of its inputs, and those that its parameters have by then, pass one barrier."""
    m.register_full_backward_hook(_hold_gradients)


def _hold_gradients(module: nn.Module, grad_input: Any, grad_output: Any) -> None:
    gradients = [*(parameter.grad for parameter in module.parameters()), *grad_input]
    _barrier.optimization_barrier_(each for each in gradients if each is not None)


def with_sharding(data: Any, sharding: Any) -> Any:
    """``sharding`` is for each tensor of its rank, or is a dict with one for some keys."""
    if isinstance(sharding, Mapping):
        for key, each in sharding.items():
            with_sharding(data[key], each)
    elif sharding is not None:
        leaves = _pytree.tree_leaves(dict(data) if isinstance(data, Mapping) else data)
        for leaf in leaves:
            if isinstance(leaf, Tensor) and sharding.can_apply(leaf):
                sharding.apply(leaf)
    return data


def _spec(mesh: Mesh, partition_spec: Sequence[Any]) -> list[list[str]]:
    """An axis may be given by its number."""
    names = mesh._ours.axis_names
    known = dict(enumerate(names)) | dict(zip(mesh.shape(), names, strict=True))
    entries = [each if isinstance(each, tuple | list) else [each] for each in partition_spec]
    for axis in itertools.chain.from_iterable(entries):
        if axis is not None and axis not in known:
            raise ValueError(f"the mesh has no axis {axis!r}, only {list(mesh.shape())}")
    return [[known[axis] for axis in each if axis is not None] for each in entries]


_missing.explain(__name__)

"""Stands for ``torch_xla.distributed.spmd``. On a mesh of one, a tensor is its own only shard."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from .. import _missing, _redirection, _world


class Mesh:
    def __init__(
        self, device_ids: Any, mesh_shape: Sequence[int], axis_names: Sequence[str] | None = None
    ) -> None:
        self.device_ids = np.asarray(device_ids)
        if self.device_ids.ravel().tolist() != [0] or any(size != 1 for size in mesh_shape):
            raise _world.refuse(
                f"a mesh of shape {tuple(mesh_shape)} has the devices {self.device_ids.tolist()}",
                "Size it by xr.global_runtime_device_count().",
            )
        if axis_names is not None and not len(set(axis_names)) == len(axis_names) == len(
            mesh_shape
        ):
            raise ValueError(
                f"{len(mesh_shape)} axes need as many distinct names, not {axis_names}"
            )
        self.mesh_shape, self.axis_names = mesh_shape, axis_names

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
    return Mesh([0], (1,), None if axis_name is None else (axis_name,))


@dataclass
class ShardingSpec:
    mesh: Mesh
    partition_spec: Sequence[Any]
    minibatch: bool = False

    def __post_init__(self) -> None:
        _require_axes(self.mesh, self.partition_spec)

    def can_apply(self, t: Tensor) -> bool:
        return t.dim() == len(self.partition_spec)

    def apply(self, t: Tensor) -> None:
        mark_sharding(t, self.mesh, self.partition_spec)


def mark_sharding(t: Tensor, mesh: Mesh, partition_spec: Sequence[Any]) -> Tensor:
    """Checks the annotation, and gives the tensor back."""
    _redirection.require_device(t.device)
    if len(partition_spec) != t.dim():
        raise ValueError(
            f"the partition spec {partition_spec} needs an entry for each of the tensor's "
            f"{t.dim()} dimensions"
        )
    _require_axes(mesh, partition_spec)
    return t


mark_sharding_with_gradients = mark_sharding


def clear_sharding(t: Tensor) -> Tensor:
    return t


def _require_axes(mesh: Mesh, partition_spec: Sequence[Any]) -> None:
    known = [None, *range(len(mesh.mesh_shape)), *(mesh.axis_names or ())]
    for entry in partition_spec:
        for axis in entry if isinstance(entry, tuple | list) else [entry]:
            if axis not in known:
                raise ValueError(f"the mesh has no axis {axis!r}, only {list(mesh.shape())}")


_missing.explain(__name__)

"""Meshes of devices, and tensors that are split over them."""

import math
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from wholeop import _native, engine
from wholeop._distributed import world

Spec = Sequence[str | Sequence[str] | None]
_Tensor = TypeVar("_Tensor", bound=Tensor)
# XLA passes the names through strings of its own, and aborts on one that needs escaping.
_AXIS_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
planned: Any = WeakIdKeyDictionary()
"""The sharding that an export is to give each tensor."""


class Mesh:
    """A grid of devices with named axes: ``Mesh({"data": 2, "model": 2})``, or
    ``Mesh((2, 2), ("data", "model"))``.

    On the CPU, one process gets as many host devices as it asks for. After
    ``init_process_group("wholeop")``, a mesh takes the same number of devices from every process.
    An ``abstract`` mesh takes none, may have any size, and serves only for ``wholeop.export``.
    """

    __module__ = "wholeop"

    def __init__(
        self,
        shape: Mapping[str, int] | Sequence[int],
        axis_names: Sequence[str] | None = None,
        *,
        abstract: bool = False,
    ) -> None:
        if isinstance(shape, Mapping) == (axis_names is not None) or isinstance(axis_names, str):
            raise TypeError(
                'a mesh is like Mesh({"data": 2, "model": 2}) or Mesh((2, 2), ("data", "model"))'
            )
        names = tuple(shape if axis_names is None else axis_names)
        sizes = tuple(map(operator.index, shape.values() if isinstance(shape, Mapping) else shape))
        if not all(isinstance(name, str) and _AXIS_NAME.fullmatch(name) for name in names):
            raise ValueError(
                "an axis is named by up to 64 ASCII letters, digits, '_', '.' and '-', not as in "
                f"{names!r:.200}"
            )
        if not len(set(names)) == len(names) == len(sizes) or min(sizes, default=0) < 1:
            raise ValueError(
                "a mesh needs at least one axis, each with a name of its own and a size of 1 or "
                f"more, not {names!r:.200} with {sizes!r:.200}"
            )
        self.axis_names: tuple[str, ...] = tuple(map(str, names))
        self.axis_sizes: tuple[int, ...] = sizes
        self.is_abstract = bool(abstract)
        if self.is_abstract:
            if self.size >= 2**31:
                raise ValueError(f"a mesh has under 2^31 devices, not {self.size}")
            return
        processes = 1 if world.current is None else world.current.peers.size
        if self.size > processes * engine.MOST_HOST_DEVICES:
            raise ValueError(
                f"a mesh has at most {engine.MOST_HOST_DEVICES} devices in each process, not "
                f"{self.size} in {processes}. For an export, pass abstract=True."
            )
        if self.size > 1:
            _native.with_engine(lambda started: started.provide_devices(self.size))
            # The processes now run one program, which has one seed.
            _native.set_mask_salt(0)

    @property
    def shape(self) -> dict[str, int]:
        return dict(zip(self.axis_names, self.axis_sizes, strict=True))

    @property
    def size(self) -> int:
        return math.prod(self.axis_sizes)

    def __repr__(self) -> str:
        return f"Mesh({self.shape}{', abstract=True' if self.is_abstract else ''})"


class Shard(NamedTuple):
    """One device's part of a tensor."""

    offsets: tuple[int, ...]
    """Where it starts in each dimension."""
    data: Tensor
    """A copy, on the CPU."""


def shard(tensor: _Tensor, mesh: Mesh, spec: Spec) -> _Tensor:
    """Splits ``tensor`` over ``mesh``, in place, and returns it. Its shape and values stay.

    ``spec`` has an entry for each dimension: the name of the axis that splits it, several names, or
    None to leave it whole. Entries that are left off the end are None. With an abstract mesh, or on
    the meta device, the tensor stays as it is, and only an export splits it.
    """
    if not isinstance(mesh, Mesh):
        raise TypeError(f"shard takes a wholeop.Mesh, not {type(mesh).__name__}")
    is_planned = isinstance(tensor, Tensor) and (
        tensor.is_meta or (mesh.is_abstract and _native.is_live())
    )
    if not is_planned:
        _require_on_device("shard", tensor)
    if isinstance(spec, str) or not isinstance(spec, Sequence):
        raise TypeError(f'a spec is a tuple such as ("data", None), not {spec!r:.200}')
    if len(spec) > tensor.dim():
        raise ValueError(f"the spec {spec!r:.200} is longer than the shape {list(tensor.shape)}")
    axes = [_axes(mesh, entry) for entry in [*spec, *[None] * (tensor.dim() - len(spec))]]
    used = [axis for each in axes for axis in each]
    if len(used) != len(set(used)):
        raise ValueError(f"the spec {spec!r:.200} uses an axis twice")
    for dim, each in enumerate(axes):
        parts = math.prod(mesh.axis_sizes[axis] for axis in each)
        if tensor.shape[dim] % parts:
            raise ValueError(
                f"dimension {dim} of {list(tensor.shape)} cannot be split into {parts} equal "
                "parts. Pad it, or split another."
            )
    sharding = mesh.axis_names, mesh.axis_sizes, tuple(axes)
    if is_planned:
        planned[tensor] = sharding
    else:
        _native.shard(tensor._cdata, sharding)
    return tensor


def spec_of(tensor: Tensor) -> tuple[str | tuple[str, ...] | None, ...]:
    """How ``tensor`` is split, whether by ``shard`` or by Shardy. It is computed first."""
    _require_on_device("spec_of", tensor)
    names, _, axes = _native.sharding_of(tensor._cdata) or ((), (), ((),) * tensor.dim())
    entries = (tuple(names[axis] for axis in each) for each in axes)
    return tuple(each[0] if len(each) == 1 else each or None for each in entries)


def shards(tensor: Tensor) -> list[Shard]:
    """What each of this process's devices holds. A tensor that is not split has one part."""
    if not any(spec_of(tensor)):
        return [Shard((0,) * tensor.dim(), tensor.detach().cpu())]

    def copies(client: Any, array: Any) -> list[Shard]:
        found = []
        for index, part in client.parts(array):
            data = torch.empty(part.shape, dtype=tensor.dtype, device="cpu")
            _as_array(data, part.dtype)[...] = part
            found.append(Shard(_offsets(index), data.conj() if tensor.is_conj() else data))
        return found

    client = _native.with_engine(operator.attrgetter("client"))
    return _native.read_shards(tensor._cdata, lambda array: copies(client, array))


def write_shards(tensor: Tensor, parts: Mapping[tuple[int, ...], Tensor]) -> None:
    """The inverse of ``shards``, for a tensor that is split. The parts go by their offsets."""
    sharding = _native.sharding_of(tensor._cdata)
    assert sharding is not None
    dtype = _native.read_shards(tensor._cdata, operator.attrgetter("dtype"))

    def put(started: Any) -> Any:
        return started.assemble(
            tuple(tensor.shape), sharding, lambda index: _as_array(parts[_offsets(index)], dtype)
        )

    _native.write_shards(tensor._cdata, sharding, put)
    torch.autograd.graph.increment_version(tensor)


def _axes(mesh: Mesh, entry: object) -> tuple[int, ...]:
    names = entry if isinstance(entry, tuple | list) else () if entry is None else (entry,)
    for name in names:
        if name not in mesh.axis_names:
            raise ValueError(f"the mesh has no axis {name!r:.200}, only {list(mesh.axis_names)}")
    return tuple(map(mesh.axis_names.index, names))


def _offsets(index: tuple[slice, ...]) -> tuple[int, ...]:
    return tuple(each.start or 0 for each in index)


def _as_array(tensor: Tensor, dtype: Any) -> Any:
    """PyTorch gives NumPy no bfloat16."""
    return tensor.view(-1).view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)


def _require_on_device(function: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{function} takes a tensor, not {type(tensor).__name__}")
    if tensor.device.type != "wholeop":
        raise ValueError(f"{function} takes a tensor on the wholeop device, not {tensor.device}")

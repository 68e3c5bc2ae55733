"""Records the collectives of one group on device tensors. Each result is a new tensor."""

import functools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from wholeop._distributed.world import World

_COMBINERS = {"SUM": "add", "AVG": "add", "PRODUCT": "multiply", "MIN": "minimum", "MAX": "maximum"}
_FOR_BOOLS = {"add": "or", "multiply": "and", "minimum": "and", "maximum": "or"}
# XLA's collectives on the CPU have none of these.
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}


def require_reduction(reduction: str, dtype: torch.dtype) -> None:
    is_integral = not (dtype.is_floating_point or dtype.is_complex)
    if reduction not in _COMBINERS and reduction not in _BITWISE:
        raise ValueError(f"wholeop has no ReduceOp.{reduction}")
    if (
        (reduction in _BITWISE and not is_integral)
        or (reduction == "AVG" and is_integral)
        or (dtype.is_complex and reduction not in ("SUM", "AVG"))
    ):
        raise TypeError(f"ReduceOp.{reduction} does not take {dtype}")


def checked_pairs(pairs: Sequence[Sequence[int]], size: int) -> list[tuple[int, ...]]:
    routes = sorted(tuple(map(operator.index, pair)) for pair in pairs)
    if not all(len(pair) == 2 and min(pair) >= 0 and max(pair) < size for pair in routes):
        raise ValueError(f"each pair must be two of the {size} replicas, not as in {pairs}")
    if any(len(set(side)) < len(routes) for side in zip(*routes, strict=True)):
        raise ValueError(f"a replica may be a source once and a target once, not as in {pairs}")
    return routes


class Collectives:
    """``all_reduce``, ``broadcast`` and ``permute`` keep the shape. The others give vectors."""

    def __init__(self, world: World | None, ranks: Sequence[int], place: int) -> None:
        self._world = world
        self._ranks = list(ranks)
        self._place = place
        self._size = len(ranks)
        # Otherwise StableHLO has only all_reduce, since the others need groups of one size.
        self._tiles = world is None or world.peers.size % self._size == 0

    def all_reduce(self, x: Tensor, reduction: str) -> Tensor:
        if x.is_sparse:
            return self._sparse_total(x, reduction)
        if reduction in _BITWISE:
            each = self.all_gather(x).view(self._size, *x.shape)
            return functools.reduce(_BITWISE[reduction], each.unbind())
        return self._reduced("all_reduce", x, x.shape, reduction)

    def reduce_scatter(self, x: Tensor, reduction: str) -> Tensor:
        length = x.numel() // self._size
        if reduction in _BITWISE or not self._tiles:
            return self.all_reduce(x, reduction).view(self._size, length)[self._place]
        # XLA's reduce_scatter gives up on a rank that is 30 s late. Its all_reduce waits.
        self.all_reduce(x.reshape(-1)[:1], "SUM")
        return self._reduced("reduce_scatter", x.reshape(-1), [length], reduction)

    def broadcast(self, x: Tensor, source: int) -> Tensor:
        return self._record("broadcast", x, x.shape, source=self._ranks[source])

    def all_gather(self, x: Tensor) -> Tensor:
        if not self._tiles:
            return torch.cat([self.broadcast(x, each).view(-1) for each in range(self._size)])
        return self._record("all_gather", x.reshape(-1), [self._size * x.numel()])

    def all_to_all(self, x: Tensor) -> Tensor:
        if not self._tiles:
            each = self.all_gather(x).view(self._size, self._size, x.numel() // self._size)
            return each[:, self._place].reshape(-1)
        return self._record("all_to_all", x.reshape(-1), [x.numel()])

    def permute(self, x: Tensor, pairs: Sequence[Sequence[int]]) -> Tensor:
        if not pairs:
            return x.new_zeros(x.shape)
        # This one gives up on a late rank too.
        self.all_reduce(x.new_zeros((), dtype=torch.float32), "SUM")
        sources, targets = ([self._ranks[pair[side]] for pair in pairs] for side in (0, 1))
        return self._record("collective_permute", x, x.shape, sources=sources, targets=targets)

    def _sparse_total(self, x: Tensor, reduction: str) -> Tensor:
        """Has each entry that any rank has. It travels dense, since the shapes must agree."""
        if _COMBINERS.get(reduction) != "add":
            raise ValueError(f"ReduceOp.{reduction} does not take sparse tensors")
        held = torch.zeros(x.shape[: x.sparse_dim()], dtype=torch.bool, device=x.device)
        held[tuple(x._indices())] = True
        total = self.all_reduce(x.to_dense(), reduction)
        indices = self.all_reduce(held, "MAX").nonzero().T
        return torch.sparse_coo_tensor(
            indices, total[tuple(indices)], x.shape, check_invariants=False, is_coalesced=True
        )

    def _reduced(self, name: str, x: Tensor, shape: Sequence[int], reduction: str) -> Tensor:
        combiner = _COMBINERS[reduction]
        if x.dtype == torch.bool:
            combiner = _FOR_BOOLS[combiner]
        total = self._record(name, x, shape, combiner=combiner)
        return total / self._size if reduction == "AVG" else total

    def _record(self, name: str, x: Tensor, shape: Sequence[int], **attributes: object) -> Tensor:
        x = x.resolve_conj().resolve_neg()
        if self._world is None or self._size == 1 or not x.numel():
            return x.reshape(shape).clone(memory_format=torch.contiguous_format)
        if x.is_complex():
            pairs = torch.view_as_real(x).reshape(-1)
            parts = self._record(name, pairs, [2 * torch.Size(shape).numel()], **attributes)
            return torch.view_as_complex(parts.view(*shape, 2))
        result = x.new_empty(shape)
        self._world.record(name, x, result, ranks=self._ranks, **attributes)
        return result

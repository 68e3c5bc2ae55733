"""Checks the arguments of torch.distributions on the host, from one copy of each small tensor.

PyTorch's own check is up to eight ops and a read for each argument. It still runs for whatever
does not pass here, and so raises its own error.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints
from torch.distributions.utils import lazy_property

from wholeop import _native, _patches

_FIXED_BOUNDS = {
    type(constraints.real): (-math.inf, math.inf),
    type(constraints.boolean): (0, 1),
    type(constraints.simplex): (0, 2),
}
_OWN_BOUNDS = (
    constraints.greater_than,
    constraints.greater_than_eq,
    constraints.interval,
    constraints.integer_interval,
)
_WHOLE = (type(constraints.boolean), constraints.integer_interval)
_NO_SHAPE = torch.Size()


@functools.lru_cache(maxsize=256)
def _limits(kind: type, low: float, high: float, rank: int) -> _native.Limits | None:
    # A comparison would round any other bound to float32.
    if False in [math.isinf(x) or (abs(x) < 2**24 and x == int(x)) for x in (low, high)]:
        return None
    if kind is constraints.greater_than:
        # With denormals flushed, eager takes a smaller excess for none.
        low = max(math.nextafter(low, math.inf), low + 2**-126)
    return _native.Limits(low, high, kind in _WHOLE, kind is type(constraints.simplex), rank)


def _limits_of(constraint: Any) -> _native.Limits | None:
    inner = constraint
    while type(inner) is constraints.independent:
        inner = inner.base_constraint
    kind: Any = type(inner)
    if kind in _FIXED_BOUNDS:
        return _limits(kind, *_FIXED_BOUNDS[kind], constraint.event_dim)
    if kind not in _OWN_BOUNDS:
        return None
    low, high = inner.lower_bound, getattr(inner, "upper_bound", math.inf)
    if not {type(low), type(high)} <= {int, float}:
        return None
    return _limits(kind, low, high, constraint.event_dim)


def _has_valid_arguments(distribution: Distribution) -> bool:
    kind, own = type(distribution), vars(distribution)
    wanted: object = kind.arg_constraints
    if type(wanted) is not dict or "arg_constraints" in own:
        return False
    found = []
    for name, constraint in wanted.items():
        if name not in own and isinstance(getattr(kind, name, None), lazy_property):
            continue
        value = own.get(name)
        if not isinstance(value, Tensor) or value.is_cpu or not (limits := _limits_of(constraint)):
            return False
        found.append((value, limits))
    return bool(found) and _native.are_within(found)


@_patches.around("torch.distributions.distribution:Distribution.__init__")
def _begin(
    begin: _patches.Original,
    self: Distribution,
    batch_shape: torch.Size = _NO_SHAPE,
    event_shape: torch.Size = _NO_SHAPE,
    validate_args: bool | None = None,
) -> None:
    validates = self._validate_args if validate_args is None else validate_args
    if not validates or torch.compiler.is_compiling() or not _has_valid_arguments(self):
        begin(self, batch_shape, event_shape, validate_args)
        return
    follows_default = validate_args is None and "_validate_args" not in vars(self)
    begin(self, batch_shape, event_shape, False)
    if follows_default:
        del self._validate_args
    else:
        self._validate_args = validates


def _is_valid_sample(distribution: Distribution, value: Tensor) -> bool:
    shape = distribution._batch_shape + distribution._event_shape
    if shape and value.shape[-len(shape) :] != shape:
        return False
    try:
        limits = _limits_of(distribution.support)
    except NotImplementedError:
        return False
    return limits is not None and _native.are_within([(value, limits)])


@_patches.around("torch.distributions.distribution:Distribution._validate_sample")
def _validate_sample(validate: _patches.Original, self: Distribution, value: Any) -> None:
    is_checked_here = type(value) is Tensor and not (value.is_cpu or torch.compiler.is_compiling())
    if not is_checked_here or not _is_valid_sample(self, value):
        validate(self, value)

"""How far a result may lie from the expected one."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# A result may be off by this share of its largest value, plus this many times what one rounding of
# the operands changes it by. Half types compute in float32, so their own rounding covers more.
_BOUNDS = {
    torch.bfloat16: (2**-6, 2),
    torch.float16: (2e-3, 2),
    torch.float32: (2e-5, 8),
    torch.float64: (1e-12, 8),
}
# A value this low is taken for a mask.
_MASKED = -1e4


def share_of(dtype: torch.dtype, rtol: float | None) -> float:
    """``rtol`` is the user's, in place of the usual share. Integers have none."""
    usual = _BOUNDS.get(dtype.to_real(), (0, 0))[0]
    return rtol if usual and rtol is not None else usual


def allowed(
    dtype: torch.dtype, rtol: float | None, scale: float, noise: float, reach: float
) -> float:
    """``scale`` and ``reach`` are the largest of the result and of the operands, and ``noise`` is
    how far right answers were seen to lie apart."""
    share, roundings = share_of(dtype, rtol), _BOUNDS.get(dtype.to_real(), (0, 0))[1]
    # Below its smallest normal number, a float has a fixed spacing, and XLA flushes it to zero.
    floor = torch.finfo(dtype).tiny if roundings else 0
    # More than this is no rounding: the operands were moved across a step, as of floor().
    credible = (2**-30 if dtype.to_real() == torch.float64 else 2**-11) * max(scale, reach)
    return share * scale + roundings * min(noise, credible + share * scale) + floor


def is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def nudged(tensors: list[Tensor], seed: int = 0, least: float = 0) -> list[Tensor]:
    """A scattered half of the elements, one rounding or the share ``least`` nearer to zero.

    Scalars are settings, and stay.
    """
    generator = torch.Generator().manual_seed(seed)

    def move(x: Tensor) -> Tensor:
        is_moved = (torch.rand(x.shape, generator=generator) < 0.5) & (x.real > _MASKED)
        moved = _widest(x) * (1 - max(torch.finfo(x.dtype).eps, least))
        return torch.where(is_moved, moved.to(x.dtype), x)

    return [move(x) if is_inexact(x) and x.dim() else x for x in tensors]


def largest(x: Tensor) -> float:
    """Of the finite magnitudes that are no masks."""
    sizes = _widest(x).abs()[torch.isfinite(x) & (_widest(x).real > _MASKED)]
    return sizes.max().item() if sizes.numel() else 0.0


def _widest(x: Tensor) -> Tensor:
    return x.to(torch.complex128 if x.is_complex() else torch.float64)


@dataclass
class Expected:
    """An element may be off by ``atol + rtol * abs(value)``. NaN and infinities must match."""

    value: Tensor
    atol: float
    rtol: float

    @classmethod
    def of(
        cls, value: Tensor, nearby: list[Tensor], reach: float, rtol: float | None
    ) -> "Expected":
        """``nearby`` come from nudged operands."""
        if not is_inexact(value):
            return cls(value, 0, 0)
        counts = _widest(value).real > _MASKED
        noise = max(
            (largest((_widest(x) - _widest(value)).abs() * counts) for x in nearby), default=0
        )
        atol = allowed(value.dtype, rtol, largest(value), noise, reach)
        return cls(value, atol, share_of(value.dtype, rtol))

    @classmethod
    def of_update(
        cls, value: Tensor, old: Tensor, rtol: float | None, least: float = 0
    ) -> "Expected":
        """A parameter dwarfs its change, so the share is of that, beside the sum's rounding."""
        change = largest(change_between(value, old))
        atol = 8 * share_of(value.dtype, rtol) * change + least + torch.finfo(value.dtype).tiny
        return cls(value, atol, torch.finfo(value.dtype).eps * (1 if value.itemsize == 2 else 4))

    def fault_of(self, actual: Tensor) -> str | None:
        """In words that follow the result's name."""
        value = self.value
        if (actual.shape, actual.dtype) != (value.shape, value.dtype):
            return f"is {_type(actual)}, not {_type(value)}"
        agrees = (actual == value) | ((actual != actual) & (value != value))
        errors = (_widest(actual) - _widest(value)).abs().nan_to_num(math.inf, math.inf)
        bounds = self.atol + self.rtol * _widest(value).abs().nan_to_num(0, 0)
        is_wrong = ~agrees & ((errors > bounds) | (not is_inexact(value)))
        if not is_wrong.any():
            return None
        worst = torch.where(is_wrong, errors - bounds, -1).argmax()
        place = (
            tuple(int(each) for each in torch.unravel_index(worst, value.shape))
            if value.dim()
            else ()
        )
        return (
            f"is off by {errors[place]:.2e} at {list(place)}, where {bounds[place]:.2e} is "
            f"allowed: {actual[place].item():.7g} for {value[place].item():.7g}. "
            f"Wrong elements: {int(is_wrong.sum())} of {value.numel()}."
        )


def training_fault(
    actual: Tensor, value: Tensor, old: Tensor, changes: list[Tensor], share: float
) -> str | None:
    """For a parameter after a whole step. ``changes`` are those that nudged inputs gave it."""
    if (actual.shape, actual.dtype) != (value.shape, value.dtype):
        return f"is {_type(actual)}, not {_type(value)}"
    agrees = (actual == value) | (actual.isnan() & value.isnan())
    errors = (
        (_widest(actual) - _widest(value))
        .abs()
        .nan_to_num(math.inf)
        .masked_fill(agrees, 0)
        .flatten()
    )
    change = change_between(value, old).nan_to_num(0, 0, 0)
    # Adam makes a full step of a gradient that is only rounding, so a few may go the other way.
    worst = errors.topk(min(len(errors) // 50 + 1, len(errors) // 2)).indices
    errors[worst[errors[worst] <= 2.1 * largest(change)]] = 0
    noise = max(float((each - change).nan_to_num(0, 0, 0).norm()) for each in changes)
    rounding = torch.finfo(value.dtype).eps * float(_widest(value).nan_to_num(0, 0, 0).norm())
    bound = 3 * noise + 4 * share * float(change.norm()) + rounding
    if errors.norm() <= bound:
        return None
    return (
        f"is off by a length of {errors.norm():.2e}, where {bound:.2e} is allowed. Its update has "
        f"the length {change.norm():.2e}."
    )


def change_between(new: Tensor, old: Tensor) -> Tensor:
    return _widest(new) - _widest(old)


def _type(x: Tensor) -> str:
    return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"

"""The attributes that a rule gives to the new composite."""

import math
import struct
from dataclasses import dataclass
from typing import Any

from wholeop.profiles.facts import UnfitError, Use, shown

NUMBER_TYPES = {"f32": "f", "f64": "d", "i32": "i", "i64": "q", "ui32": "I"}
"""With their codes for ``struct``."""
_LONGEST_RANGE = 1024


@dataclass(frozen=True)
class Setting:
    """A fact by name, or else a value. The other fields apply in order."""

    source: str | None = None
    value: Any = None
    power: str | None = None
    plus: int | float | None = None
    range_from: int | None = None
    type: str | None = None
    dense: bool = False

    @property
    def facts(self) -> list[str]:
        return [name for name in (self.source, self.power) if name is not None]

    @property
    def needs_numbers(self) -> bool:
        return any(each is not None for each in (self.power, self.plus, self.range_from, self.type))

    def of(self, use: Use) -> Any:
        if self.source is None:
            return self.made_from(self.value)
        if not self.needs_numbers:
            return use.fact(self.source)
        value = use.value(self.source)
        if self.power is not None:
            value = _power(_number(value), _number(use.value(self.power)))
        return self.made_from(value)

    def made_from(self, value: Any) -> Any:
        if self.plus is not None:
            value = _number(value) + self.plus
        if self.range_from is not None:
            if not isinstance(value, int) or value - self.range_from > _LONGEST_RANGE:
                raise UnfitError(f"{shown(value)} cannot end a range")
            value = list(range(self.range_from, value))
        if self.type is None:
            if isinstance(value, int) and not -(2**63) <= value < 2**63:
                raise UnfitError(f"{value} does not fit in i64")
            return value
        return _dense(value, self.type) if self.dense else _typed(value, self.type)


def _number(value: Any) -> int | float:
    if not isinstance(value, int | float):
        raise UnfitError(f"{shown(value)} is not a number")
    return value


def _power(base: float, exponent: float) -> float:
    try:
        return math.pow(base, exponent)
    except (OverflowError, ValueError):
        raise UnfitError(f"{base} has no power {exponent}") from None


def _literal(value: Any, kind: str) -> str:
    """In MLIR's syntax."""
    try:
        packed = struct.pack(">" + NUMBER_TYPES[kind], _number(value))
    except (struct.error, OverflowError):
        raise UnfitError(f"{shown(value)} does not fit in {kind}") from None
    return f"0x{packed.hex()}" if kind[0] == "f" else str(int(value))


def _typed(value: Any, kind: str) -> Any:
    if isinstance(value, list):
        return [_typed(element, kind) for element in value]
    return (f"{_literal(value, kind)} : {kind}",)


def _dense(value: Any, kind: str) -> tuple[str]:
    def written(part: Any) -> tuple[str, str]:
        """The elements, and the sizes."""
        if not isinstance(part, list):
            return _literal(part, kind), ""
        rows = [written(row) for row in part]
        shapes = {sizes for _, sizes in rows}
        if len(shapes) > 1:
            raise UnfitError(f"{shown(value)} has rows of different lengths")
        return f"[{', '.join(text for text, _ in rows)}]", f"{len(part)}x{''.join(shapes)}"

    elements, sizes = written(value)
    return (f"dense<{elements}> : tensor<{sizes}{kind}>",)

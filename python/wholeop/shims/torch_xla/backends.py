"""Stands for ``torch_xla.backends``."""

from . import _missing

_PRECISIONS = ("default", "high", "highest")
_precision = "default"


def set_mat_mul_precision(precision: str) -> None:
    """It is the least that a script accepts, and changes no program."""
    global _precision
    if precision not in _PRECISIONS:
        raise ValueError(f"the precision must be one of {_PRECISIONS}, not {precision!r}")
    _precision = precision


def get_mat_mul_precision() -> str:
    return _precision


_missing.explain(__name__)

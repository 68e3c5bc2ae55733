"""Numbers and vectors in MLIR's own syntax, which the extension takes and gives as ``(text,)``."""

import re
from typing import Any

import numpy as np

_LONGEST_VECTOR = 100_000
_TYPE = r"f16|f32|f64|i1|[su]?i(?:8|16|32|64)"
_NUMBER = re.compile(rf"([-+.\w]+) : ({_TYPE}|bf16|index)")
_VECTOR = re.compile(rf"dense<(.*)> : tensor<(\d{{1,6}})x({_TYPE})>")


def as_float32(value: float) -> tuple[str]:
    return (f"{_float32_bits(value)} : f32",)


def as_vector(values: list[Any]) -> tuple[str]:
    """For values that are all bool, all int, or all float, which become f32."""
    kind = {bool: "i1", int: "i64", float: "f32"}[type(values[0])]
    elements = (_float32_bits(x) if kind == "f32" else str(x).lower() for x in values)
    return (f"dense<[{', '.join(elements)}]> : tensor<{len(values)}x{kind}>",)


def plain(value: Any) -> Any:
    """With Python's numbers and lists in place of those in MLIR's syntax, at any depth.

    A narrow float becomes the shortest decimal that stands for it, so 1e-5 is 1e-5 again.
    """
    if isinstance(value, list):
        return [plain(each) for each in value]
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if not isinstance(value, tuple):
        return value
    try:
        if found := _NUMBER.fullmatch(value[0]):
            return _number(*found.groups())
        if (found := _VECTOR.fullmatch(value[0])) and int(found[2]) <= _LONGEST_VECTOR:
            return _vector(found[1], int(found[2]), found[3])
    except (ValueError, OverflowError):
        return value
    return value


def _float32_bits(value: float) -> str:
    with np.errstate(over="ignore"):
        return f"0x{int(np.float32(value).view(np.uint32)):08X}"


def _dtype(kind: str) -> np.dtype[Any]:
    return np.dtype(f"<{kind.removeprefix('s')[0]}{int(kind.lstrip('fisu')) // 8}")


def _number(text: str, kind: str) -> bool | int | float:
    if kind == "i1":
        return text not in ("false", "0")
    if "f" not in kind:
        return int(text)
    if not text.startswith("0x"):
        return float(text) if kind == "bf16" else float(str(_dtype(kind).type(text)))
    text, kind = (f"{text}0000", "f32") if kind == "bf16" else (text, kind)
    dtype = _dtype(kind)
    return float(str(np.frombuffer(int(text, 16).to_bytes(dtype.itemsize, "little"), dtype)[0]))


def _vector(elements: str, length: int, kind: str) -> list[Any]:
    if not elements.startswith('"'):
        listed = [_number(each, kind) for each in re.findall(r"[^\[\], ]+", elements)]
        return listed if elements.startswith("[") else listed * length
    # MLIR prints a long one as its bytes. Some releases pack eight bools into each.
    data = np.frombuffer(bytes.fromhex(elements[3:-1]), np.uint8)
    if kind == "i1":
        flags = data if len(data) == length else np.unpackbits(data, bitorder="little")[:length]
        return [bool(each) for each in flags]
    return [_number(str(each), kind) for each in data.view(_dtype(kind))]

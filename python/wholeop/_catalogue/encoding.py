"""Python values as a composite's attributes, in the form that the extension takes and gives."""

import numbers
from typing import Any

import torch

from wholeop._catalogue import literals

_DTYPES = {
    torch.bool: b"i1",
    **{getattr(torch, f"int{bits}"): b"i%d" % bits for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): b"ui%d" % bits for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"float{bits}"): b"f%d" % bits for bits in (16, 32, 64)},
    torch.bfloat16: b"bf16",
    torch.complex64: b"complex<f32>",
    torch.complex128: b"complex<f64>",
}
_NAMED_DTYPES = {name: dtype for dtype, name in _DTYPES.items()}

DEEPEST = 32
MOST_VALUES = 100_000
LONGEST_TEXT = 1_000_000


class UnencodableError(Exception):
    """Its text goes on from the name of the argument."""


class Encoder:
    """Counts what one call encodes."""

    def __init__(self) -> None:
        self._values = self._characters = 0

    def encode(self, value: object, depth: int = 0) -> Any:
        """A tensor, which is an operand, leaves None in its place."""
        self._values += 1
        if depth > DEEPEST:
            raise UnencodableError(f"is nested more than {DEEPEST} deep")
        if self._values > MOST_VALUES:
            raise UnencodableError(f"brings the attributes to more than {MOST_VALUES} values")
        if value is None or isinstance(value, torch.Tensor):
            return None
        if isinstance(value, bool):
            return value
        if isinstance(value, numbers.Integral):
            if not -(2**63) <= int(value) < 2**63:
                raise UnencodableError("holds an integer that needs more than 64 bits")
            return int(value)
        if isinstance(value, numbers.Real):
            return float(value)
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, torch.dtype) and value in _DTYPES:
            return _DTYPES[value]
        if isinstance(value, list | tuple):
            return [self.encode(element, depth + 1) for element in value]
        if isinstance(value, dict):
            return {self.key(key): self.encode(each, depth + 1) for key, each in value.items()}
        kind = value if isinstance(value, torch.dtype) else f"a {type(value).__name__}"
        raise UnencodableError(f"{'holds' if depth else 'is'} {kind}")

    def key(self, key: object) -> str:
        if not isinstance(key, str) or not key:
            raise UnencodableError(f"has the key {key!r:.40}, where keys are non-empty strings")
        return self._text(key)

    def _text(self, text: str) -> str:
        self._characters += len(text)
        if self._characters > LONGEST_TEXT:
            raise UnencodableError(f"brings the attributes to more than {LONGEST_TEXT} characters")
        try:
            return text.encode().decode()
        except UnicodeEncodeError:
            raise UnencodableError("holds text that is not valid Unicode") from None


def dtype_name(dtype: torch.dtype) -> bytes:
    return _DTYPES[dtype]


def decode(value: Any) -> Any:
    if isinstance(value, tuple):  # MLIR syntax, from a module that was read.
        read = literals.plain(value)
        return value[0] if read is value else read
    if isinstance(value, bytes):
        return _NAMED_DTYPES[value]
    if isinstance(value, list):
        return [decode(element) for element in value]
    if isinstance(value, dict):
        return {key: decode(each) for key, each in value.items()}
    return value

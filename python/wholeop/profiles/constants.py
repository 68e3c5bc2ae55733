"""The value of an operand that is a constant."""

import math
import re
from typing import Any

import torch

from wholeop._catalogue import encoding, literals

Step = tuple[str, dict[str, Any], tuple[list[int], bytes]]
"""An op's name, attributes and result type."""

_MOST_ELEMENTS = 1024
_DENSE = re.compile(r"dense<(.*)> : tensor<.*>", re.DOTALL)


def value_of(steps: list[Step]) -> Any:
    """A number if it has one element or repeats one, or else nested lists. None if it is unknown.

    ``steps`` are a ``constant`` and the ops that convert, reshape or broadcast it.
    """
    if not steps or any(dtype.startswith(b"complex") for _, _, (_, dtype) in steps):
        return None
    (_, attributes, (shape, dtype)), *later = steps
    dense = _DENSE.fullmatch(attributes["value"][0])
    if dense is None or not dense[1]:
        return None
    value = _elements(dense[1], dtype, math.prod(shape))
    value = value.reshape(shape if value.numel() > 1 else [])
    for name, attributes, (shape, dtype) in later:
        if name == "stablehlo.convert":
            value = value.to(encoding.decode(dtype))
        elif value.dim() == 0:
            continue
        elif name == "stablehlo.reshape":
            value = value.reshape(shape)
        elif math.prod(shape) > _MOST_ELEMENTS:
            return None
        else:
            others = [1] * (len(shape) - value.dim())
            dims = attributes["broadcast_dimensions"]
            value = value.reshape(*value.shape, *others).movedim([*range(value.dim())], dims)
            value = value.expand(shape)
    return value.tolist()


def _elements(text: str, kind: bytes, count: int) -> torch.Tensor:
    dtype = encoding.decode(kind)
    if not text.startswith('"0x'):
        words = re.findall(r"[^\s,\[\]]+", text)
        values = [literals.plain((f"{word} : {kind.decode()}",)) for word in words]
    elif dtype == torch.bool:
        values = literals.plain((f"dense<{text}> : tensor<{count}xi1>",))
    else:
        return torch.frombuffer(bytearray.fromhex(text[3:-1]), dtype=dtype)
    return torch.tensor(values, dtype=dtype, device="cpu")

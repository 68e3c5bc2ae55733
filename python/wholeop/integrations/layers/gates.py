"""Reads what an expert of transformers does between its two products, as attributes of `experts`.

The model's own gate runs on a `_Term`, which writes down each op where a tensor would compute it.
"""

from typing import Any

import torch

from wholeop.integrations.layers import activations
from wholeop.integrations.layers.twins import Twin

_Form = tuple[Any, ...] | str
_Attributes = dict[str, Any]
_EVERY_OTHER = {"even": (..., slice(None, None, 2)), "odd": (..., slice(1, None, 2))}


class _Term:
    """An op that it lacks raises. Casts only widen, or go back to the type of the input."""

    dtype = object()

    def __init__(self, form: _Form) -> None:
        self.form = form

    def chunk(self, chunks: int, dim: int) -> tuple["_Term", "_Term"]:
        return _Term(("first", self.form, chunks, dim)), _Term(("second", self.form, chunks, dim))

    def __getitem__(self, key: object) -> "_Term":
        return _Term(next(((name, self.form) for name, x in _EVERY_OTHER.items() if x == key), ""))

    def clamp(self, min: object = None, max: object = None) -> "_Term":
        return _Term(("clamp", self.form, min, max))

    def __mul__(self, other: object) -> "_Term":
        return _Term(("times", self.form, getattr(other, "form", other)))

    def __add__(self, other: object) -> "_Term":
        return _Term(("plus", self.form, other))

    def float(self) -> "_Term":
        return self

    def to(self, dtype: object) -> "_Term":
        return self if dtype is self.dtype else _Term("")

    @classmethod
    def __torch_function__(cls, function: Any, _: object, args: Any, kwargs: Any = None) -> "_Term":
        names = {torch.sigmoid: "sigmoid", torch.nn.functional.silu: "silu"}
        return _Term(("apply", args[0].form, names.get(function)))


def attributes_of(module: Any) -> _Attributes | None:
    """None for a gate that the composite cannot express. One of yours may do more than compute."""
    activation = activations.name_of(getattr(module, "act_fn", None))
    if not module.has_gate:
        return {"activation": activation, "gated": False} if activation else None
    gate = getattr(module._apply_gate, "__func__", None)
    if not getattr(gate, "__module__", "").startswith("transformers."):
        return None
    twin = Twin(module, act_fn=lambda x: _Term(("apply", x.form, activation)))
    try:
        form = gate(twin, _Term("input")).form  # type: ignore[misc]
    except (AttributeError, TypeError):
        return None
    match form:
        case ("times", first, second):
            return _read(first, second) or _read(second, first)
    return None


def _read(gate: _Form, up: _Form) -> _Attributes | None:
    """Takes the ops off each factor, from its last to its first."""
    numbers: _Attributes = {}
    match up:
        case ("plus", up, int() | float() as offset):
            numbers["up_offset"] = offset
    match up:
        case ("clamp", inner, int() | float() as low, high) if high == -low >= 0:
            up, numbers["up_limit"] = inner, high
    match gate:
        case ("clamp", gate, None, int() | float() as limit):
            numbers["activation_limit"] = limit
    match gate:
        case ("apply", gate, str(activation)) if activation != "sigmoid":
            pass
        case ("times", gate, ("apply", ("times", same, float(sharpness)), "sigmoid")) if (
            same == gate and sharpness > 0
        ):
            activation, numbers["sharpness"] = "silu", sharpness
        case _:
            return None
    match gate:
        case ("clamp", gate, None, int() | float() as limit):
            numbers["gate_limit"] = limit
    found = {"activation": activation, "gated": True} | {k: float(x) for k, x in numbers.items()}
    if (gate, up) == (("even", "input"), ("odd", "input")):
        return found | {"interleaved": True}
    return found if (gate, up) == (("first", "input", 2, -1), ("second", "input", 2, -1)) else None

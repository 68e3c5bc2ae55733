"""The ``attr`` of a StableHLOCompositeBuilder."""

import json
from typing import Any

import torch

from wholeop._catalogue import encoding, literals
from wholeop._composites.operands import attributes_of, tensors_in


def for_module(name: str, attr: Any) -> dict[str, Any]:
    """With the types that torch_xla gives them, which its consumers match on."""
    return {key: _typed(value) for key, value in _encoded(name, attr).items()}


def to_json(name: str, attr: Any) -> str:
    # No key is empty, so that one can stand for a dtype.
    return json.dumps(_encoded(name, attr), default=lambda dtype: {"": dtype.decode()})


def from_json(text: str) -> Any:
    return json.loads(text, object_hook=lambda x: encoding.decode(x[""].encode()) if "" in x else x)


def _encoded(name: str, attr: Any) -> dict[str, Any]:
    attr = {} if attr is None else attr
    if not isinstance(attr, dict) or any(tensors_in(attr, "")):
        raise ValueError(f"attr must be a dict of numbers, strings and lists, not {attr!r:.80}")
    try:
        return attributes_of(name, attr)
    except (TypeError, encoding.UnencodableError) as error:
        raise ValueError(str(error)) from None


def _typed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _typed(each) for key, each in value.items()}
    if not isinstance(value, list):
        return literals.as_float32(value) if isinstance(value, float) else value
    if set(map(type, value)) in ({bool}, {int}, {float}):
        return literals.as_vector(value)
    return [_typed(each) for each in value]


torch.compiler.assume_constant_result(to_json)

"""Moves the tensors in a batch or a checkpoint."""

import copy
import dataclasses
from collections.abc import MutableMapping
from types import ModuleType
from typing import Any

import torch


def moved(data: Any, device: torch.device | str) -> Any:
    """Containers are copied and keep their types. One tensor that occurs twice stays one."""
    seen: dict[int, tuple[object, Any]] = {}

    def visit(value: Any) -> Any:
        if id(value) not in seen:
            seen[id(value)] = value, value  # What a cycle finds.
            seen[id(value)] = value, convert(value)
        return seen[id(value)][1]

    def convert(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            there = value.to(device)
            if isinstance(value, torch.nn.Parameter) and there is not value:
                return torch.nn.Parameter(there.detach(), value.requires_grad)
            return there
        if isinstance(value, list | tuple):
            items = [visit(each) for each in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return getattr(value, "_make", type(value))(items)
        if isinstance(value, MutableMapping):
            return replaced(value, dict(value), type(value).__setitem__)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
            return replaced(value, fields, object.__setattr__)
        if isinstance(getattr(value, "__dict__", None), dict) and not _is_code(value):
            return replaced(value, vars(value), object.__setattr__)
        return value

    def replaced(value: Any, parts: dict[Any, Any], assign: Any) -> Any:
        changes = {key: new for key, old in parts.items() if (new := visit(old)) is not old}
        if changes:
            value = copy.copy(value)
        for key, new in changes.items():
            assign(value, key, new)
        return value

    return visit(data)


def _is_code(value: object) -> bool:
    return isinstance(value, ModuleType) or (
        callable(value) and not isinstance(value, torch.nn.Module)
    )

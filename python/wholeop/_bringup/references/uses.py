"""One use of a built-in composite, with the values of its operands."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from wholeop._catalogue import signatures

Type = tuple[list[int], torch.dtype]


class Use:
    """Its operands and attributes are members by their names, and are None where it lacks them."""

    def __init__(
        self, name: str, operands: list[Tensor], attributes: dict[str, Any], results: list[Type]
    ) -> None:
        self.name, self.results = name, results
        listed, declared, self.all_results = signatures.parts(name)
        self.given: dict[str, Any] = dict.fromkeys([x.rstrip("?[]") for x in listed] + declared)
        self.given |= {key: attributes[key] for key in declared if key in attributes}
        labels = signatures.operand_names(name, attributes, len(operands))
        for label, operand in zip(labels, operands, strict=True):
            key, _, position = label.partition(".")
            if position:
                elements = self.given[key] or []
                operand = [*elements, *[None] * (int(position) - len(elements)), operand]  # type: ignore[assignment]
            self.given[key] = operand
        named = attributes.get("result_names")
        self.places = [*map(self.all_results.index, named)] if named else [*range(len(results))]

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["given"][name]
        except KeyError:
            raise AttributeError(name) from None

    def with_given(self, /, **changes: Any) -> "Use":
        other = object.__new__(Use)
        vars(other).update(vars(self), given=self.given | changes)
        return other

    def widened(self) -> "Use":
        """With its half types as float32, which a composite computes in."""
        tensors = {name: x for name, x in self.given.items() if isinstance(x, Tensor)}
        return self.with_given(**{name: wide(x) for name, x in tensors.items()})


def wide(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.bfloat16, torch.float16) else x


Reference = Callable[[Use], Any]
"""Gives a tensor, or all that the composite can give, with None for what eager has no value for."""


def gradient_of(forward: Reference, upstream: tuple[str, ...] = ("grad_output",)) -> Reference:
    """By autograd. ``upstream`` names the gradients of the forward op's first results."""

    def backward(use: Use) -> list[Tensor | None]:
        names = [name.removeprefix("grad_") for name in use.all_results]
        names = ["self" if x == "input" and "input" not in use.given else x for x in names]
        leaves = {
            x: use.given[x].detach().requires_grad_() for x in names if use.given[x] is not None
        }
        with torch.enable_grad():
            found = forward(use.with_given(**leaves))
        results = found if isinstance(found, tuple | list) else [found]
        pairs = [(y, use.given[g]) for y, g in zip(results, upstream, strict=False)]
        pairs = [(y, g.to(y.dtype)) for y, g in pairs if g is not None]
        ys, gs = zip(*pairs, strict=True)
        gradients = torch.autograd.grad(ys, [*leaves.values()], gs, materialize_grads=True)
        by_name = dict(zip(leaves, gradients, strict=True))
        return [by_name.get(name) for name in names]

    return backward

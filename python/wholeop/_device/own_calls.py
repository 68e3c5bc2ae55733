"""Records the composites that no ATen op stands for, with their gradients."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from wholeop import _native
from wholeop._catalogue.selecting import CATALOGUE

Operands = Mapping[str, Tensor | None]


def are_plain(tensors: Iterable[object]) -> bool:
    """Whether they are dense tensors on the device, whose ops no transform or mode needs to see."""
    given: list[Any] = [each for each in tensors if each is not None]
    return (
        set(map(type, given)) <= {Tensor, nn.Parameter}
        and {(each.device.type, each.layout) for each in given} == {("wholeop", torch.strided)}
        and _native.are_plain([each._cdata for each in given])
    )


def may_be_whole(*tensors: object) -> bool:
    """Tracers need the small ops, and so do hooks that may change what those save."""
    if torch.compiler.is_compiling() or torch._C._is_tracing() or not are_plain(tensors):
        return False
    return not (torch.is_grad_enabled() and _native.hooks_may_change_tensors())


def record(
    entry: str,
    operands: Iterable[tuple[str, Tensor | None]],
    attributes: dict[str, Any],
    results: Sequence[Tensor | None],
) -> None:
    """The caller has checked the shapes. Operands come in the order of the signature."""
    given = [(name, tensor) for name, tensor in operands if tensor is not None]
    _native.record(
        entry,
        [(name, tensor._cdata) for name, tensor in given],
        attributes,
        [None if tensor is None else tensor._cdata for tensor in results],
    )


@dataclass
class Call:
    """A use of a composite whose gradient is ``<entry>_backward``.

    That takes the gradients of the results, the operands, and the results that are ``kept``.
    """

    entry: str
    attributes: dict[str, Any]
    results: Mapping[str, tuple[Sequence[int], torch.dtype] | None]
    """All that the entry can give. The first is ``output``."""
    small_ops: Callable[..., Sequence[Tensor | None]]
    """From the operands to the results, for a gradient that is differentiated again."""
    kept: Sequence[str] = ()

    def __call__(self, **operands: Tensor | None) -> tuple[Any, ...]:
        return _Whole.apply(self, list(operands), *operands.values())  # type: ignore[no-any-return, no-untyped-call]


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, names: list[str], *operands: Tensor | None) -> Any:
        results = {
            name: kind and torch.empty(kind[0], dtype=kind[1], device="wholeop")
            for name, kind in call.results.items()
        }
        record(call.entry, zip(names, operands, strict=True), call.attributes, [*results.values()])
        ctx.call, ctx.names = call, names
        # Small ops would let the caller overwrite the output. A clone copies nothing.
        kept = [x if (x := results[name]) is None else x.clone() for name in call.kept]
        ctx.save_for_backward(*operands, *kept)
        ctx.set_materialize_grads(False)
        return tuple(x for name, x in results.items() if name == "output" or name not in call.kept)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        call, names, saved = ctx.call, ctx.names, ctx.saved_tensors
        wanted = {
            name: tensor
            for name, tensor, is_wanted in zip(names, saved, ctx.needs_input_grad[2:], strict=False)
            if is_wanted
        }
        if not [each for each in gradients if each is not None]:
            return (None,) * (2 + len(names))
        # Without the output, some operands do not count, and must get no gradient.
        if gradients[0] is None or torch.is_grad_enabled() or not are_plain([*gradients, *saved]):
            found = _through_small_ops(
                call, dict(zip(names, saved, strict=False)), wanted, gradients
            )
        else:
            found = {name: x.new_empty(x.shape) for name, x in wanted.items()}
            given = zip(call.results, gradients, strict=False)
            entry = f"{call.entry}_backward"
            record(
                entry,
                [
                    *((f"grad_{name}", gradient) for name, gradient in given),
                    *zip((*names, *call.kept), saved, strict=True),
                ],
                call.attributes,
                [
                    found.get(name.removeprefix("grad_"))
                    for name in CATALOGUE[entry]["result_names"]
                ],
            )
        return None, None, *map(found.get, names)


def _through_small_ops(
    call: Call, operands: Operands, wanted: Mapping[str, Tensor], gradients: Sequence[Tensor | None]
) -> dict[str, Tensor]:
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # The gradients stop at these, and so count no path from one operand to another.
        ends = {name: tensor.view_as(tensor) for name, tensor in wanted.items()}
        results = call.small_ops(**{**operands, **ends})
    pairs = [
        (y, g) for y, g in zip(results, gradients, strict=False) if y is not None and g is not None
    ]
    found = torch.autograd.grad(
        [y for y, _ in pairs],
        list(ends.values()),
        [g for _, g in pairs],
        create_graph=keeps_graph,
        allow_unused=True,
    )
    return dict(zip(ends, found, strict=True))

"""The op that stands for a composite's mark in a program from ``torch.export``.

It copies its tensors, and so survives tracing, decompositions and saving. When the program runs on
the device, the stand-in's function mode takes the call, and makes the mark.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("wholeop_xla", "DEF")
# Saved programs hold this schema. The marks of one builder have the same id, and attr is JSON.
_LIBRARY.define("mark(Tensor[] tensors, str name, str id, str attr, bool is_input) -> Tensor[]")
MARK = torch.ops.wholeop_xla.mark.default


def copies(tensors: Sequence[Tensor], *_: object) -> list[Tensor]:
    return [tensor.clone() for tensor in tensors]


def _gradients(ctx: Any, gradients: list[Tensor | None]) -> tuple[Any, ...]:
    return gradients, None, None, None, None


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.set_materialize_grads(False)
    pairs = zip(inputs[0], output, strict=True)
    ctx.mark_non_differentiable(*(copy for tensor, copy in pairs if not tensor.requires_grad))


_LIBRARY.impl("mark", copies, "CompositeExplicitAutograd")
torch.library.register_autograd(MARK, _gradients, setup_context=_set_up, lib=_LIBRARY)
# A pass that dropped one mark as unused would leave the other without its partner.
torch.fx.node.has_side_effect(MARK)

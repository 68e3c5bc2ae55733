"""Marks where a user's composite begins and ends in a graph. Dynamo traces this module.

It imports Dynamo, so it is itself imported only from there.
"""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.eval_frame import innermost_backend
from torch._dynamo.symbolic_convert import InstructionTranslator

from wholeop._composites import operands
from wholeop._composites.marks import begin_composite, end_composite, readers

torch.compiler.allow_in_graph([begin_composite, end_composite])


def call(
    name: str,
    version: int,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
    owner: object,
) -> Any:
    given = [owner, *arguments, *keywords.values()]
    modules = [value for value in given if isinstance(value, nn.Module)]
    state: list[Any] = [pair for module in modules for pair in module.named_parameters()]
    state += [pair for module in modules for pair in module.named_buffers()]
    # Other backends get the graph of the undecorated code.
    if not is_our_backend() and not any(
        x.device.type == "wholeop" for x in _tensors([given, state])
    ):
        return function(*arguments, **keywords)

    bound = operands.signature(function).bind(*arguments, **keywords)
    bound.apply_defaults()
    named = {key: x for key, x in operands.by_name(bound) if not isinstance(x, nn.Module)}
    if not fits_in_graph(named):
        return function(*arguments, **keywords)
    begin_composite(name, version, named, state)
    returned = function(*arguments, **keywords)
    end_composite(_tensors(returned))
    return returned


def is_our_backend() -> bool:
    compiler: Any = InstructionTranslator.current_tx().output.compiler_fn
    wrapper = innermost_backend(compiler)
    return getattr(wrapper, "compiler_fn", wrapper) in readers


torch.compiler.assume_constant_result(is_our_backend)


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    elif is_dataclass(type(value)):
        value = [getattr(value, field.name) for field in fields(type(value))]
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return []


def fits_in_graph(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and fits_in_graph(x) for key, x in value.items())
    if isinstance(value, list | tuple):
        return all(fits_in_graph(each) for each in value)
    return value is None or isinstance(value, Tensor | bool | int | float | str | torch.dtype)

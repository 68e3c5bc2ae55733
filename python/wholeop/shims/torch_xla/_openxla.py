"""The ``openxla`` backend of torch.compile: wholeop's own, and the marks of composites."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from wholeop.integrations import dynamo, patching


def install() -> None:
    patching.after_import({"torch._dynamo.backends.torchxla": _replace})


def _replace(_: ModuleType) -> None:
    """PyTorch registers its own when the first backend is looked up."""
    from torch._dynamo.backends import registry

    for name in ("openxla", "openxla_eval"):
        registry._COMPILER_FNS.pop(name, None)
        registry.register_backend(openxla, name)


def openxla(module: GraphModule, *arguments: Any, **keywords: Any) -> Callable[..., Any]:
    _pair_marks(module)
    return dynamo.backend(module, *arguments, **keywords)


def traced_inputs(name: str, attr: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
    """What Dynamo records for ``mark_inputs``."""
    return tuple(tensor.clone() for tensor in tensors)


def traced_outputs(name: str, *tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.clone() for tensor in tensors)


def _pair_marks(module: GraphModule) -> None:
    """Marks that a graph break divides stay copies, around small ops."""
    begun: dict[object, list[Node]] = {}
    for node in module.graph.nodes:
        if node.target is traced_inputs:
            begun.setdefault(node.args[0], []).append(node)
        elif node.target is traced_outputs and node.args[0] in begun:
            _activate(begun.pop(node.args[0]), node)
    module.recompile()


def _activate(begins: list[Node], end: Node) -> None:
    from .experimental.mark_pattern_utils import StableHLOCompositeBuilder

    builder = StableHLOCompositeBuilder(str(end.args[0]))

    def mark_inputs(name: str, attr: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        builder.attr = attr
        return builder._marked_inputs(tensors)

    def mark_outputs(name: str, *tensors: Tensor) -> tuple[Tensor, ...]:
        return builder._marked_outputs(tensors)

    end.target = mark_outputs
    for node in begins:
        node.target = mark_inputs

"""Stands for ``torch_xla.experimental.mark_pattern_utils``.

The ops between the marks are recorded as the body of a ``@wholeop.composite`` is. They come with no
function around them, so a mode watches for those that the body cannot hold.
"""

import contextlib
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

from wholeop import _composites
from wholeop._composites import regions
from wholeop._frames import untraced

from .. import _marks, _missing, _modes, _openxla, _steps
from . import _attributes

_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class StableHLOCompositeBuilder:
    """Makes one composite of the ops between ``mark_inputs`` and ``mark_outputs``."""

    def __init__(self, name: str, attr: dict[str, Any] | None = None) -> None:
        self.name = name
        self.attr = attr
        self.id = _new_id()

    def mark_inputs(self, *tensors: Tensor) -> Any:
        return self._mark(tensors, is_input=True)

    def mark_outputs(self, *tensors: Tensor) -> Any:
        return self._mark(tensors, is_input=False)

    def _mark(self, tensors: tuple[Tensor, ...], is_input: bool) -> Any:
        _require_tensors(tensors)
        if torch.compiler.is_exporting():
            attr = _attributes.to_json(self.name, self.attr)
            tensors = tuple(_marks.MARK(list(tensors), self.name, self.id, attr, is_input))
        elif not torch.compiler.is_compiling():
            tensors = self._marked_inputs(tensors) if is_input else self._marked_outputs(tensors)
        elif any(tensor.device.type == "wholeop" for tensor in tensors):
            if is_input:
                tensors = _traced_inputs(self.name, self.attr, *tensors)
            else:
                tensors = _traced_outputs(self.name, *tensors)
        return tensors[0] if len(tensors) == 1 else tensors

    def _marked_inputs(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if regions.is_transformed() or not regions.can_record(tensors):
            return tensors
        with _unwatched():
            return _begin(self, tensors)

    def _marked_outputs(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if all(each.builder is not self for each in _thread.open):
            return tensors
        with _unwatched():
            return _end(self, tensors)


@dataclass
class _Open:
    """A composite whose outputs are not marked yet."""

    builder: StableHLOCompositeBuilder
    call: regions.Call
    # By the id of an unmarked operand: that tensor, which keeps the id its own, and its twin.
    twins: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def refused(self, error: BaseException, deed: str = "") -> bool:
        return str(error).startswith(f"the composite {self.builder.name!r} {deed}")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: list[_Open] = []  # From the outermost.


_thread = _Thread()


def _new_id() -> str:
    return uuid.uuid4().hex


def _replay(tensors: list[Tensor], name: str, id: str, attr: str, is_input: bool) -> list[Tensor]:
    """Makes the mark that an exported program holds."""
    builder = next((each.builder for each in _thread.open if each.builder.id == id), None)
    if regions.is_transformed() or not (builder or (is_input and regions.can_record(tensors))):
        return list(_marks.MARK(tensors, name, id, attr, is_input))
    if builder is None:
        builder = StableHLOCompositeBuilder(name, _attributes.from_json(attr))
        builder.id = id
    return list((builder._marked_inputs if is_input else builder._marked_outputs)(tuple(tensors)))


def _require_tensors(tensors: tuple[object, ...]) -> None:
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise ValueError(f"only tensors can be marked, not {type(tensor).__name__}")


def _begin(builder: StableHLOCompositeBuilder, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    depth = len(_thread.open)
    if depth and _thread.open[-1].builder is builder:
        twins = [_add_operand(depth, tensor) for tensor in tensors]
    else:
        _composites.define(builder.name, 1)
        attributes = _attributes.for_module(builder.name, builder.attr)
        operands = [(f"input_{i}", _inside(depth, each)) for i, each in enumerate(tensors)]
        call = regions.Call(builder.name, 1, operands, attributes)
        _thread.open.append(_Open(builder, call))
        twins = call.twins
    # As in torch_xla, a marked tensor is a copy that may be changed in place.
    return tuple(twin.clone() for twin in twins)


def _end(builder: StableHLOCompositeBuilder, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    stack = _thread.open
    while stack[-1].builder is not builder:
        _give_up(f"its outputs were not marked before those of {builder.name!r}")
    call = stack[-1].call
    tensors = tuple(_inside(len(stack), tensor) for tensor in tensors)
    if call.find_changed() or call.bypasses_twins(tensors):
        _give_up("an autograd.Function in it takes an unmarked tensor; pass that to mark_inputs")
        return tensors
    stack.pop()
    try:
        results = call.seal(tensors)
    except BaseException:
        call.abandon()
        raise
    call.record()
    return tuple(results)


def _inside(depth: int, tensor: Tensor) -> Tensor:
    """The tensor, or its twin if it comes from outside the composite that is open at this depth."""
    if depth == 0 or tensor.device.type != "wholeop":
        return tensor
    current = _thread.open[depth - 1]
    if id(tensor) not in current.twins:
        try:
            tensor.detach().clone()
            return tensor
        except RuntimeError as error:
            if not current.refused(error, "captures"):
                raise
        current.twins[id(tensor)] = tensor, _add_operand(depth, tensor)
    return current.twins[id(tensor)][1]


def _add_operand(depth: int, tensor: Tensor) -> Tensor:
    call = _thread.open[depth - 1].call
    return call.add_operand(f"input_{len(call.twins)}", lambda: _inside(depth - 1, tensor))


def _give_up(reason: str) -> None:
    """Leaves the innermost open composite as small ops."""
    last = _thread.open.pop()
    changed = last.call.find_changed()
    last.call.abandon()
    name = last.builder.name
    if changed:
        raise RuntimeError(
            f"the composite {name!r} changes a tensor from outside in place, as batch norm does "
            "in training. Move that update after mark_outputs."
        )
    warnings.warn(f"the ops marked as {name!r} are not made a composite: {reason}", stacklevel=4)


class _Watcher(TorchFunctionMode):
    @untraced.hidden
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        stack, kwargs = _thread.open, kwargs or {}
        while stack and func in _BACKWARD:
            _give_up("a backward pass began before mark_outputs")
        given, has_twins = (args, kwargs), False
        while stack:
            try:
                return func(*given[0], **given[1])
            except Exception as error:
                if not stack[-1].refused(error):
                    raise
                if has_twins or not stack[-1].refused(error, "captures"):
                    _give_up(str(error).partition(". ")[0])
                    given, has_twins = (args, kwargs), False
                    continue
            given = _pytree.tree_map_only(Tensor, lambda each: _inside(len(stack), each), given)
            has_twins = True
        return func(*args, **kwargs)


_WATCHER = _Watcher()


@contextlib.contextmanager
def _unwatched() -> Iterator[None]:
    """Afterwards the mode is on if any composite is open."""
    _modes.remove(_WATCHER)
    try:
        yield
    finally:
        if _thread.open:
            _modes.add(_WATCHER)


def _give_up_all() -> None:
    with _unwatched():
        while _thread.open:
            _give_up("a sync came before mark_outputs")


def _traced_inputs(name: str, attr: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
    """What Dynamo records for ``mark_inputs``."""
    return tuple(tensor.clone() for tensor in tensors)


def _traced_outputs(name: str, *tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.clone() for tensor in tensors)


def _pair_marks(module: GraphModule) -> None:
    """Marks that a graph break divides stay copies, around small ops."""
    begun: dict[object, list[Node]] = {}
    for node in module.graph.nodes:
        if node.target is _traced_inputs:
            begun.setdefault(node.args[0], []).append(node)
        elif node.target is _traced_outputs and node.args[0] in begun:
            _activate(begun.pop(node.args[0]), node)
    module.recompile()


def _activate(begins: list[Node], end: Node) -> None:
    builder = StableHLOCompositeBuilder(str(end.args[0]))

    def mark_inputs(name: str, attr: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        builder.attr = attr
        return builder._marked_inputs(tensors)

    def mark_outputs(name: str, *tensors: Tensor) -> tuple[Tensor, ...]:
        return builder._marked_outputs(tensors)

    end.target = mark_outputs
    for node in begins:
        node.target = mark_inputs


torch.compiler.assume_constant_result(_new_id)
torch.compiler.allow_in_graph([_traced_inputs, _traced_outputs])
_openxla.before_compile.append(_pair_marks)
_steps.before_sync.append(_give_up_all)
_missing.explain(__name__)

"""Records one call of a step as a module."""

import contextlib
import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from wholeop import _native
from wholeop._device import autocast
from wholeop._export import backward_passes, trees
from wholeop._export.sites import Sites
from wholeop._export.slots import Slot
from wholeop._export.state import OPTIMIZER_ROLES, State

# Any seed that the step sets itself differs from this one.
_SEED = 0x9E3779B97F4A7C15


@dataclass
class Recording:
    text: str
    guards_text: str | None
    """A module with the same inputs that gives only the guards."""
    inputs: list[Slot]
    arguments: Any
    returns: Any
    outputs: list[str]
    """The first results. Then come the new values of the inputs in ``changed``, and the guards."""
    changed: list[int]
    guards: list[tuple[str, str, int, bool, str]]
    outline: Counter[str]
    """The forward ops, and the model's tensors that change. A fresh optimizer leaves it."""
    batch: dict[str, Tensor] = field(default_factory=dict)
    """The arguments that have values, on the CPU."""


class Session:
    """What the programs of one export share."""

    def __init__(self, tape: _native.Tape, sites: Sites, state: State, keeps_guards: bool) -> None:
        self.tape, self.sites, self.state, self.keeps_guards = tape, sites, state, keeps_guards
        self.now: dict[str, Tensor] = {}
        self.unchanged: dict[str, Tensor] = {}
        """A cache that was filled from a buffer which never changes stays right."""
        bits = torch.tensor(_native.random_state(), dtype=torch.uint64, device="cpu")
        self.rng = self.slot("rng_state", "rng", bits.view(torch.int64))

    def slot(self, name: str, role: str, tensor: Tensor) -> Slot:
        def put(value: Tensor) -> None:
            self.now[name] = value

        made = Slot.of(name, role, tensor, lambda: self.now[name], put)
        made.initial = made.initial.contiguous()
        return made


class Caller:
    def __init__(
        self, session: Session, step: Callable[..., Any], args: Any, is_micro_step: bool = False
    ) -> None:
        self._session, self._step, self._args = session, step, args
        self._tape, self._sites, self._state = session.tape, session.sites, session.state
        self._is_micro_step = is_micro_step
        self.given: dict[str, Tensor] = {}
        named = zip(_argument_names(step, len(args)), args, strict=True)
        self._tree = {"tuple": [trees.describe(x, name, self.given) for name, x in named]}
        self._arguments = [session.slot(name, "argument", x) for name, x in self.given.items()]
        tensors = (*self.given.values(), *self._state.originals.values())
        is_on_host = all(x.is_cpu or x.is_meta for x in tensors)
        self._autocast = autocast.following_the_cpu if is_on_host else contextlib.nullcontext

    def call(self) -> Recording:
        slots = self._slots()
        names = [slot.name for slot in slots]
        kept_inputs = self._session.unchanged
        inputs = [
            kept_inputs[s.name].clone() if s.name in kept_inputs else s.fresh() for s in slots
        ]
        roles = [slot.role for slot in slots]
        self._tape.enter(_addresses(inputs), roles, [not s.initial.is_meta for s in slots])
        try:
            for slot, tensor in zip(slots, inputs, strict=True):
                if slot.sharding:
                    _native.shard(tensor._cdata, slot.sharding)
                slot.put(tensor)
            outputs: dict[str, Tensor] = {}
            with backward_passes.noted(self._sites) as passes:
                returned = self._run()
            is_loss = self._state.optimizers and self.given and isinstance(returned, Tensor)
            returns = trees.describe(returned, "loss" if is_loss else "output", outputs)
            now = [_checked(slot, slot.get()) for slot in slots]
            changed = self._tape.find_changed(_addresses(now))
            if both := sorted(outputs.keys() & {names[i] for i in changed}):
                raise ValueError(f"wholeop.export: an output and state are both named {both[0]!r}")
            left = self._state.loose_gradients() if self._is_micro_step else {}
            results = [x.to("wholeop") for x in outputs.values()] + [*left.values()]
            results += [now[i] for i in changed]
            has_gradient = any(self._tape.needs_backward(x._cdata) for x in results)
            if not passes and not has_gradient and self._state.loose_gradients():
                passes.append(backward_passes.UNSEEN)
            if not results:
                backward_passes.require_kept(passes, set(), is_update=False)
                raise ValueError("wholeop.export: the step returns no tensor, and changes nothing")
        finally:
            self._tape.leave()
        self._session.unchanged = {
            slot.name: now[i]
            for i, slot in enumerate(slots)
            if slot.role == "buffer" and i not in changed
        }
        outline = Counter(names[i] for i in changed if names[i] in self._state.originals)

        kept: set[int] = set()

        def label(calls: list[tuple[str, int, int | None]]) -> list[tuple[str, str, int]]:
            if has_gradient:
                kept.update(site for _, site, _ in calls)
                if any(name == "linear_cross_entropy" for name, _, _ in calls):
                    kept.update(range(len(self._sites)))  # It can be all of a backward pass.
            outline.update(self._sites.forward_ops(calls))
            return self._sites.labels(calls, names)

        text, guards_text, guards = self._tape.finish(
            _addresses(results), changed, names, label, self._session.keeps_guards
        )
        is_update = any(slots[i].role in ("parameter", "gradient") for i in changed) or bool(left)
        backward_passes.require_kept(passes, kept, is_update)
        return Recording(
            text,
            guards_text,
            slots,
            self._tree,
            returns,
            [*outputs],
            changed,
            guards,
            outline,
        )

    def _slots(self) -> list[Slot]:
        left_out = OPTIMIZER_ROLES if self._is_micro_step else ()
        shared = (slot for slot in self._state.slots if slot.role not in left_out)
        slots = [*self._arguments, *shared, self._session.rng]
        name, count = Counter(slot.name for slot in slots).most_common(1)[0]
        if count > 1:
            raise ValueError(f"wholeop.export: two inputs are named {name!r}. Rename the argument.")
        return slots

    def _run(self) -> Any:
        now = self._session.now
        for name, given in self.given.items():
            now[name].requires_grad_(given.requires_grad)
        arguments = trees.filled(self._args, (now[name] for name in self.given))
        state = now["rng_state"].unbind()
        _native.set_random_state(_SEED, 0)
        self._tape.set_seeding(_addresses(state))
        self._sites.refuses_optimizers = self._is_micro_step
        try:
            # The tape is this thread's.
            with torch.autograd.set_multithreading_enabled(False), self._autocast():
                returned = self._step(*arguments)
        except RuntimeError as error:
            if "same device" in str(error):
                error.add_note(
                    "wholeop.export moves the arguments, and the parameters and buffers of model=, "
                    "to the device. Make any other tensor a buffer, or create it on their device."
                )
            raise
        if _native.random_state() != (_SEED, 0):
            state = tuple(torch.empty_like(each) for each in state)
            self._tape.write_random_state(_addresses(state))
            now["rng_state"] = torch.stack(state)
        return returned


def _argument_names(step: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(
            step.forward if isinstance(step, nn.Module) else step
        ).parameters
    except ValueError:
        parameters = {}  # type: ignore[assignment]
    names = [p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return [f"args.{names[i] if i < len(names) else i}" for i in range(count)]


def _checked(slot: Slot, value: Any) -> Tensor:
    wanted = slot.initial.shape, slot.initial.dtype, "wholeop"
    if not isinstance(value, Tensor) or (value.shape, value.dtype, value.device.type) != wanted:
        raise RuntimeError(
            f"the step cannot be exported: it replaces {slot.name} by something of another shape, "
            "dtype or device"
        )
    return value


def _addresses(tensors: Any) -> list[int]:
    return [tensor._cdata for tensor in tensors]

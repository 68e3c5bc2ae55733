"""Records each program of an export, whose inputs are its arguments and the shared state.

A function is called three times, and runs nothing. The first call lets an optimizer make its state
and a model fill its caches. The other two must give the same module, or the step depends on
something that an export cannot hold. So must two more, if it draws random numbers on the host.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from wholeop import _native, _patches
from wholeop._export import host_numbers, optimizers, safeguards
from wholeop._export.calls import Caller, Recording, Session
from wholeop._export.sites import Sites
from wholeop._export.state import State


def record(
    step: Callable[..., Any],
    batches: Sequence[tuple[Any, ...]],
    update: Callable[[], Any] | None,
    model: nn.Module | None,
    named_optimizers: Mapping[str, Optimizer],
    keeps_guards: bool,
) -> tuple[list[Recording], dict[str, Tensor]]:
    """One for each batch and then the update's, and the state that has values, on the CPU."""
    state, sites = State(model, named_optimizers), Sites(model)
    tape = _native.Tape(sites.locate)
    with (
        safeguards.generators_restored(),
        state.borrowed(),
        contextlib.closing(tape),
        _patches.temporarily(
            "transformers.masking_utils:is_tracing", functools.partial(_varies, tape)
        ),
    ):
        session = Session(tape, sites, state, keeps_guards)
        callers = [
            Caller(session, step, batch, is_micro_step=update is not None) for batch in batches
        ]
        callers += [Caller(session, update, ())] if update is not None else []
        tape.set_aside([x._cdata for x in state.originals.values() if x.device.type == "wholeop"])
        for optimizer in named_optimizers.values():
            optimizers.watch(optimizer, sites)
        firsts = []
        for caller in callers:
            firsts.append(caller.call())
            state.add_new_optimizer_state(tape)
            if update is not None and caller is not callers[-1]:
                state.add_gradients()
        found = [_settled(state, *each) for each in zip(callers, firsts, strict=True)]
        if update is not None:
            _require_same_gradients(found[:-1])
        for recording in found:
            recording.batch = _values_of([x for x in recording.inputs if x.role == "argument"])
        return found, _values_of([*state.slots, session.rng])


def _varies(tape: _native.Tape, is_tracing: _patches.Original, tensor: Any = None) -> bool:
    """transformers then builds a mask that suits any batch, and does not look for padding."""
    is_ours = isinstance(tensor, Tensor) and tensor.device.type == "wholeop"
    return bool(is_tracing(tensor)) or (
        is_ours and not _native.is_live() and tape.needs_arguments(tensor._cdata)
    )


def _settled(state: State, caller: Caller, first: Recording) -> Recording:
    plain, counters = state.plain_values(), state.counters()
    second, drawn = caller.call(), host_numbers.random_states()
    counting = {name for name, _ in counters.items() ^ state.counters().items()}
    counters = state.counters()
    with host_numbers.uses_refused(state.holders(counting)):
        third = caller.call()
    later = [third]
    for word in host_numbers.EXTREME_WORDS if host_numbers.random_states() != drawn else ():
        host_numbers.force_draws(word)
        later.append(caller.call())
    if plain != state.plain_values() or any(
        (each.text, each.guards_text, each.returns)
        != (second.text, second.guards_text, second.returns)
        for each in later
    ):
        raise RuntimeError(
            "the step cannot be exported: two calls of it differ, so it depends on something "
            "that changes on the host, such as a Python counter, or random numbers drawn on "
            "the CPU. Make that a buffer or an argument, or draw them on the device."
        )
    if first.outline != third.outline:
        raise RuntimeError(
            "the step cannot be exported: its first call differs from the next, as when a "
            "model sets its weights from the first batch. Take one step before exporting."
        )
    for name in sorted({name for name, _ in counters.items() ^ state.counters().items()}):
        message = f"wholeop.export: the step changes the number {name}, and the export will not"
        warnings.warn(message, stacklevel=4)
    changed = {third.inputs[i].name for i in third.changed}
    if shared := safeguards.find_shared(state.originals | caller.given, changed):
        raise ValueError(
            f"wholeop.export: {' and '.join(shared)} share memory, and the step changes it. "
            "Make them the same tensor, or take the view inside the step."
        )
    return third


def _require_same_gradients(micro_steps: list[Recording]) -> None:
    """An optimizer skips a parameter that has no gradient, and would not skip one with zeros."""
    filled = [
        {each.inputs[i].name for i in each.changed if each.inputs[i].role == "gradient"}
        for each in micro_steps
    ]
    if not filled[0]:
        raise ValueError(
            "wholeop.export: with update=, the step must call backward() and leave the gradients"
        )
    if uneven := sorted(set.union(*filled) - set.intersection(*filled)):
        raise ValueError(f"wholeop.export: only some of the batches fill {uneven[0]}")


def _values_of(slots: Sequence[Any]) -> dict[str, torch.Tensor]:
    return {x.name: x.initial.cpu().contiguous() for x in slots if not x.initial.is_meta}

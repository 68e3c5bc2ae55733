"""Refuses a step whose backward pass would be left out of its export.

Without an update, gradients are no state, so a pass that only fills ``.grad`` has no result.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from wholeop import _frames, _patches
from wholeop._export.sites import Sites


class Pass(NamedTuple):
    deed: str
    sites: range


# On another thread, or by way of torch.autograd.grad.
UNSEEN = Pass("it fills .grad", range(0))


@contextlib.contextmanager
def noted(sites: Sites) -> Iterator[list[Pass]]:
    """This thread's calls of ``backward()``, without those that another one makes."""
    passes: list[Pass] = []
    thread = threading.get_ident()

    def run_and_note(run: _patches.Original, *arguments: Any, **keywords: Any) -> Any:
        is_outermost = threading.get_ident() == thread and torch._C._current_graph_task_id() < 0
        first = len(sites)
        returned = run(*arguments, **keywords)
        if is_outermost and keywords.get("accumulate_grad"):
            deed = f"at {_frames.user_line()} it calls backward()"
            passes.append(Pass(deed, range(first, len(sites))))
        return returned

    # backward() may have been imported by name. It looks this up at each call.
    with _patches.temporarily("torch.autograd:_engine_run_backward", run_and_note):
        yield passes


def require_kept(passes: list[Pass], kept: set[int], is_update: bool) -> None:
    """``kept`` has the sites that the results need. An update may rest on one pass of several."""
    lost = [each for each in passes if kept.isdisjoint(each.sites)]
    if is_update:
        # A gradient that is a constant takes no op.
        lost = [each for each in lost if each.sites] if lost == passes else []
    if lost:
        raise RuntimeError(
            f"the step cannot be exported: {lost[0].deed}, but neither "
            "applies nor returns those gradients, so the export would lack that backward pass. "
            "Call optimizer.step() in the step, or return the gradients. To accumulate them, pass "
            "a function that applies them as update=."
        )

"""What recording costs, and whether memory stays flat."""

import resource
import statistics
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import wholeop
from contenders import CONTENDERS
from models import gpt2, training_step
from timing import seconds

# So small that eager's time is Python, autograd and dispatch, with next to no arithmetic.
TINY = {"shape": (1, 2), "n_layer": 6, "n_embd": 2, "n_head": 1, "vocab_size": 4, "n_positions": 2}
SMALL = {"shape": (4, 64), "n_layer": 2, "n_embd": 128, "n_head": 4, "vocab_size": 2000}


class OpCounter(TorchDispatchMode):
    """Counts the ops that compute. Views record nothing, and a foreach op is one op a tensor."""

    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        is_foreach = op.name().startswith("aten::_foreach")
        tensors = args[0] if is_foreach else torch.utils._pytree.tree_leaves(result)[:1]
        if not op.is_view:
            self.count += sum(torch.is_tensor(t) and not t.is_cpu for t in tensors)
        return result


def report_recording(rounds: int = 200) -> None:
    ours, eager = (training_step(CONTENDERS[name], gpt2(**TINY)) for name in ("wholeop", "eager"))
    for _ in range(4):
        ours()
        eager()
    with OpCounter() as counter:
        ours()

    host, excess = [], []
    for _ in range(rounds):
        wholeop.reset_metrics()
        host.append(seconds(ours) - wholeop.metrics().execution_seconds)
        excess.append(host[-1] - seconds(eager))
    each, extra = (1e6 * statistics.median(times) / counter.count for times in (host, excess))
    print(
        f"\nRecording a cached step of {counter.count} ops: {extra:+.1f} us an op over eager on "
        f"tiny tensors ({each:.1f} us with the model's Python, autograd and dispatch)"
    )


def resident_mib() -> float:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize() / 2**20


def report_memory() -> None:
    step = training_step(CONTENDERS["wholeop"], gpt2(**SMALL))
    marks = []
    for number in range(1, 501):
        step()
        if number in (10, 100, 250, 500):
            marks.append(f"{resident_mib():.1f} MiB after step {number}")
    print("\nResident memory:", ", ".join(marks))

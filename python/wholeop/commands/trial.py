"""One side of ``wholeop compare``, in a process of its own."""

import dataclasses
import json
import os
import random
import re
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from wholeop import _metrics, _native, _patches, sync
from wholeop.commands import on_eager, scripts


@dataclasses.dataclass
class Trial:
    seconds: list[float] = dataclasses.field(default_factory=list)
    """Of each step. The first counts from the first call of a module."""
    trains: bool = True
    """If not, the whole script counts as one step."""
    losses: list[float] = dataclasses.field(default_factory=list)
    mib: float = 0
    device_mib: float | None = None
    programs: int = 0
    draws: bool = False
    losses_of_time: list[tuple[str, str, str, int]] = dataclasses.field(default_factory=list)
    """Each has a kind, a line, the first reason there, and a count."""
    fallbacks: dict[str, int] = dataclasses.field(default_factory=dict)


class _Watch:
    def __init__(self, steps: int, result: Path, is_eager: bool) -> None:
        self._steps = steps
        self._result = result
        self._is_eager = is_eager
        self._trial = Trial()
        self._noticed: dict[tuple[str, str], list[str]] = {}
        self._optimizer: Optimizer | None = None
        self._loss: torch.Tensor | None = None
        self._start = time.perf_counter()
        self._first_call = register_module_forward_pre_hook(self._begin)
        register_optimizer_step_post_hook(self._end_step)
        _patches.around("torch.autograd:backward")(self._backward)
        _native.watch_losses(self._notice)

    def _begin(self, *_: object) -> None:
        self._first_call.remove()
        self._start = time.perf_counter()

    def _notice(self, kind: str, text: str, line: str) -> None:
        self._noticed.setdefault((kind, line), []).append(text)

    def _backward(self, backward: _patches.Original, tensors: Any, *rest: Any, **named: Any) -> Any:
        result = backward(tensors, *rest, **named)
        if isinstance(tensors, torch.Tensor) and tensors.numel() == 1:
            self._loss = tensors.detach()  # Reading it before the step would cut that in two.
        return result

    def _end_step(self, optimizer: Optimizer, *_: object) -> None:
        self._optimizer = self._optimizer or optimizer
        if optimizer is not self._optimizer:
            return
        self._stop_clock()
        if self._loss is not None:
            self._trial.losses.append(self._loss.item())
        self._loss = None
        if len(self._trial.seconds) == self._steps:
            self.finish()
            # An exception would run the script's handlers, which might save over its checkpoints.
            os._exit(0)
        self._start = time.perf_counter()

    def _stop_clock(self) -> None:
        if not self._is_eager:
            sync(wait=True)
        self._trial.seconds.append(time.perf_counter() - self._start)
        self._trial.draws |= _native.random_state()[1] > 0

    def finish(self) -> None:
        trial = self._trial
        if not trial.seconds:
            trial.trains = False
            self._stop_clock()
        # getrusage would count the parent's peak too.
        status = Path("/proc/self/status").read_text()
        trial.mib = int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024
        trial.programs = _metrics.programs_run()
        if trial.programs and _native.platform() != "cpu":
            trial.device_mib = torch.accelerator.max_memory_allocated() / 2**20
        trial.losses_of_time = [(*key, all_[0], len(all_)) for key, all_ in self._noticed.items()]
        trial.fallbacks = dict(_metrics.host_work()[0])
        self._result.write_text(json.dumps(dataclasses.asdict(trial)))
        sys.stdout.flush()
        sys.stderr.flush()


def main(side: str, steps: str, result: str, script: str, *arguments: str) -> None:
    if side == "eager":
        on_eager.install()
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    watch = _Watch(int(steps), Path(result), side == "eager")
    scripts.run_to_the_end(Path(script), list(arguments))
    watch.finish()


if __name__ == "__main__":
    main(*sys.argv[1:])

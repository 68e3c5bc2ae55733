"""wholeop.load."""

import math
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from wholeop import _native, _options
from wholeop._export import folder, programs, safeguards, trees
from wholeop._export.programs import Entry, GuardError, Program

_Rates = float | Sequence[float] | None


def load(path: str | os.PathLike[str], state: Mapping[str, Tensor] | None = None) -> "Step":
    """Gives the step that ``wholeop.export`` wrote there. It runs no code from the folder.

    ``state`` has tensors by name, in place of the export's own. An export of a model on the meta
    device needs its parameters and buffers there.
    """
    return Step(folder.open_folder(Path(path)), state or {})


class Step:
    """An exported step with its state. Each call takes one batch, and moves the state on."""

    def __init__(self, opened: folder.Folder, state: Mapping[str, Tensor]) -> None:
        self.manifest = opened.manifest
        self._entries = opened.state_entries()
        known = {name for entry in self._entries.values() for name in _names_of(entry)}
        if unknown := sorted(state.keys() - known):
            raise KeyError(f"the export has no state named {unknown[0]}")
        stored = opened.state()
        for name, entry in self._entries.items():
            if given := [state[each] for each in _names_of(entry) if each in state]:
                stored[name] = given[0]
            elif "filling" in entry:
                dtype = getattr(torch, entry["dtype"])
                stored[name] = torch.full(
                    entry["shape"], entry["filling"], dtype=dtype, device="cpu"
                )
        if missing := [name for name in self._entries if name not in stored]:
            raise folder.ExportError(
                f"{opened.path}: it was exported from the meta device, and has no values for "
                f"{missing[0]} ({len(missing)} in all). Pass them as wholeop.load(path, state=...)."
            )
        self._lock = threading.Lock()
        self.load_state_dict(stored)
        runners = {each.name: _Runner(each) for each in opened.programs}
        self._update = runners.pop(programs.UPDATE, None)
        self._steps = list(runners.values())

    def __call__(self, *args: Any, lr: _Rates = None) -> Any:
        """Returns what the step did, on the device if an argument is, and otherwise on the CPU.

        ``lr`` is a learning rate, or one for each parameter group, for this and later calls.
        """
        fitting, errors = [], []
        for runner in self._steps:
            try:
                fitting.append((runner, runner.arguments(args)))
            except (TypeError, ValueError) as error:
                errors.append(error)
        if not fitting and len(errors) == 1:
            raise errors[0]
        if not fitting:
            reasons = "".join(f"\n  {error}" for error in errors)
            raise ValueError(f"the batch is like none of the {len(errors)} in the export:{reasons}")
        for runner, given in fitting[:-1]:
            try:
                return self._run(runner, given, lr)
            except GuardError:
                continue
        return self._run(*fitting[-1], lr)

    def update(self, *, lr: _Rates = None) -> Any:
        """Applies the gradients that the calls have added up. It returns CPU tensors."""
        if self._update is None:
            raise TypeError("this export has no update of its own: each call of the step makes one")
        return self._run(self._update, {}, lr)

    def state_dict(self) -> dict[str, Tensor]:
        """Copies, on the CPU, of all the state. A tied weight is there under each of its names."""
        with self._lock:
            copies = {name: tensor.cpu() for name, tensor in self._state.items()}
        aliases = {a: copies[n] for n, e in self._entries.items() for a in e.get("aliases", ())}
        return copies | aliases

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Takes what ``state_dict`` gave."""
        fresh = {}
        for name, entry in self._entries.items():
            if name not in state:
                raise KeyError(f"the state has no {name}")
            if state[name].is_meta:
                raise ValueError(f"{name} is on the meta device, and so has no values")
            # By way of the CPU, so that the buffers which steps overwrite are this one's alone.
            fresh[name] = programs.fitted(entry, state[name].detach().cpu()).to("wholeop")
        gradients = (name for name, entry in self._entries.items() if entry["role"] == "gradient")
        has_gradients = any(state[name].any() for name in gradients)
        with self._lock:
            self._state, self._has_gradients = fresh, has_gradients

    def _run(self, runner: "_Runner", given: dict[str, Tensor], lr: _Rates) -> Any:
        if runner.written and (shared := safeguards.find_shared(given, runner.written)):
            raise ValueError(
                f"{' and '.join(shared)} share memory, and the step changes it. Pass a clone."
            )
        batch = {
            entry["name"]: programs.fitted(entry, given[entry["name"]].detach()).to("wholeop")
            for entry in runner.inputs
            if entry["role"] == "argument"
        }
        with self._lock:
            # An optimizer would skip parameters without gradients, and the update cannot.
            if runner is self._update and not self._has_gradients:
                raise RuntimeError("update() needs gradients: call the step on a batch first")
            rates = {} if lr is None else self._rates(lr)
            values = self._state | rates | batch
            inputs = [values[entry["name"]] for entry in runner.inputs]
            runner.guards.enforce(inputs)
            self._state |= rates
            results = {
                e["name"]: self._state[e["name"]] if _is_state(e) else programs.empty(e)
                for e in runner.results
            }
            programs.run(runner.loaded, inputs, list(results.values()))
            self._has_gradients = runner is not self._update
        for name in runner.written:
            with torch.inference_mode(given[name].is_inference()):
                given[name].detach().copy_(results[name])
        is_on_device = any(tensor.device.type == "wholeop" for tensor in given.values())

        def returned(name: str) -> Tensor:
            result = results[name] if is_on_device else results[name].cpu()
            return result.long() if name in runner.narrowed else result

        return trees.build(runner.manifest["returns"], returned)

    def _rates(self, given: float | Sequence[float]) -> dict[str, Tensor]:
        names = [name for name, entry in self._entries.items() if entry["role"] == "learning_rate"]
        rates = list(given) if isinstance(given, Sequence) else [given] * max(len(names), 1)
        if len(rates) != len(names):
            raise ValueError(f"the step has {len(names)} learning rates, and lr gives {len(rates)}")
        if not all(0 <= rate < math.inf for rate in rates):
            raise ValueError(f"a learning rate must be finite and at least 0, not {given}")
        return {
            name: torch.tensor(float(rate), dtype=self._state[name].dtype, device="wholeop")
            for name, rate in zip(names, rates, strict=True)
        }


class _Runner:
    def __init__(self, program: Program) -> None:
        self.manifest = manifest = program.manifest
        self.inputs: list[Entry] = manifest["inputs"]
        self.results: list[Entry] = [e for e in manifest["results"] if e["role"] != "guards"]
        self.written = {entry["name"] for entry in self.results if entry["role"] == "argument"}
        self.narrowed = {entry["name"] for entry in self.results if entry.get("narrowed")}
        self.guards = programs.Guards(program)
        module = program.module.parsed
        for name in module.bare_names():
            if "." in name and not name.startswith("chlo."):
                _options.add_composite(name)
        module.keep_results(list(range(len(self.results))))
        donations = {e["replaces"]: i for i, e in enumerate(self.results) if _is_state(e)}
        self.loaded = _native.Loaded(module, donations)

    def arguments(self, args: tuple[Any, ...]) -> dict[str, Tensor]:
        """Raises unless they have this program's structure, constants, shapes and dtypes."""
        given: dict[str, Tensor] = {}
        trees.match(self.manifest["arguments"], args, "args", given)
        for entry in self.inputs:
            if entry["role"] == "argument":
                programs.require_type(entry, given[entry["name"]])
        return given


def _names_of(entry: Entry) -> list[str]:
    return [entry["name"], *entry.get("aliases", ())]


def _is_state(result: Entry) -> bool:
    return "replaces" in result and result["role"] != "argument"

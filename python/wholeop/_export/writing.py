"""wholeop.export."""

import json
import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn
from torch.optim import Optimizer

from wholeop import _native, _options, engine, profiles
from wholeop._export import folder, programs, recording
from wholeop._export.adapting import Adapter
from wholeop._export.calls import Recording
from wholeop._export.programs import Entry, Program
from wholeop._io import drafts, stablehlo_files

_MOST_BATCHES = 256


def export(
    step: Callable[..., Any],
    args: Any,
    path: str | os.PathLike[str],
    *,
    model: nn.Module | None = None,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    update: Callable[[], Any] | None = None,
    more_args: Sequence[Any] = (),
    profile: str | os.PathLike[str] | None = None,
    target_version: str | None = None,
    guards: bool = True,
    int64: bool = True,
) -> None:
    """Writes ``step(*args)`` as a StableHLO module, with its state, in the folder ``path``.

    Args:
        step: An ordinary training step that returns the loss, or an inference function. It is
            called at least three times, on the device, and computes nothing.
        args: One batch. Its shapes and dtypes, and what is not a tensor, are fixed in the module.
        path: A new or empty folder, or an earlier export, which is replaced at once.
        model: Its parameters and buffers become inputs. It is left as it was. On the meta device,
            it gives an export without weights.
        optimizer: One or a list. Their state and rates become inputs. They are left as they were.
        update: For gradient accumulation. ``step`` then only calls ``backward()``, and this applies
            and clears the gradients. It becomes a second module, and the gradients become state.
        more_args: Other batches, such as other lengths. Each gets a module, with the same state.
        profile: Adapts the composites: ``"tenstorrent"``, ``"litert"``, or the path of a file.
        target_version: The StableHLO version to write for, if not the oldest that holds the step.
        guards: If false, the checks of a batch are only in a module of their own.
        int64: If false, the modules have no 64-bit integers.
    """
    model = step if model is None and isinstance(step, nn.Module) else model
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"wholeop.export: model must be a Module, not {model!r:.80}")
    for name, function in (("the step", step), ("update", step if update is None else update)):
        if not callable(function):
            raise TypeError(f"wholeop.export: {name} must be a function, not {function!r:.80}")
    if not isinstance(more_args, list | tuple) or len(more_args) >= _MOST_BATCHES:
        raise TypeError(
            f"wholeop.export: more_args must be a list of under {_MOST_BATCHES} batches"
        )
    optimizers = _named(optimizer)
    version = None if target_version is None else engine.mlir_tools().target_version(target_version)
    adapter = Adapter(None if profile is None else profiles.load(profile), bool(int64))
    if adapter.profile is not None:
        adapter.profile.require_reads(version)
    path = Path(path)
    folder.require_replaceable(path)

    batches = [tuple(x) if isinstance(x, tuple | list) else (x,) for x in (args, *more_args)]
    recordings, values = recording.record(step, batches, update, model, optimizers, bool(guards))
    names = [programs.FIRST, *(f"step_{i}" for i in range(1, len(batches)))]
    names += [programs.UPDATE] if update is not None else []
    writer = _Writer(dict(zip(names, recordings, strict=True)), adapter, version)
    with drafts.new_folder(path) as draft:
        writer.write(draft, values)
        folder.require_replaceable(path)


def _named(given: Any) -> dict[str, Optimizer]:
    if given is None or isinstance(given, Optimizer):
        return {} if given is None else {"optimizer": given}
    if not isinstance(given, list | tuple) or not all(isinstance(x, Optimizer) for x in given):
        raise TypeError(
            f"wholeop.export: optimizer must be an Optimizer or a list of them, not {given!r:.80}"
        )
    if len(set(map(id, given))) < len(given):
        raise ValueError("wholeop.export: an optimizer is in the list twice")
    return {f"optimizer.{index}": each for index, each in enumerate(given)}


class _Writer:
    def __init__(
        self, recordings: dict[str, Recording], adapter: Adapter, version: str | None
    ) -> None:
        self._recordings, self._adapter = recordings, adapter
        self._files: dict[str, bytes] = {}
        self._reports: dict[str, Any] = {}
        self._plain_types: dict[str, Any] = {}
        modules = {}
        for name, recorded in recordings.items():
            modules[name] = module = stablehlo_files.read(recorded.text.encode(), "the step")
            self._plain_types[name] = programs.types_in(module)
            if adapter.changes:
                self._files[f"{name}.source.mlirbc"] = module.artifact()
            self._reports[name] = adapter.apply(module)
            if recorded.guards_text is not None:
                modules[f"{name}.guards"] = stablehlo_files.read(
                    recorded.guards_text.encode(), "the guards"
                )
                adapter.apply(modules[f"{name}.guards"])
        oldest = (module.oldest_version() for module in modules.values())
        self._version = version or max(oldest, key=lambda each: [*map(int, each.split("."))])
        self._files |= {f"{name}.mlirbc": x.artifact(self._version) for name, x in modules.items()}
        if adapter.profile is not None:
            self._files[folder.PROFILE] = adapter.profile.text.encode()

    def write(self, draft: Path, values: dict[str, Tensor]) -> None:
        made = [self._program(name) for name in self._recordings]
        entries = folder.state_entries([each.manifest for each in made])
        state = {name: programs.fitted(entries[name], value) for name, value in values.items()}
        for name, data in self._files.items():
            (draft / name).write_bytes(data)
        (draft / folder.STATE).write_bytes(safetensors.torch.save(state))
        gradients: dict[str, Tensor] = {}
        for program in made:
            (draft / f"{program.name}.mlir").write_bytes(program.module.text().encode())
            # The update's sample has the first micro-step's gradients in place of a batch.
            own = (
                gradients
                if program.name == programs.UPDATE
                else self._recordings[program.name].batch
            )
            sample = _sample(program, state, own)
            if sample is None:
                continue
            (draft / programs.sample_file(program.name)).write_bytes(safetensors.torch.save(sample))
            accumulated = (name for name, entry in entries.items() if entry["role"] == "gradient")
            gradients = gradients or {name: sample[f"results.{name}"] for name in accumulated}

        profile = self._adapter.profile
        manifest = {
            "format": folder.FORMAT,
            "format_version": folder.FORMAT_VERSION,
            "stablehlo_version": self._version,
            "profile": profile.name if profile else None,
            "int64": self._adapter.has_int64,
            **made[0].manifest,
            "other_programs": {each.name: each.manifest for each in made[1:]},
            "files": {file.name: folder.fingerprint(file) for file in sorted(draft.iterdir())},
        }
        (draft / folder.MANIFEST).write_bytes(json.dumps(manifest, indent=1).encode() + b"\n")

    def _program(self, name: str) -> Program:
        """All is made from what a consumer will read."""
        module, guards = (
            stablehlo_files.read(self._files[file], "the step") if file in self._files else None
            for file in (f"{name}.mlirbc", f"{name}.guards.mlirbc")
        )
        assert module is not None
        manifest = _manifest(self._recordings[name], module, self._plain_types[name])
        if (report := self._reports[name]) is not None:
            manifest["profile_report"] = report.as_json()
        return Program(name, manifest, module, guards)


def _manifest(
    recorded: Recording, module: stablehlo_files.Module, plain_types: Any
) -> dict[str, Any]:
    slots = recorded.inputs
    inputs: list[Entry] = [{"name": slot.name, "role": slot.role} for slot in slots]
    for entry, slot in zip(inputs, slots, strict=True):
        entry |= {"aliases": slot.aliases} if slot.aliases else {}
        entry |= {"meta": True} if slot.initial.is_meta else {}
        entry |= {"filling": slot.filling} if slot.filling is not None else {}
    results: list[Entry] = [{"name": name, "role": "output"} for name in recorded.outputs]
    results += [
        {"name": slots[i].name, "role": slots[i].role, "replaces": i} for i in recorded.changed
    ]
    results += [{"name": "guards", "role": "guards"}] * (len(plain_types[1]) - len(results))
    for side in zip((inputs, results), programs.types_in(module), plain_types, strict=True):
        for entry, (shape, dtype), plain in zip(*side, strict=True):
            if plain[1] == "uint64" != dtype:
                raise ValueError(
                    f"wholeop.export: {entry['name']} is uint64, and so needs int64=True"
                )
            entry.update(
                shape=shape, dtype=dtype, **{"narrowed": True} if plain[1] != dtype else {}
            )
    counts = Counter(each[:2] for each in module.parsed.composites())
    return {
        "inputs": inputs,
        "results": results,
        "arguments": recorded.arguments,
        "returns": recorded.returns,
        "guards": [_guard(*each) for each in recorded.guards],
        "composites": [
            {"name": name, "version": number, "count": count}
            for (name, number), count in sorted(counts.items())
        ],
    }


def _guard(op: str, file: str, line: int, is_bound: bool, detail: str) -> dict[str, str]:
    if op == "guard":
        kind = "read"
        message = "a value that the step read from its inputs is not what it was in the export"
    else:
        kind = "index" if is_bound else "value"
        message = f"{op}: an index is out of range for {detail}" if is_bound else f"{op}: {detail}"
    return {"kind": kind, "message": message, "source": f"{file}:{line}"}


def _sample(
    program: Program, state: dict[str, Tensor], own: dict[str, Tensor]
) -> dict[str, Tensor] | None:
    """The results are the decompositions', on one device. It is None if an input has no values."""
    entries = {entry["name"]: entry for entry in program.manifest["inputs"]}
    if entries.keys() - state.keys() - own.keys():
        return None
    own = {name: programs.fitted(entries[name], value) for name, value in own.items()}
    given = state | own
    for module in filter(None, (program.module, program.guards)):
        module.parsed.drop_shardings()
    results = [programs.empty(entry) for entry in program.manifest["results"]]
    with _options.options(kernels=False):
        inputs = [given[name].to("wholeop") for name in entries]
        programs.Guards(program).enforce(inputs)
        programs.run(_native.Loaded(program.module.parsed, {}), inputs, results)
    named = zip(program.manifest["results"], results, strict=True)
    return own | {f"results.{entry['name']}": result.cpu() for entry, result in named}

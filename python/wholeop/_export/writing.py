"""wholeop.export."""

import json
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn
from torch.optim import Optimizer

from wholeop import _native, _options, engine, profiles
from wholeop._export import folder, loading, recording
from wholeop._io import drafts, stablehlo_files


def export(
    step: Callable[..., Any],
    args: Any,
    path: str | os.PathLike[str],
    *,
    model: nn.Module | None = None,
    optimizer: Optimizer | None = None,
    profile: str | os.PathLike[str] | None = None,
    target_version: str | None = None,
) -> None:
    """Writes ``step(*args)`` as one StableHLO module, with its state, in the folder ``path``.

    Args:
        step: An ordinary training step that returns the loss, or an inference function. It is
            called at least three times, on the device, and computes nothing.
        args: One batch. Its shapes and dtypes, and what is not a tensor, are fixed in the export.
        path: A new or empty folder, or an earlier export, which is replaced at once.
        model: Its parameters and buffers become inputs. It is left as it was.
        optimizer: Its state and learning rates become inputs. It is left as it was.
        profile: Adapts the composites: ``"tenstorrent"``, ``"litert"``, or the path of a file.
        target_version: The StableHLO version to write for, if not the oldest that holds the step.
    """
    model = step if model is None and isinstance(step, nn.Module) else model
    for name, given, kind in (("model", model, nn.Module), ("optimizer", optimizer, Optimizer)):
        if given is not None and not isinstance(given, kind):
            raise TypeError(f"wholeop.export: {name} must be a {kind.__name__}, not {given!r:.80}")
    if not callable(step):
        raise TypeError(f"wholeop.export: the step must be a function, not {step!r:.80}")
    version = None if target_version is None else engine.mlir_tools().target_version(target_version)
    rules = None if profile is None else profiles.load(profile)
    path = Path(path)
    folder.require_replaceable(path)

    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    recorded = recording.record(step, args, model, optimizer)
    module = stablehlo_files.read(recorded.text.encode(), "the step")
    if rules is not None:
        module.parsed.apply_profile(rules)
    version = version or module.oldest_version()
    artifact = module.artifact(version)
    # From here on, all is made from what a consumer will read.
    module = stablehlo_files.read(artifact, "the step")
    manifest = _manifest(recorded, module, version, rules.name if rules else None)
    values = recorded.values
    state = {slot.name: values[slot.name] for slot in recorded.inputs if slot.role != "argument"}
    sample = _sample(manifest, module, recorded, values)

    with drafts.new_folder(path) as draft:
        (draft / folder.ARTIFACT).write_bytes(artifact)
        (draft / folder.TEXT).write_bytes(module.text().encode())
        for name, tensors in ((folder.STATE, state), (folder.SAMPLE, sample)):
            (draft / name).write_bytes(safetensors.torch.save(tensors))
        manifest["files"] = {name: folder.fingerprint(draft / name) for name in folder.FILES}
        (draft / folder.MANIFEST).write_bytes(json.dumps(manifest, indent=1).encode() + b"\n")
        folder.require_replaceable(path)


def _manifest(
    recorded: recording.Recording, module: stablehlo_files.Module, version: str, profile: str | None
) -> dict[str, Any]:
    slots = recorded.inputs
    inputs: list[dict[str, Any]] = [
        {"name": slot.name, "role": slot.role} | ({"aliases": slot.aliases} if slot.aliases else {})
        for slot in slots
    ]
    results: list[dict[str, Any]] = [{"name": name, "role": "output"} for name in recorded.outputs]
    results += [
        {"name": slots[i].name, "role": slots[i].role, "replaces": i} for i in recorded.changed
    ]
    results += [{"name": "guards", "role": "guards"}] if recorded.guards else []
    for entries, types in zip((inputs, results), folder.types_in(module), strict=True):
        for entry, (shape, dtype) in zip(entries, types, strict=True):
            entry.update(shape=shape, dtype=dtype)
    counts = Counter(each[:2] for each in module.parsed.composites())
    return {
        "format": folder.FORMAT,
        "format_version": folder.FORMAT_VERSION,
        "stablehlo_version": version,
        "profile": profile,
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
    manifest: dict[str, Any],
    module: stablehlo_files.Module,
    recorded: recording.Recording,
    values: dict[str, Tensor],
) -> dict[str, Tensor]:
    """The results are the decompositions', whatever kernels there are."""
    results = [loading.empty(entry) for entry in manifest["results"]]
    with _options.options(kernels=False):
        inputs = [value.to("wholeop") for value in values.values()]
        loading.run(_native.Loaded(module.parsed, {}), inputs, results)
    if manifest["guards"]:
        loading.enforce(manifest["guards"], results[-1])
    arguments = {
        slot.name: values[slot.name] for slot in recorded.inputs if slot.role == "argument"
    }
    named = zip(manifest["results"], results, strict=True)
    return arguments | {f"results.{entry['name']}": result.cpu() for entry, result in named}

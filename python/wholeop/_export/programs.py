"""One program of an export, and how to run it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from wholeop import _native
from wholeop._catalogue import encoding
from wholeop._io import stablehlo_files

FIRST, UPDATE = "step", "update"
Entry = dict[str, Any]
"""An input or a result in the manifest."""


class GuardError(ValueError):
    """A batch would take another path through the step than the one that was exported."""


@dataclass
class Program:
    name: str
    manifest: dict[str, Any]
    """Its part of the export's."""
    module: stablehlo_files.Module
    guards: stablehlo_files.Module | None
    """It has the same inputs, and gives only the guards."""


def sample_file(program: str) -> str:
    return "sample.safetensors" if program == FIRST else f"{program}.sample.safetensors"


def type_of(given: Tensor | Entry) -> tuple[list[int], str]:
    if isinstance(given, dict):
        return given["shape"], given["dtype"]
    return list(given.shape), dtype_name(given.dtype)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def types_in(module: stablehlo_files.Module) -> list[list[tuple[list[int], str]]]:
    """Those of the inputs, and those of the results."""
    return [
        [(shape, dtype_name(encoding.decode(dtype))) for shape, dtype in side]
        for side in module.parsed.interface()
    ]


def require_type(entry: Entry, tensor: Tensor) -> None:
    shape, dtype = type_of(tensor)
    dtypes = ["int64", "int32"] if entry.get("narrowed") else [entry["dtype"]]
    if shape != entry["shape"] or dtype not in dtypes:
        raise ValueError(
            f"{entry['name']} must have the shape {entry['shape']} and the dtype {dtypes[0]}, "
            f"as in the export, not {shape} and {dtype}"
        )


def fitted(entry: Entry, tensor: Tensor) -> Tensor:
    """The tensor as the module takes it."""
    require_type(entry, tensor)
    if not entry.get("narrowed"):
        return tensor
    wide = tensor.cpu()
    # Any bits make a seed.
    if entry["role"] != "rng" and (wide != wide.int()).any():
        raise ValueError(
            f"{entry['name']} holds a number that needs more than the export's 32 bits"
        )
    return wide.int()


def empty(entry: Entry) -> Tensor:
    return torch.empty(entry["shape"], dtype=getattr(torch, entry["dtype"]), device="wholeop")


def run(program: _native.Loaded, inputs: list[Tensor], results: list[Tensor]) -> None:
    program.run([x._cdata for x in inputs], [x._cdata for x in results])


class Guards:
    """The step overwrites its state, so its guards are a program of their own that runs first."""

    def __init__(self, program: Program) -> None:
        self._guards = program.manifest["guards"]
        if program.guards is not None:
            shape, dtype = types_in(program.guards)[1][0]
            self._flags = {"shape": shape, "dtype": dtype}
            self._loaded = _native.Loaded(program.guards.parsed, {})

    def enforce(self, inputs: list[Tensor]) -> None:
        if not self._guards:
            return
        flags = empty(self._flags)
        run(self._loaded, inputs, [flags])
        pairs = flags.cpu().view(-1, 2).tolist()
        for guard, (has_failed, index) in zip(self._guards, pairs, strict=True):
            if not has_failed:
                continue
            message = guard["message"]
            where = f"\n  recorded at {guard['source']}; the state is as it was"
            if guard["kind"] == "index":
                raise _native.OutOfRangeError(message.replace("an index", f"index {index}") + where)
            if guard["kind"] == "read":
                raise GuardError(
                    f"a guard failed: {message}{where}. Export the step with a batch like this "
                    "one too, in more_args=."
                )
            raise RuntimeError(message + where)

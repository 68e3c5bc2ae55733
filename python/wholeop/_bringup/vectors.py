"""Test vectors: small modules with their inputs and expected results, and their folder."""

import contextlib
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from wholeop._bringup import backends, tolerances
from wholeop._bringup.subjects import Expectation, Subject, Values
from wholeop._bringup.tolerances import Expected
from wholeop._catalogue import encoding
from wholeop._export import programs
from wholeop._io import drafts, stablehlo_files

INDEX = "vectors.json"
_FORMAT, _FORMAT_VERSION = "wholeop-vectors", 1
_KINDS = ("mlir", "inputs.safetensors", "expected.safetensors")
_NAME = re.compile(r"\w+")


@dataclass
class Vector:
    entry: dict[str, Any]
    """Its part of the index."""
    module: stablehlo_files.Module
    inputs: list[Tensor]
    expected: dict[int, Expected]
    """By their places among the module's results."""

    def faults_on(self, backend: backends.Backend) -> list[str]:
        try:
            found = backend(self.module, self.inputs)
        except backends.BackendError as error:
            return [f"the backend fails: {error}"]
        faults = {place: each.fault_of(found[place]) for place, each in self.expected.items()}
        names = [result["name"] for result in self.entry["results"]]
        return [f"the result {names[place]} {text}" for place, text in faults.items() if text]


def vector_of(subject: Subject, expectation: Expectation, values: Values, **more: Any) -> Vector:
    site, names = expectation.site, subject.names_in(expectation.site)
    module = subject.adapted(subject.alone([site]))
    taken, given = subject.inputs_of(site), subject.read_results(site)
    expected = {
        place: replace(each, value=subject.narrowed(each.value))
        for place, value in enumerate(given)
        if (each := expectation.results.get(value))
    }

    def described(values: list[int], types: Any) -> list[dict[str, Any]]:
        typed = zip(values, types, strict=True)
        return [{"name": names[x], "shape": shape, "dtype": dtype} for x, (shape, dtype) in typed]

    inputs, results = map(described, (taken, given), programs.types_in(module))
    for place, each in expected.items():
        results[place] |= {"atol": each.atol, "rtol": each.rtol}
    entry = {
        "op": site.name,
        "version": site.version if site.is_composite else None,
        "source": site.source or None,
        "location": site.label or None,
        **more,
        "expected_from": expectation.origin,
        "inputs": inputs,
        "results": results,
    }
    return Vector(entry, module, [subject.narrowed(values[x]) for x in taken], expected)


def require_replaceable(path: Path) -> None:
    if not path.exists():
        return
    names = {file.name for file in path.iterdir()} if path.is_dir() else {path.name}
    with contextlib.suppress(ValueError, OSError):
        listed = (entry["name"] for entry in _entries(path))
        names -= {INDEX, *(f"{name}.{kind}" for name in listed for kind in _KINDS)}
    if names:
        raise FileExistsError(
            f"only an empty folder or earlier vectors are replaced, and {path} holds {min(names)}"
        )


def write(path: Path, vectors: Iterable[Vector]) -> list[dict[str, Any]]:
    """Replaces the folder, and gives the entries of its index."""
    require_replaceable(path)
    entries, counts = [], Counter[str]()
    with drafts.new_folder(path) as draft:
        for vector in vectors:
            stem = re.sub(
                r"\W", "_", vector.entry["op"].removeprefix("composite."), flags=re.ASCII
            )[:100]
            counts[stem.lower()] += 1
            name = f"{stem}_{counts[stem.lower()]}"
            module, inputs, expected = (draft / f"{name}.{kind}" for kind in _KINDS)
            module.write_bytes(vector.module.text().encode())
            backends.save(dict(enumerate(vector.inputs)), inputs)
            backends.save({place: each.value for place, each in vector.expected.items()}, expected)
            entries.append({"name": name} | vector.entry)
        index = {"format": _FORMAT, "format_version": _FORMAT_VERSION, "vectors": entries}
        (draft / INDEX).write_bytes(json.dumps(index, indent=1).encode() + b"\n")
        require_replaceable(path)
    return entries


def read(path: Path, rtol: float | None) -> Iterator[Vector]:
    """``rtol`` scales each tolerance, by its ratio to the usual share."""
    for entry in _entries(path):
        files = [path / f"{entry['name']}.{kind}" for kind in _KINDS]
        try:
            with files[0].open("rb") as opened:
                module = stablehlo_files.read_file(opened, str(files[0]), is_foreign=True)
            taken, results = module.parsed.interface()
            inputs, values = map(backends.load, files[1:], (taken, results))
            given = [inputs[place] for place in range(len(taken))]
            listed = zip(entry["results"], results, strict=True)
            expected = {
                place: _expected(values[place], result, rtol)
                for place, (result, _) in enumerate(listed)
                if "atol" in result
            }
            if [(s, encoding.decode(d)) for s, d in taken] != [
                ([*x.shape], x.dtype) for x in given
            ]:
                raise TypeError("its inputs are not those of its module")
            if not expected or "op" not in entry:
                raise TypeError("it lacks its op or its results")
        except (LookupError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise ValueError(f"{path}: the vector {entry['name']} is damaged: {error}") from None
        yield Vector(entry, module, given, expected)


def _expected(value: Tensor, result: dict[str, Any], rtol: float | None) -> Expected:
    if "name" not in result or not all(0 <= result[key] < math.inf for key in ("atol", "rtol")):
        raise TypeError("a result lacks its name or its tolerances")
    usual = tolerances.share_of(value.dtype, None)
    factor = rtol / usual if rtol is not None and usual else 1
    return Expected(value, result["atol"] * factor, result["rtol"] * factor)


def _entries(path: Path) -> list[dict[str, Any]]:
    file = path / INDEX
    try:
        index = json.loads(file.read_bytes())
        is_ours = (index["format"], index["format_version"]) == (_FORMAT, _FORMAT_VERSION)
        if is_ours and all(_NAME.fullmatch(entry["name"]) for entry in index["vectors"]):
            return list(index["vectors"])
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    raise ValueError(f"{file}: it is no index of vectors that this wholeop reads")

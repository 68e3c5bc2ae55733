"""The files of an export, and the checks that they belong together."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from wholeop import profiles
from wholeop._export import programs, trees
from wholeop._export.adapting import Adapter
from wholeop._export.programs import Entry, Program, type_of
from wholeop._io import stablehlo_files

FORMAT = "wholeop-export"
FORMAT_VERSION = 2
MANIFEST, STATE, PROFILE = "manifest.json", "state.safetensors", "profile.toml"
_PROGRAM = r"(step(_\d+)?|update)"
_FILE = re.compile(
    rf"{_PROGRAM}\.(mlir|(guards\.|source\.)?mlirbc|sample\.safetensors)"
    r"|(state|sample)\.safetensors|profile\.toml"
)
_LARGEST_MANIFEST = 2**26


class ExportError(ValueError):
    """A folder is no export that this version can load. The text starts with the file."""


@dataclass
class Folder:
    path: Path
    manifest: dict[str, Any]
    programs: list[Program]
    """As they run on one device."""

    def state_entries(self) -> dict[str, Entry]:
        return state_entries(program.manifest for program in self.programs)

    def state(self) -> dict[str, torch.Tensor]:
        """Without what was on the meta device."""
        tensors = self._tensors(STATE)
        for name, entry in self.state_entries().items():
            found = tensors.get(name)
            if type_of(found) != type_of(entry) if found is not None else not entry.get("meta"):
                raise ExportError(
                    f"{self.path / STATE}: it has no {name} of the shape {entry['shape']} "
                    f"and the dtype {entry['dtype']} that {MANIFEST} gives"
                )
        return tensors

    def sample(self, program: Program) -> dict[str, torch.Tensor] | None:
        file = programs.sample_file(program.name)
        return self._tensors(file) if file in self.manifest["files"] else None

    def source(self, program: Program) -> tuple[stablehlo_files.Module, Adapter]:
        """The module as it was recorded, and what makes the backend's of it."""
        files, file = self.manifest["files"], f"{program.name}.source.mlirbc"
        if file not in files:
            return program.module, Adapter()
        profile = profiles.load(self.path / PROFILE) if PROFILE in files else None
        return _read_module(self.path / file), Adapter(profile, self.manifest.get("int64", True))

    def _tensors(self, file: str) -> dict[str, torch.Tensor]:
        try:
            return safetensors.torch.load_file(self.path / file)
        except (OSError, safetensors.SafetensorError) as error:
            raise ExportError(f"{self.path / file}: {error}") from None


def state_entries(manifests: Iterable[dict[str, Any]]) -> dict[str, Entry]:
    """The inputs that the programs share, by name."""
    entries = (entry for manifest in manifests for entry in manifest["inputs"])
    return {entry["name"]: entry for entry in entries if entry["role"] != "argument"}


def fingerprint(file: Path) -> dict[str, Any]:
    if file.suffix in (".mlir", ".toml"):  # Git may have changed its line ends.
        data = file.read_bytes().replace(b"\r\n", b"\n")
        return {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    with file.open("rb") as opened:
        return {
            "bytes": file.stat().st_size,
            "sha256": hashlib.file_digest(opened, "sha256").hexdigest(),
        }


def require_replaceable(path: Path) -> None:
    if not path.exists():
        return
    if not path.is_dir():
        raise FileExistsError(f"wholeop.export writes a folder, and {path} is a file")
    names = {each.name for each in path.iterdir()}
    others = sorted(name for name in names - {MANIFEST} if not _FILE.fullmatch(name))
    if others or (names and not {MANIFEST, "step.mlirbc"} <= names):
        raise FileExistsError(
            f"wholeop.export replaces only an empty folder or an earlier export, and {path} holds "
            f"{(others or sorted(names))[0]}. Choose another path."
        )


def open_folder(path: Path) -> Folder:
    if not path.is_dir():
        kind = NotADirectoryError if path.exists() else FileNotFoundError
        raise kind(f"{path}: an export is a folder with a {MANIFEST}, and there is none here")
    manifest = _read_manifest(path / MANIFEST)
    try:
        parts = {programs.FIRST: manifest, **manifest.get("other_programs", {})}
        needed = [STATE, *(f"{name}.{kind}" for name in parts for kind in ("mlirbc", "mlir"))]
        for name in dict.fromkeys([*needed, *manifest["files"]]):
            if not _FILE.fullmatch(name):
                raise ExportError(f"{path / MANIFEST}: an export has no file named {name!r:.80}")
            _require_unchanged(path / name, manifest["files"][name])
        found = [_read_program(path, name, part, manifest["files"]) for name, part in parts.items()]
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else "a field has the wrong form"
        raise ExportError(f"{path / MANIFEST}: {cause}") from None
    return Folder(path, manifest, found)


def _read_program(
    path: Path, name: str, manifest: dict[str, Any], files: dict[str, Any]
) -> Program:
    module, guards = _read_module(path / f"{name}.mlirbc"), None
    if f"{name}.guards.mlirbc" in files:
        guards = _read_module(path / f"{name}.guards.mlirbc")
    elif manifest["guards"]:  # In format 1 they are only the step's last result.
        guards = stablehlo_files.Module(module.parsed.copy(), module.name, module.has_locations)
        guards.parsed.keep_results([len(module.parsed.interface()[1]) - 1])
    program = Program(name, manifest, module, guards)
    _require_consistent(program, path)
    return program


def _read_manifest(file: Path) -> dict[str, Any]:
    try:
        if file.stat().st_size > _LARGEST_MANIFEST:
            raise ValueError("it is larger than 64 MiB")
        manifest = json.loads(file.read_bytes())
    except OSError as error:
        raise ExportError(f"{file}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ExportError(f"{file}: it is truncated or is not JSON: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ExportError(f"{file}: it is not the manifest of a wholeop export")
    version = manifest.get("format_version")
    if type(version) is not int or version < 1:
        raise ExportError(f"{file}: {version!r:.40} is no format version")
    if version > FORMAT_VERSION:
        raise ExportError(
            f"{file}: it has the format version {version}, which is newer than the "
            f"{FORMAT_VERSION} that this wholeop reads. Upgrade wholeop."
        )
    return manifest


def _require_unchanged(file: Path, expected: dict[str, Any]) -> None:
    if not file.is_file():
        raise ExportError(f"{file}: it is missing")
    found = fingerprint(file)
    if found["bytes"] < expected["bytes"]:
        raise ExportError(
            f"{file}: it is truncated, or is from another export: it has {found['bytes']} bytes, "
            f"and {MANIFEST} says {expected['bytes']}"
        )
    if found["sha256"] != expected["sha256"]:
        raise ExportError(
            f"{file}: it does not match the checksum in {MANIFEST}, so it was changed or is from "
            "another export"
        )


def _read_module(file: Path) -> stablehlo_files.Module:
    try:
        with file.open("rb") as opened:
            module = stablehlo_files.read_file(opened, str(file))
    except stablehlo_files.ModuleError as error:
        raise ExportError(str(error)) from None
    module.parsed.drop_shardings()
    # A custom call could reach any handler in the process.
    for name in sorted(module.parsed.op_names()):
        if not name.startswith("stablehlo.") or name == "stablehlo.custom_call":
            raise ExportError(f"{file}: it has {name}, which no export does")
    return module


def _require_consistent(program: Program, path: Path) -> None:
    def require(holds: bool, cause: str) -> None:
        if not holds:
            raise ExportError(
                f"{path / MANIFEST}: it does not match {program.name}.mlirbc: {cause}"
            )

    manifest = program.manifest
    for side, types in zip(("inputs", "results"), programs.types_in(program.module), strict=True):
        entries = manifest[side]
        require(len(entries) == len(types), f"it lists {len(entries)} {side}, not {len(types)}")
        require(len({entry["name"] for entry in entries}) == len(entries), "a name is there twice")
        for entry, (shape, dtype) in zip(entries, types, strict=True):
            require(type_of(entry) == (shape, dtype), f"{entry['name']} is {dtype}{shape} there")

    inputs, results = manifest["inputs"], manifest["results"]
    replaced = [entry["replaces"] for entry in results if "replaces" in entry]
    require(len(set(replaced)) == len(replaced), "two results replace one input")
    for entry in results:
        if (index := entry.get("replaces")) is not None:
            old = inputs[index]
            fits = index >= 0 and (old["name"], type_of(old)) == (entry["name"], type_of(entry))
            require(
                fits and old["role"] == entry["role"],
                f"{entry['name']} cannot replace {old['name']}",
            )
        else:
            require(entry["role"] in ("output", "guards"), f"{entry['name']} replaces no input")

    guards = manifest["guards"]
    flags = [shape for shape, _ in programs.types_in(program.guards)[1]] if program.guards else []
    require(flags == ([[2 * len(guards)]] if guards else []), "it lists another number of guards")
    own = [entry["shape"] for entry in results if entry["role"] == "guards"]
    require(not own or own == flags == [results[-1]["shape"]], "the guards are not its last result")
    require(
        all({"kind", "message", "source"} <= guard.keys() for guard in guards),
        "a guard is cut short",
    )
    for key, entries, role in (("arguments", inputs, "argument"), ("returns", results, "output")):
        named: list[str] = []
        trees.build(manifest[key], named.append)
        require(named == [e["name"] for e in entries if e["role"] == role], f"its {key} are others")

"""Reads and writes StableHLO modules from anywhere, as text or as portable artifacts."""

import codecs
import re
from dataclasses import dataclass
from typing import BinaryIO

from wholeop import _native, engine

_BYTECODE = b"ML\xefR"
_MARKS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*"|//[^\n]*|(?:=\s*)?\bloc\(|[()]')


class ModuleError(ValueError):
    """Its text starts with the file, and the line if there is one."""


@dataclass
class Module:
    parsed: _native.Module
    name: str
    has_locations: bool

    def text(self) -> str:
        return _to_text(self.parsed.text(), self.name, generic=False, locations=self.has_locations)

    def artifact(self, version: str) -> bytes:
        mlir = engine.mlir_tools()
        try:
            return bytes(
                mlir.to_artifact(self.parsed.text(), version, locations=self.has_locations)
            )
        except mlir.MlirError as error:
            raise ModuleError(f"{self.name}: for StableHLO {version}: {error}") from None


def read_file(file: BinaryIO, name: str) -> Module:
    return read(file.read(_native.LARGEST_TEXT + 1), name)


def read(data: bytes, name: str) -> Module:
    """``name`` stands for it in errors."""
    if len(data) > _native.LARGEST_TEXT:
        raise ModuleError(f"{name}: it is larger than {_native.LARGEST_TEXT >> 20} MiB")
    source = data if data.startswith(_BYTECODE) else _decoded(data, name)
    has_locations = isinstance(source, bytes) or any(
        token[0].endswith("loc(") for token in _TOKEN.finditer(source if "loc(" in source else "")
    )
    generic = _to_text(source, name, generic=True, locations=has_locations)
    try:
        return Module(_native.Module(generic), name, has_locations)
    except _native.BadModule as error:
        # Its line is in the generic form, which the user has not seen.
        raise ModuleError(f"{name}: {re.sub(r'^[0-9]+: ', '', str(error))}") from None


def _decoded(data: bytes, name: str) -> str:
    encoding = _MARKS.get(data[:2], "utf-8-sig")
    # Bytes that are not UTF-8 can stand only in comments and strings.
    text = data.decode(encoding, errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise ModuleError(f"{name}: it is neither MLIR text nor a portable artifact")
    if all(line.lstrip().startswith("//") or not line.strip() for line in text.split("\n")):
        raise ModuleError(f"{name}: it is empty")
    try:
        _native.require_within_limits(text)
    except _native.BadModule as error:
        raise ModuleError(f"{name}:{'' if str(error)[0].isdigit() else ' '}{error}") from None
    return text


def _to_text(source: str | bytes, name: str, *, generic: bool, locations: bool) -> str:
    mlir = engine.mlir_tools()
    try:
        return str(mlir.to_text(source, generic=generic, locations=locations))
    except mlir.MlirError as error:
        # MLIR names an op by its own location, if it has one, and not by its line.
        if generic and locations and isinstance(source, str):
            _to_text(_without_locations(source), name, generic=True, locations=False)
        line = f"{error.line}:" if error.line and generic and isinstance(source, str) else ""
        raise ModuleError(f"{name}:{line} {error}") from None


def _without_locations(text: str) -> str:
    """Keeps the lines, and the definitions of aliases."""
    kept, start, depth = [], 0, 0
    for token in _TOKEN.finditer(text):
        if depth == 0 and token[0] == "loc(":
            kept.append(text[start : token.start()])
            start, depth = token.start(), 1
        elif depth > 0 and token[0][0] not in '"/':
            depth += -1 if token[0] == ")" else 1
            if depth == 0:
                kept.append("\n" * text.count("\n", start, token.end()))
                start = token.end()
    return "".join(kept) + text[start:]

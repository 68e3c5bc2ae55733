"""Reads and writes StableHLO modules from anywhere, as text or as portable artifacts."""

import codecs
import faulthandler
import functools
import os
import re
import resource
import signal
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO

from wholeop import _native, engine
from wholeop._io import nested_modules

_BYTECODE = b"ML\xefR"
_MARKS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_TOKEN = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|//[^\n]*|(?:=\s*+)?\bloc\(|[()]')


class ModuleError(ValueError):
    """Its text starts with the file, and the line if there is one."""


@dataclass
class Module:
    parsed: _native.Module
    """Its passes and lists cover the modules that are nested in it too."""
    name: str
    has_locations: bool

    def text(self) -> str:
        return _to_text(self.parsed.text(), self.name, generic=False, locations=self.has_locations)

    def oldest_version(self) -> str:
        """The oldest StableHLO version whose portable artifact holds the module."""
        mlir = engine.mlir_tools()
        try:
            return str(mlir.oldest_version(self.parsed.text()))
        except mlir.MlirError as error:
            raise ModuleError(f"{self.name}: for any StableHLO version: {error}") from None

    def artifact(self, version: str | None = None) -> bytes:
        """By default of the oldest version that holds the module."""
        mlir = engine.mlir_tools()
        version = version or self.oldest_version()
        try:
            return bytes(
                mlir.to_artifact(self.parsed.text(), version, locations=self.has_locations)
            )
        except mlir.MlirError as error:
            raise ModuleError(f"{self.name}: for StableHLO {version}: {error}") from None


def read_file(file: BinaryIO, name: str, *, is_foreign: bool = False) -> Module:
    return read(file.read(_native.LARGEST_TEXT + 1), name, is_foreign=is_foreign)


def read(data: bytes, name: str, *, is_foreign: bool = False) -> Module:
    """``name`` stands for it in errors. MLIR can crash on a foreign module that is damaged."""
    if len(data) > _native.LARGEST_TEXT:
        raise ModuleError(f"{name}: it is larger than {_native.LARGEST_TEXT >> 20} MiB")
    source = data if data.startswith(_BYTECODE) else _decoded(data, name)
    has_locations = isinstance(source, bytes) or any(
        token[0].endswith("loc(") for token in _TOKEN.finditer(source if "loc(" in source else "")
    )
    convert = functools.partial(_to_text, source, name, generic=True, locations=has_locations)
    generic = _in_a_child(convert, name) if is_foreign else convert()
    try:
        return Module(nested_modules.parse(generic), name, has_locations)
    except _native.BadModule as error:
        # Its line is in the generic form, which the user has not seen.
        raise ModuleError(f"{name}: {re.sub(r'^[0-9]+: ', '', str(error))}") from None


def _in_a_child(convert: Callable[[], str], name: str) -> str:
    engine.mlir_tools()
    reader, writer = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # JAX warns of its threads, which the child does not need.
        child = os.fork()
    if child == 0:
        try:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            try:
                answer = "+" + convert()
            except ModuleError as error:
                answer = f"-{error}"
            with open(writer, "wb") as pipe:
                pipe.write(answer.encode(errors="backslashreplace"))
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writer)
    try:
        with open(reader, "rb") as received:
            answer = received.read(_native.LARGEST_TEXT + 2).decode(errors="replace")
    except BaseException:
        os.kill(child, signal.SIGKILL)
        raise
    finally:
        status = os.waitpid(child, 0)[1]
    if len(answer) > _native.LARGEST_TEXT:
        raise ModuleError(f"{name}: it is larger than {_native.LARGEST_TEXT >> 20} MiB as text")
    if status != 0:
        raise ModuleError(f"{name}: it is damaged: MLIR crashed while reading it")
    if answer[0] == "-":
        raise ModuleError(answer[1:])
    return answer[1:]


def _decoded(data: bytes, name: str) -> str:
    encoding = _MARKS.get(data[:2], "utf-8-sig")
    text = data.decode(encoding, errors="replace" if data[:2] in _MARKS else "surrogateescape")
    # Bytes that are not UTF-8 can stand only in comments and strings, where these mean the same.
    text = re.sub("[\udc80-\udcff]", lambda byte: f"\\{ord(byte[0]) & 0xFF:02X}", text)
    text = text.replace("\r\n", "\n").replace("\r", "\n")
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

"""Parsing, verifying, printing and serialising, by jaxlib's MLIR."""

import bisect
import contextlib
import functools
import io
import re
from typing import Any

from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo
from jaxlib.mlir.passmanager import PassManager

_FIRST_WITH_COMPOSITES = "0.19.0"
_FIRST_WITH_OTHER_DIALECTS = "1.11.0"
_OTHER_DIALECT = re.compile(
    r'^ *(?:%[^"\n]* = )?"(?!(?:stablehlo|func|builtin)\.)|#sdy\.', re.MULTILINE
)
_PLACE = re.compile(r'loc\("([^"]*)"(?:\("([^"]*)":(\d+):\d+\))?\)')


class MlirError(ValueError):
    """``line`` is in the text that was given, if MLIR named one."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


def parse(text: str) -> Any:
    """Returns the module, which has passed the StableHLO verifier."""
    with _new_context():
        return ir.Module.parse(text)


def pretty(text: str) -> str:
    return str(parse(text))


def to_text(source: str | bytes, *, generic: bool, locations: bool) -> str:
    """``source`` is text in any syntax, a portable artifact, or other MLIR bytecode."""
    module = _read(source, locations)
    return str(module.operation.get_asm(print_generic_op_form=generic, enable_debug_info=locations))


def to_artifact(text: str, version: str, *, locations: bool) -> bytes:
    module = _read(text, locations)
    with _Diagnostics(module.context, f"it cannot be written for StableHLO {version}"):
        return bytes(stablehlo.serialize_portable_artifact(module, version, True))


def oldest_version(text: str) -> str:
    """The oldest that holds as much of the module as the newest does.

    Some things change in every version: ``array<i64: 1>`` comes back as a tensor.
    """

    def read_back(version: str) -> str:
        artifact = to_artifact(text, version, locations=False)
        return to_text(artifact, generic=True, locations=False)

    def holds_it(version: str) -> bool:
        try:
            return read_back(version) == whole
        except MlirError:
            return False

    newest = target_version(None)
    whole = read_back(newest)
    first = _FIRST_WITH_OTHER_DIALECTS if _OTHER_DIALECT.search(whole) else _FIRST_WITH_COMPOSITES
    if holds_it(first):
        return first
    # Only a minor version adds ops, types or attributes.
    minors = ["0.20.0", *(f"1.{minor}.0" for minor in range(_numbers(newest)[1] + 1))]
    later = [version for version in minors if _numbers(version) > _numbers(first)]
    return [*later, newest][bisect.bisect_left(later, True, key=holds_it)]


def places(text: str) -> list[tuple[str, str]]:
    """The label and the ``file:line`` in the location of each op of ``main``, but its return."""
    module = parse(text)
    main: Any = ir.SymbolTable(module.operation)["main"]
    found = (_PLACE.fullmatch(str(op.location)) for op in [*main.body.blocks[0].operations][:-1])
    return [(x[1], f"{x[2]}:{x[3]}" if x[2] else "") if x else ("", "") for x in found]


def op_names() -> set[str]:
    """Of StableHLO."""
    return {op.OPERATION_NAME for op in vars(stablehlo).values() if hasattr(op, "OPERATION_NAME")}


def target_version(given: str | None) -> str:
    """By default the newest, which is jaxlib's."""
    newest = str(stablehlo.get_current_version())
    if given is None:
        return newest
    if not isinstance(given, str) or not re.fullmatch(r"(\d{1,4}\.){2}\d{1,4}", given, re.ASCII):
        raise ValueError(f"the target version must be like {newest!r}, not {given!r:.80}")
    if not _numbers(_FIRST_WITH_COMPOSITES) <= _numbers(given) <= _numbers(newest):
        raise ValueError(
            f"the target version must be from {_FIRST_WITH_COMPOSITES}, the first with composites, "
            f"to {newest}, not {given}"
        )
    return given


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]


def _new_context() -> Any:
    context: Any = mlir.make_ir_context()
    context.enable_multithreading(False)  # JAX's pool has no threads in a forked child.
    # jaxlib has no call that registers the dialect of quantized types, but reading loads it.
    stablehlo.deserialize_portable_artifact(context, _empty_artifact())
    return context


@functools.cache
def _empty_artifact() -> bytes:
    context: Any = mlir.make_ir_context()
    context.enable_multithreading(False)
    empty = ir.Module.parse("module {}", context)
    return bytes(stablehlo.serialize_portable_artifact(empty, _FIRST_WITH_COMPOSITES))


def _read(source: str | bytes, locations: bool) -> Any:
    context = _new_context()
    context.allow_unregistered_dialects = True
    with context, _Diagnostics(context, "MLIR cannot read it"):
        if isinstance(source, bytes) and b"StableHLO_v" in source[:32]:
            module = stablehlo.deserialize_portable_artifact(context, source)
        else:
            module = ir.Module.parse(source)
        if _is_versioned(module.body):
            written = io.BytesIO()
            module.operation.write_bytecode(written)
            module = stablehlo.deserialize_portable_artifact(context, written.getvalue())
        # MLIR would otherwise give each op its line in a file that has no name.
        if not locations:
            PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        module.operation.verify()
    return module


def _is_versioned(body: Any) -> bool:
    return any(
        op.name.startswith("vhlo.")
        or (op.name == "builtin.module" and _is_versioned(op.regions[0].blocks[0]))
        for op in (each.operation for each in body.operations)
    )


class _Diagnostics:
    """Turns MLIR's first complaint into an MlirError, and keeps it off the terminal."""

    def __init__(self, context: Any, otherwise: str) -> None:
        self._context = context
        self._otherwise = otherwise
        self._seen: list[tuple[str, str]] = []

    def __enter__(self) -> None:
        def note(diagnostic: Any) -> bool:
            with contextlib.suppress(UnicodeDecodeError):
                self._seen.append((str(diagnostic.location), diagnostic.message))
            return True

        self._handler = self._context.attach_diagnostic_handler(note)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._handler.detach()
        if not isinstance(error, ir.MLIRError | ValueError | RuntimeError):
            return
        own = [(str(d.location), d.message) for d in getattr(error, "error_diagnostics", ())]
        location, cause = next(iter(own + self._seen), ("", self._otherwise))
        line = re.match(r'loc\("-":(\d+)', location)
        raise MlirError(cause[:2000], int(line[1]) if line else None) from None

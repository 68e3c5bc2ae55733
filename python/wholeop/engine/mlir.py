"""Parsing, verifying and printing, by jaxlib's MLIR."""

from typing import Any

from jax.interpreters import mlir
from jaxlib.mlir import ir


def parse(text: str) -> Any:
    """Returns the module, which has passed the StableHLO verifier."""
    with mlir.make_ir_context():
        return ir.Module.parse(text)


def results(text: str) -> list[tuple[list[int], str]]:
    """The shape and the element type of each result of ``main``."""
    module = parse(text)
    main: Any = ir.SymbolTable(module.operation)["main"]
    return [(result.shape, str(result.element_type)) for result in main.type.results]


def pretty(text: str) -> str:
    return str(parse(text))

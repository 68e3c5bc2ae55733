"""Parsing, verifying and printing, by jaxlib's MLIR."""

from typing import Any

from jax.interpreters import mlir
from jaxlib.mlir import ir


def parse(text: str) -> Any:
    """Returns the module, which has passed the StableHLO verifier."""
    with mlir.make_ir_context():
        return ir.Module.parse(text)


def pretty(text: str) -> str:
    return str(parse(text))

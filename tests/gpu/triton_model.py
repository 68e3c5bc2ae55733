"""Gives the few ops of Triton's IR that our kernel uses their meaning, in JAX.

Reading outside a buffer gives NaN. So does an element that is never written, and all of a result
that is written outside its bounds.
"""

import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.triton import dialect

DTYPES = {
    "i32": jnp.int32,
    "i64": jnp.int32,
    "bf16": jnp.bfloat16,
    "f16": jnp.float16,
    "f32": jnp.float32,
}
BINARY = {"arith.addi": operator.add, "arith.muli": operator.mul, "arith.andi": operator.and_}
SIGNED_LESS = 2


class Pointer(NamedTuple):
    argument: int
    offsets: Any


def shape_and_dtype(kind):
    if not isinstance(kind, ir.RankedTensorType):
        return (), DTYPES.get(str(kind))
    return tuple(kind.shape), DTYPES.get(str(kind.element_type))


class Program:
    """One point of the grid. The last buffer is the result."""

    def __init__(self, buffers, place):
        self.buffers, self.place, self.values = list(buffers), place, {}

    def run(self, block, arguments):
        self.values.update(zip(block.arguments, arguments, strict=True))
        for op in (each.operation for each in block):
            given = [self.values[x] for x in op.operands]
            if op.name in ("scf.yield", "tt.return"):
                return given
            if op.name == "tt.store":
                self.store(*given)
            else:
                self.values[op.result] = self.evaluate(op, *given)
        raise AssertionError("the block has no end")

    def store(self, pointer, values, mask):
        assert pointer.argument == len(self.buffers) - 1
        old = self.buffers[-1]
        strays = (mask & ((pointer.offsets < 0) | (pointer.offsets >= old.size))).any()
        new = old.at[jnp.where(mask, pointer.offsets, old.size)].set(values, mode="drop")
        self.buffers[-1] = jnp.where(strays, jnp.nan, new)

    def evaluate(self, op, *given):
        shape, dtype = shape_and_dtype(op.result.type)
        attributes = op.attributes

        def on_offsets(change):
            x = given[0]
            return x._replace(offsets=change(x.offsets)) if isinstance(x, Pointer) else change(x)

        match op.name:
            case name if name in BINARY:
                return BINARY[name](*given)
            case "arith.constant":
                value = attributes["value"]
                return jnp.full(shape, (value.get_splat_value() if shape else value).value, dtype)
            case "arith.cmpi" if attributes["predicate"].value == SIGNED_LESS:
                return given[0] < given[1]
            case "arith.extsi" | "arith.truncf":
                return given[0].astype(dtype)
            case "tt.get_program_id":
                return self.place[attributes["axis"].value]
            case "tt.make_range":
                return jnp.arange(attributes["start"].value, attributes["end"].value)
            case "tt.splat" | "tt.broadcast":
                return on_offsets(lambda x: jnp.broadcast_to(x, shape))
            case "tt.expand_dims":
                return jnp.expand_dims(given[0], attributes["axis"].value)
            case "tt.addptr":
                return on_offsets(lambda x: x + given[1])
            case "tt.load":
                (argument, offsets), *masking = given
                buffer = self.buffers[argument]
                found = buffer.at[jnp.where(offsets < 0, buffer.size, offsets)].get(mode="fill")
                return jnp.where(masking[0], found, masking[1]) if masking else found
            case "tt.dot":
                return jnp.dot(*given[:2], preferred_element_type=jnp.float32) + given[2]
            case "scf.for":
                start, end, step, first = given
                body = op.regions[0].blocks[0]
                return jax.lax.while_loop(
                    lambda state: state[0] < end,
                    lambda state: (state[0] + step, self.run(body, state)[0]),
                    (start, first),
                )[1]
        raise NotImplementedError(op.name)


def launch(text, grid, result, *operands):
    context = mlir.make_ir_context()
    dialect.register_dialect(context)
    module = ir.Module.parse(text, context)
    body = module.body.operations[0].regions[0].blocks[0]

    def at(index, written):
        program = Program([*(x.ravel() for x in operands), written], jnp.unravel_index(index, grid))
        program.run(body, [Pointer(i, jnp.int32(0)) for i in range(len(program.buffers))])
        return program.buffers[-1]

    blank = jnp.full(result.size, jnp.nan, result.dtype)
    return [jax.lax.fori_loop(0, math.prod(grid), at, blank).reshape(result.shape)]

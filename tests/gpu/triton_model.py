"""Gives the few ops of Triton's IR that our kernels use their meaning, in JAX.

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
    "i1": jnp.bool_,
    "i8": jnp.int8,
    "i32": jnp.int32,
    "i64": jnp.int64,
    "bf16": jnp.bfloat16,
    "f16": jnp.float16,
    "f32": jnp.float32,
}
ELEMENTWISE = {
    "arith.addi": operator.add,
    "arith.addf": operator.add,
    "arith.subi": operator.sub,
    "arith.subf": operator.sub,
    "arith.muli": operator.mul,
    "arith.mulf": operator.mul,
    "arith.divsi": jax.lax.div,
    "arith.divf": jax.lax.div,
    "arith.maximumf": jnp.maximum,
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.shrui": jax.lax.shift_right_logical,
    "arith.select": jnp.where,
    "math.log": jnp.log,
}
REDUCTIONS = {"arith.addf": jnp.sum, "arith.maximumf": jnp.max}
ORDERS = [operator.lt, operator.le, operator.gt, operator.ge]


def unsigned(x):
    return x.view(f"u{x.dtype.name}")


# By the numbers of their predicates.
COMPARISONS = {
    "arith.cmpi": dict(enumerate([operator.eq, operator.ne, *ORDERS]))
    | {6 + i: lambda *x, test=test: test(*map(unsigned, x)) for i, test in enumerate(ORDERS)},
    "arith.cmpf": dict(zip([4, 5, 2, 3], ORDERS, strict=True)) | {1: operator.eq, 13: operator.ne},
}


class Pointer(NamedTuple):
    argument: int
    offsets: Any


def shape_and_dtype(kind):
    if not isinstance(kind, ir.RankedTensorType):
        return (), DTYPES.get(str(kind))
    return tuple(kind.shape), DTYPES.get(str(kind.element_type))


class Program:
    """One point of the grid. Its results come after its operands."""

    def __init__(self, operands, results, place):
        self.operands, self.results, self.place, self.values = operands, list(results), place, {}

    def run(self, block, arguments):
        self.values.update(zip(block.arguments, arguments, strict=True))
        for op in (each.operation for each in block):
            given = [self.values[x] for x in op.operands]
            if op.name in ("scf.yield", "tt.return"):
                return given
            if op.name == "tt.store":
                self.store(*given)
            elif op.name == "scf.for":
                self.values.update(zip(op.results, self.loop(op, *given), strict=True))
            else:
                self.values[op.result] = self.evaluate(op, *given)
        raise AssertionError("the block has no end")

    def loop(self, op, start, end, step, *first):
        def turn(state):
            index, carried, self.results = state
            carried = self.run(op.regions[0].blocks[0], [index, *carried])
            return index + step, carried, self.results

        state = start, list(first), self.results
        _, last, self.results = jax.lax.while_loop(lambda state: state[0] < end, turn, state)
        return last

    def store(self, pointer, values, mask=True):
        number = pointer.argument - len(self.operands)
        assert number >= 0
        old = self.results[number]
        strays = (mask & ((pointer.offsets < 0) | (pointer.offsets >= old.size))).any()
        new = old.at[jnp.where(mask, pointer.offsets, old.size)].set(values, mode="drop")
        self.results[number] = jnp.where(strays, jnp.nan, new)

    def evaluate(self, op, *given):
        shape, dtype = shape_and_dtype(op.result.type)
        attributes = op.attributes

        def on_offsets(change):
            x = given[0]
            return x._replace(offsets=change(x.offsets)) if isinstance(x, Pointer) else change(x)

        match op.name:
            case name if name in ELEMENTWISE:
                return ELEMENTWISE[name](*given)
            case name if name in COMPARISONS:
                return COMPARISONS[name][attributes["predicate"].value](*given)
            case "arith.constant":
                value = attributes["value"]
                return jnp.full(shape, (value.get_splat_value() if shape else value).value, dtype)
            case "arith.extsi" | "arith.trunci" | "arith.extf" | "arith.truncf":
                return given[0].astype(dtype)
            case "arith.extui":
                return unsigned(given[0]).astype(dtype)
            case "tt.get_program_id":
                return self.place[attributes["axis"].value].astype(dtype)
            case "tt.make_range":
                return jnp.arange(attributes["start"].value, attributes["end"].value, dtype=dtype)
            case "tt.splat" | "tt.broadcast":
                return on_offsets(lambda x: jnp.broadcast_to(x, shape))
            case "tt.expand_dims":
                return jnp.expand_dims(given[0], attributes["axis"].value)
            case "tt.addptr":
                return on_offsets(lambda x: x + given[1])
            case "tt.load":
                (argument, offsets), *masking = given
                buffer = self.operands[argument]
                found = buffer.at[jnp.where(offsets < 0, buffer.size, offsets)].get(mode="fill")
                return jnp.where(masking[0], found, masking[1]) if masking else found
            case "tt.dot":
                return jnp.dot(*given[:2], preferred_element_type=jnp.float32) + given[2]
            case "tt.elementwise_inline_asm" if attributes["asm_string"].value.startswith("ex2."):
                return jnp.exp2(given[0])
            case "tt.trans":
                return given[0].T
            case "tt.reduce":
                combiner = op.regions[0].blocks[0].operations[0].operation
                return REDUCTIONS[combiner.name](given[0], attributes["axis"].value)
        raise NotImplementedError(op.name)


def launch(text, grid, results, *operands):
    context = mlir.make_ir_context()
    dialect.register_dialect(context)
    module = ir.Module.parse(text, context)
    body = module.body.operations[0].regions[0].blocks[0]

    flat = [x.ravel().view(x.dtype.name.removeprefix("u")) for x in operands]
    pointers = [Pointer(i, jnp.int64(0)) for i in range(len(operands) + len(results))]

    def at(index, written):
        program = Program(flat, written, jnp.unravel_index(index, grid))
        program.run(body, pointers)
        return program.results

    blank = [jnp.full(result.size, jnp.nan, result.dtype) for result in results]
    found = jax.lax.fori_loop(0, math.prod(grid), at, blank)
    return [x.reshape(result.shape) for x, result in zip(found, results, strict=True)]

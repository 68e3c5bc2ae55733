"""The cuda target on XLA's CPU client, with models in place of cuDNN's and Triton's calls.

It runs all of ours that a card would get. It cannot show that a card does what the models do.
"""

import functools
import json
import re

import jax
import jax.numpy as jnp
from jaxlib import _jax, xla_client
from jaxlib.mlir import ir

from gpu import triton_model
from wholeop.engine import compiler, mlir
from wholeop.engine.clients import DTYPES
from wholeop.engine.targets import choice, cuda, host

MEMORY = 80 * 2**30
joined_with = {}
"""The options of the client that this process has joined others with."""


def cudnn_attention(target, config, results, query, key, value, *rest):
    dtype, copies = query.dtype, query.shape[2] // key.shape[2]
    q, k, v = (x.astype(jnp.float32).swapaxes(1, 2) for x in (query, key, value))
    k, v = (jnp.repeat(x, copies, 1) for x in (k, v))
    scores = jnp.einsum("bhqd,bhkd->bhqk", q, k) * config["fmha_scale"]
    assert list(map(int, config["intermediate_tensor_shape"]["dimensions"])) == list(scores.shape)
    if config["mask_type"] == "CAUSAL":
        scores = jnp.where(jnp.tri(*scores.shape[2:], dtype=bool), scores, -jnp.inf)
    if window := config["sliding_window_length"]:
        scores = jnp.where(jnp.tri(*scores.shape[2:], -window, dtype=bool), -jnp.inf, scores)

    def product(spelling, a, b):
        return jnp.einsum(spelling, a.astype(dtype).astype(jnp.float32), b)

    if not target.endswith("Backward"):
        highest = scores.max(3, keepdims=True)
        weights = jnp.exp(scores - highest)
        total = weights.sum(3, keepdims=True)
        found = [product("bhqk,bhkd->bhqd", weights, v) / total, highest + jnp.log(total)]
    else:
        grad, output = (x.astype(jnp.float32).swapaxes(1, 2) for x in (rest[1], rest[-1]))
        weights = jnp.exp(scores - rest[0][..., None])
        change = weights * (grad @ v.swapaxes(2, 3) - (grad * output).sum(3, keepdims=True))
        of_heads = [
            product("bhqk,bhqd->bhkd", change, q) * config["fmha_scale"],
            product("bhqk,bhqd->bhkd", weights, grad),
        ]
        found = [product("bhqk,bhkd->bhqd", change, k) * config["fmha_scale"]]
        found += [x.reshape(len(x), -1, copies, *x.shape[2:]).sum(2) for x in of_heads]
    found.append(jnp.zeros(0))
    return [x.reshape(y.shape).astype(y.dtype) for x, y in zip(found, results, strict=True)]


def calls_in(module):
    found = []

    def note(op):
        if op.name == "stablehlo.custom_call":
            found.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(note)
    return found


def kinds(values):
    types = (value.type for value in values)
    return [jax.ShapeDtypeStruct(tuple(x.shape), DTYPES[str(x.element_type)]) for x in types]


def model_of(call):
    target, config = call.attributes["call_target_name"].value, call.attributes["backend_config"]
    if target.startswith("__cudnn$fmha"):
        settings = json.loads(config.value)["cudnn_fmha_backend_config"]
        return functools.partial(cudnn_attention, target, settings, kinds(call.results))
    assert target == "__gpu$xla.gpu.triton"
    grid = tuple(config[f"grid_{axis}"].value for axis in "xyz")
    return functools.partial(triton_model.launch, config["ir"].value, grid, kinds(call.results))


def with_models(text):
    module = mlir.parse(text)
    for number, call in enumerate(calls_in(module)):
        with jax.enable_x64(True):
            lowered = jax.jit(model_of(call), keep_unused=True).lower(*kinds(call.operands))
        named = re.sub(r"@(\w+)", rf"@model{number}_\1", lowered.as_text())
        with module.context, ir.Location.unknown(), ir.InsertionPoint(call):
            model = ir.Module.parse(named.replace("func.func public", "func.func private"))
            for function in list(model.body):
                module.body.append(function)
            callee = {"callee": ir.FlatSymbolRefAttr.get(f"model{number}_main")}
            types = [result.type for result in call.results]
            new = ir.Operation.create("func.call", types, list(call.operands), callee)
        for old, result in zip(call.results, new.results, strict=True):
            old.replace_all_uses_with(result)
        call.erase()
    return str(module)


class Simulated(cuda.Cuda):
    def memory_stats(self):
        used = sum(x.nbytes for x in self.client.live_arrays() if not x.is_deleted())
        return {"bytes_limit": MEMORY, "bytes_in_use": used}


def joined_client(_, options, runtime):
    joined_with.update(options)
    return host.client(
        host.threads(),
        distributed_client=runtime,
        node_id=options["node_id"],
        num_nodes=options["num_nodes"],
        collectives=_jax.make_gloo_tcp_collectives(runtime, hostname="127.0.0.1"),
    )


def install(cards=4, watch=lambda module, devices, replicas: None):
    """Call it before the device is used. `watch` sees each module as a card would get it."""
    executable = compiler.Compiler.executable

    def on_the_cpu(self, module, devices, replicas):
        watch(module, devices, replicas)
        has_calls = "custom_call" in module
        return executable(self, with_models(module) if has_calls else module, devices, replicas)

    compiler.Compiler.executable = on_the_cpu
    xla_client.make_c_api_client = joined_client
    choice.start = lambda *_: Simulated(xla_client.make_cpu_client(num_devices=cards))

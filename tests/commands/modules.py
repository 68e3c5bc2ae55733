"""Modules to give to the commands, and a way to run them."""

import jax
import jax.extend.backend
import numpy as np
import torch
from jaxlib import xla_client

import wholeop
from support import DEVICE


def module_of(function, *inputs):
    """The emitted text, with its arguments in the order of the inputs."""
    moved = [x.detach().to(DEVICE).requires_grad_(x.requires_grad) for x in inputs]
    first = [x.detach() | x if not x.is_floating_point() else -x.detach() for x in moved]
    return wholeop.stablehlo(first, function(*moved))


def execute(text, *inputs):
    torch.ones(1).to(DEVICE)  # Starts the engine, which gives XLA the kernels.
    client = jax.extend.backend.get_backend()
    program = client.compile_and_load(text, client.local_devices()[:1], xla_client.CompileOptions())
    with jax.enable_x64(True):
        results = program.execute([jax.device_put(x.detach().numpy()) for x in inputs])
    return [torch.from_numpy(np.array(result)) for result in results]

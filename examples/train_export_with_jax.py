"""Trains an exported step with JAX alone: python train_export_with_jax.py FOLDER [STEPS]"""

import json
import sys
from pathlib import Path

import jax
import jax.extend.backend
import numpy as np
from jax.interpreters import mlir
from jaxlib import xla_client
from jaxlib.mlir.dialects import stablehlo
from safetensors.numpy import load_file

jax.config.update("jax_enable_x64", True)  # Token ids are int64, which JAX would narrow.

folder = Path(sys.argv[1])
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 5
manifest = json.loads((folder / "manifest.json").read_text())
tensors = load_file(folder / "state.safetensors") | load_file(folder / "sample.safetensors")

with mlir.make_ir_context() as context:
    module = stablehlo.deserialize_portable_artifact(context, (folder / "step.mlirbc").read_bytes())
client = jax.extend.backend.get_backend()
device = client.local_devices()[0]
program = client.compile_and_load(str(module), [device], xla_client.CompileOptions())

inputs = [jax.device_put(tensors[entry["name"]], device) for entry in manifest["inputs"]]
for step in range(steps):
    results = program.execute(inputs)
    for entry, result in zip(manifest["results"], results, strict=True):
        if "replaces" in entry:
            inputs[entry["replaces"]] = result
        elif entry["role"] == "guards" and np.asarray(result)[::2].any():
            sys.exit("A guard failed: this batch needs another export.")
        elif entry["role"] == "output":
            print(f"step {step}: {entry['name']} {np.asarray(result)}")

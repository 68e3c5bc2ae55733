"""Other runtimes train an exported transformer from its files alone, and match eager."""

import json

import iree.compiler
import iree.runtime
import numpy as np
import pytest
import torch
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo
from safetensors.numpy import load_file
from tiny import Trainer, eager_losses
from torch import nn

import wholeop
from support import ROOT, run_python

STEPS = 4


def train(path, run):
    """Checks the first step against the sample, and gives the losses."""
    manifest = json.loads((path / "manifest.json").read_text())
    tensors = load_file(path / "state.safetensors") | load_file(path / "sample.safetensors")
    inputs, losses = [tensors[entry["name"]] for entry in manifest["inputs"]], []
    for step in range(STEPS):
        results = run(inputs)
        losses.append(results[0].item())
        for entry, result in zip(manifest["results"], results, strict=True):
            if step == 0:
                expected = tensors[f"results.{entry['name']}"]
                np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5, strict=True)
            if "replaces" in entry:
                inputs[entry["replaces"]] = result
    return losses


def test_a_process_with_jax_and_no_torch(exported):
    barred = "import sys, runpy; sys.modules['torch'] = sys.modules['wholeop'] = None; "
    script = str(ROOT / "examples/train_export_with_jax.py")
    result = run_python("-c", barred + f"runpy.run_path({script!r})", exported, STEPS)
    assert result.returncode == 0, result.stderr
    losses = [float(line.split()[-1]) for line in result.stdout.splitlines()]
    assert losses == pytest.approx(eager_losses(STEPS), abs=1e-5)


def test_the_reference_interpreter(exported):
    with mlir.make_ir_context() as context, ir.Location.unknown():
        module = stablehlo.deserialize_portable_artifact(
            context, (exported / "step.mlirbc").read_bytes()
        )

        def run(inputs):
            results = stablehlo.eval_module(module, [ir.DenseElementsAttr.get(x) for x in inputs])
            return [np.array(result).reshape(result.type.shape) for result in results]

        assert train(exported, run) == pytest.approx(eager_losses(STEPS), abs=1e-5)


def on_iree(path):
    program = iree.compiler.compile_file(
        str(path / "step.mlirbc"),
        input_type="stablehlo",
        target_backends=["llvm-cpu"],
        extra_args=["--iree-llvmcpu-target-cpu=generic"],
    )
    main = iree.runtime.load_vm_flatbuffer(program, driver="local-sync").main
    return lambda inputs: [result.to_host().copy() for result in main(*inputs)]


def test_iree(exported):
    assert train(exported, on_iree(exported)) == pytest.approx(eager_losses(STEPS), abs=1e-5)


def test_iree_in_bfloat16(tmp_path):
    trainer = Trainer()
    trainer.model.bfloat16()
    settings = {"model": trainer.model, "optimizer": trainer.optimizer}
    wholeop.export(trainer.step, trainer.batch(), tmp_path, **settings)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    tensors = load_file(tmp_path / "state.safetensors") | load_file(tmp_path / "sample.safetensors")
    run, inputs = on_iree(tmp_path), [tensors[entry["name"]] for entry in manifest["inputs"]]
    for _ in range(STEPS):
        results = run(inputs)
        assert results[0].item() == pytest.approx(trainer.step(*trainer.batch()).item(), rel=2**-7)
        for entry, result in zip(manifest["results"], results, strict=True):
            if "replaces" in entry:
                inputs[entry["replaces"]] = result


def test_iree_with_dropout_and_many_parameters(tmp_path):
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(20)), nn.Dropout(0.3), nn.Dropout(0.2))
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-4)

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    x = torch.randn(4, 3)
    wholeop.export(step, x, tmp_path, model=model, optimizer=optimizer)
    loaded = wholeop.load(tmp_path)
    expected = [loaded(x).item() for _ in range(STEPS)]
    assert train(tmp_path, on_iree(tmp_path)) == pytest.approx(expected, abs=1e-5)

"""Composites as earlier releases stored them get today's signatures, and their kernels."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import wholeop
from wholeop._catalogue import signatures
from wholeop._catalogue.selecting import CATALOGUE
from wholeop._export import folder

FORMATS = Path(__file__).with_name("formats")
# The release of format 1 wrote this, from a step with each tidied composite that has a kernel.
LAYERS = FORMATS / "1-layers"


def run(path):
    step, sample = wholeop.load(path), load_file(path / "sample.safetensors")
    wholeop.reset_metrics()
    arguments = (x["name"] for x in step.manifest["inputs"] if x["role"] == "argument")
    results = {"loss": step(*(sample[name] for name in arguments))} | step.state_dict()
    torch.testing.assert_close(
        {f"results.{name}": x for name, x in results.items() if f"results.{name}" in sample},
        {
            name: x
            for name, x in sample.items()
            if name.startswith("results.") and name != "results.guards"
        },
    )
    return wholeop.metrics()


@pytest.mark.parametrize("path", [FORMATS / "1", LAYERS])
def test_each_composite_that_has_a_kernel_gets_it(path):
    metrics = run(path)
    have_kernels = {entry["name"] for entry in signatures.entries() if entry["kernels"]}
    expected = (metrics.composites.keys() & have_kernels) - {"addmm"}  # XLA takes so small a one.
    assert len(expected) >= (15 if path == LAYERS else 5)
    assert {name: metrics.kernels[name] for name in expected} == {
        name: metrics.composites[name] for name in expected
    }


def test_upgraded_composites_have_todays_signatures():
    module = folder.open_folder(LAYERS).programs[0].module.parsed
    module.upgrade()
    for name, version, operands, _, attributes in module.composites():
        if (bare := name.removeprefix("composite.")) != name:
            listed, declared, _ = signatures.parts(bare)
            assert version in CATALOGUE[bare]["versions"]
            assert attributes.keys() - {"operand_names", "result_names"} <= set(declared)
            names = signatures.operand_names(bare, attributes, len(operands))
            assert len(names) == len(operands)
            assert {x.partition(".")[0] for x in names} <= {x.rstrip("?[]") for x in listed}


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        (None, {"dim": -1, "half_to_float": False}),
        (1, {"dim": -1, "half_to_float": False}),
        (2, {"dim": 1}),
    ],
)
def test_a_users_kernel_gets_the_version_that_it_names(version, expected):
    seen = []
    with wholeop.kernel("composite.softmax", version=version)(
        lambda x, **attributes: seen.append(attributes) or x.softmax(attributes["dim"])
    ):
        run(LAYERS)
    assert seen == [expected]

"""wholeop check finds the op that a backend gets wrong."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholeop
from support import ROOT
from wholeop._bringup import backends
from wholeop._io import stablehlo_files
from wholeop.cli import main


def in_function(name, old, new):
    """Changes the first `old` in each decomposition of a composite."""
    pattern = rf"(private @{re.escape(name)}\.impl\w*\((?:(?!func\.func).)*?){re.escape(old)}"
    return lambda text: re.sub(pattern, rf"\g<1>{new}", text, flags=re.DOTALL)


def refusing(word):
    def change(text):
        if word in text:
            raise backends.BackendError(f"there is no lowering for {word}")
        return text

    return change


@pytest.fixture
def check(monkeypatch, tmp_path, capsys):
    """Runs the command on XLA with a change to each module, and gives what it says."""

    def run(path, change):
        def backend(module, inputs):
            changed = stablehlo_files.read(change(module.text()).encode(), "a changed module")
            return backends.xla(changed, inputs)

        monkeypatch.setattr(backends, "Command", lambda *_: backend)
        with pytest.raises(SystemExit, match=r"^1$"):
            main(["check", str(path), "--command", "changed", "-o", str(tmp_path / "found")])
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("change", "said"),
    [
        # A slip that Adam hides from the weights, in an op that is there twice.
        (
            in_function("composite.gelu_backward", "5.000000e-01", "5.010000e-01"),
            r"composite\.gelu_backward is the first.*conftest\.py:\d+, as backward/5/gelu_backward"
            r".*the result grad_input is off by.*gelu_backward_1\.mlir reproduces it"
            r".*wrong too: 1, of composite\.gelu_backward\.",
        ),
        # All that follows is off, and nothing else is blamed.
        (
            in_function("composite.layer_norm", "stablehlo.rsqrt", "stablehlo.sqrt"),
            r"composite\.layer_norm is the first.*forward/3/layer_norm.*reproduces it\.\n$",
        ),
        (
            lambda text: text.replace("stablehlo.tanh", "stablehlo.sine"),
            r"stablehlo\.tanh is the first.*stablehlo_tanh_1\.mlir reproduces it",
        ),
        (
            refusing("stablehlo.scatter"),
            r"composite\.embedding_backward is the first.*fails: there is no lowering for",
        ),
        (refusing("tf.aliasing_output"), "wrong as a whole.*no lowering for tf.aliasing_output"),
    ],
)
@pytest.mark.in_turns
def test_a_planted_fault(network, check, change, said):
    assert re.search(said, check(network, change), re.DOTALL)


def small_step(path, dtype=torch.float32, autocast=False):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.GELU("tanh"), nn.RMSNorm(8)).to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    def step(x):
        with torch.autocast("cpu", enabled=autocast):
            y = model(x)
        (y * torch.arange(8, device=y.device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    wholeop.export(step, torch.randn(16, 8, dtype=dtype), path, model=model, optimizer=optimizer)
    return path


def returning(function, value):
    """Makes a value the first result of the function."""
    pattern = rf"(@{function}\((?:(?!func\.func).)*?\n    return )%[\w#]+"
    return lambda text: re.sub(pattern, rf"\g<1>{value}", text, flags=re.DOTALL)


@pytest.mark.parametrize(
    ("settings", "change", "said"),
    [
        # Fresh state is 0, and a fresh weight is 1.
        ({}, in_function("composite.adamw", "multiply %arg3", "divide %arg3"), "composite.adamw"),
        (
            {},
            lambda text: re.sub(
                r"(@composite\.rms_norm\.impl\(.*?broadcast_in_dim %arg1.*?)multiply",
                r"\1divide",
                text,
                count=1,
                flags=re.DOTALL,
            ),
            "composite.rms_norm is",
        ),
        # GELU has a tanh too, and comes later.
        ({}, lambda text: text.replace("stablehlo.tanh", "stablehlo.sine"), "stablehlo.tanh is"),
        (
            {},
            lambda text: text.replace("iota dim = 0 :", "constant dense<1> :"),
            "stablehlo.iota is",
        ),
        ({"dtype": torch.bfloat16}, returning(r"composite\.adamw\.impl\w*", "%arg0"), "adamw is"),
        (
            {"autocast": True},
            lambda text: returning("main", "%arg1")(text) if "aliasing" in text else text,
            "as a whole.*0.weight is off by a length",
        ),
    ],
)
@pytest.mark.in_turns
def test_a_fault_that_is_easy_to_miss(check, tmp_path, settings, change, said):
    assert re.search(said, check(small_step(tmp_path / "export", **settings), change), re.DOTALL)


def test_xla_passes_where_eager_has_other_habits(tmp_path):
    """Its float16 optimizer overflows, it picks any of equal elements, and complex128 is stored."""
    main(["check", str(small_step(tmp_path / "half", torch.float16))])
    step = lambda x: (*x.relu().kthvalue(2), torch.fft.rfft(x.double()).abs())  # noqa: E731
    wholeop.export(step, torch.randn(4, 8), tmp_path / "ties")
    main(["vectors", str(tmp_path / "ties"), "-o", str(tmp_path / "vectors")])
    main(["check", str(tmp_path / "vectors")])


def test_an_op_that_is_wrong_only_beside_others(tmp_path, check):
    wholeop.export(lambda x: F.silu(x.cos()), torch.randn(4), tmp_path / "export")
    change = lambda text: text.replace("logistic", "tanh") if "cosine" in text else text  # noqa: E731
    said = check(tmp_path / "export", change)
    assert "composite.silu is the first" in said
    assert "silu_1.mlir has it alone, where it is right" in said


def test_a_fault_in_a_composite_of_the_backends_own(export_network, check, tmp_path):
    change = in_function("tenstorrent.gelu", "stablehlo.add", "stablehlo.subtract")
    said = check(export_network(profile="tenstorrent"), change)
    assert "composite.gelu is the first" in said
    assert '"tenstorrent.gelu"' in (tmp_path / "found/gelu_1.mlir").read_text()


def test_a_right_backend_passes_an_export_of_the_first_format(capsys):
    main(["check", str(ROOT / "tests/export/formats/1")])
    assert re.fullmatch(
        r"step: its results and its \d+ composites agree\.\n", capsys.readouterr().out
    )


PLUGIN = """
import os
from jax._src import xla_bridge
from jaxlib import xla_client

class Client:
    def __init__(self):
        self.real = xla_client.make_cpu_client()

    def __getattr__(self, name):
        return getattr(self.real, name)

    def compile_and_load(self, text, *placement):
        if "stablehlo.cosine" in text:
            os._exit(9)
        text = text.replace("stablehlo.logistic", "stablehlo.tanh")
        return self.real.compile_and_load(text, *placement)

def initialize():
    xla_bridge.register_backend_factory("acme", Client)
"""


def test_a_plugin_that_is_wrong_and_then_crashes(tmp_path, monkeypatch, capsys):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins/acme.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    main(["vectors", "--ops", "relu,swiglu,-swiglu_backward", "-o", str(tmp_path / "vectors")])
    last = sorted((tmp_path / "vectors").glob("swiglu_*.mlir"))[-1]
    last.write_text(last.read_text().replace("stablehlo.logistic", "stablehlo.cosine"))
    with pytest.raises(SystemExit, match=r"^1$"):
        main(["check", "--plugin", "acme", str(tmp_path / "vectors")])
    said = capsys.readouterr().out
    assert "swiglu_1: composite.swiglu fails.\n  the result output is off by" in said
    assert (
        f"{last.stem}: composite.swiglu fails.\n  the backend fails: its process ended with 9"
        in said
    )
    assert "relu" not in said


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("sh -c 'echo no such op >&2; exit 3'", "it exited with 3:\n  no such op"),
        ("true", "it left no results that can be read"),
        ("sh -c 'sleep 60 & wait'", "it took more than 0.3 s"),
        ('sh -c \'cp "$1" "$2"\'', "the result output is off by"),
    ],
)
def test_a_command_that_misbehaves(tmp_path, capsys, command, said):
    wholeop.export(torch.nn.ReLU(), -torch.ones(3), tmp_path / "an export")
    with pytest.raises(SystemExit, match=r"^1$"):
        main(
            [
                "check",
                str(tmp_path / "an export"),
                "--command",
                command,
                "--timeout",
                "0.3",
                "-o",
                str(tmp_path / "found"),
            ]
        )
    assert said in capsys.readouterr().out


def test_what_cannot_be_checked(network, tmp_path):
    with pytest.raises(SystemExit, match="cannot start the command 'no-such-program'"):
        main(["check", str(network), "--command", "no-such-program"])
    wholeop.export(torch.nn.ReLU(), torch.ones(3, device="meta"), tmp_path)
    with pytest.raises(SystemExit, match="from the meta device, and so has no sample"):
        main(["check", str(tmp_path)])

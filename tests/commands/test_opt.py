"""wholeop opt."""

import random
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from modules import execute, module_of

from support import composites, sample
from wholeop import _native
from wholeop.engine import mlir

FOREIGN = r"""// A comment, with loc( in it.
#place = loc("model.py":3:1)
!pair = tuple<tensor<f32>, tensor<2xi4>>
module @theirs attributes {acme.flag, mhlo.num_partitions = 1 : i32} {
  "acme.global"() <{sym_name = "table", uses = @shared}> : () -> ()
  func.func private @external(tensor<?xf32>) -> !stablehlo.token
  func.func @forward(%x: tensor<?xf32> {acme.name = "x\22"} loc("x"), %p: !pair) -> (tensor<?xf32> {acme.out}) {
    %0 = stablehlo.composite "odml.twice" %x {composite_attributes = {rate = 0.5 : f32, sizes = dense<[1, 2]> : tensor<2xi64>}, decomposition = @shared} : (tensor<?xf32>) -> tensor<?xf32> loc(#place)
    %1:2 = "acme.unknown"(%0) <{mode = #acme.mode<"}>">}> ({
    ^bb0(%y: tensor<?xf32>):
      %2 = stablehlo.composite "odml.nested" %0 {decomposition = @"with space", version = 2 : i32} : (tensor<?xf32>) -> tensor<?xf32>
      "acme.yield"(%2) {last} : (tensor<?xf32>) -> ()
    }, {}) {nan = 0x7FC00000 : f32, list = [1, 2.5, "a", f32, unit]} : (tensor<?xf32>) -> (tensor<?xf32>, index)
    %dead = stablehlo.constant dense<1.0> : tensor<2xf8E4M3FN>
    %token = call @external(%1#0) : (tensor<?xf32>) -> !stablehlo.token
    return %1#0 : tensor<?xf32>
  }
  func.func private @shared(%x: tensor<?xf32>) -> tensor<?xf32> {
    %0 = stablehlo.add %x, %x : tensor<?xf32>
    return %0 : tensor<?xf32>
  }
  func.func private @"with space"(%x: tensor<?xf32>) -> tensor<?xf32> {
    %0 = stablehlo.composite "odml.twice" %x {decomposition = @shared} : (tensor<?xf32>) -> tensor<?xf32>
    return %0 : tensor<?xf32>
  }
  func.func private @never_called() { return }
}
"""  # noqa: E501

# Users keep what --kernels writes, so a kernel must run without any attribute that it gains.
STORED_CALL = """
func.func @main(%bias: tensor<24xf32>, %x: tensor<20x32xf32>, %w: tensor<32x24xf32>)
    -> tensor<20x24xf32> {
  %0 = stablehlo.custom_call @wholeop_addmm(%bias, %x, %w) {api_version = 4 : i32,
    backend_config = {kernel = "addmm", activation = 0 : i64, alpha = 1.0 : f64, beta = 1.0 : f64,
      sizes = array<i64: 1, 20, 32, 24>, result_product = 0 : i64,
      operand_bias = array<i64: 0, 0>, bias_strides = array<i64: 1, 0, 1>,
      operand_left = array<i64: 1, 0>, left_strides = array<i64: 1, 32, 1>,
      operand_right = array<i64: 2, 0>, right_strides = array<i64: 1, 24, 1>}}
    : (tensor<24xf32>, tensor<20x32xf32>, tensor<32x24xf32>) -> tensor<20x24xf32>
  return %0 : tensor<20x24xf32>
}
"""


def layer(x, weight):
    y = F.layer_norm(F.gelu(x @ weight) + x, (4,), eps=0.1)
    return y, *torch.autograd.grad(y.sin().sum(), [x, weight])


@pytest.fixture
def inputs():
    return sample(3, 4).requires_grad_(), sample(4, 4).requires_grad_()


def names(text):
    return re.findall(r'stablehlo\.composite "([^"]+)"', text)


def test_what_it_does_not_know_is_untouched(opt):
    expected = mlir.to_text(FOREIGN, generic=False, locations=True)
    assert opt(FOREIGN) == expected
    assert opt(FOREIGN, "--kernels", "1", "--decompose", "gelu") == expected


def test_foreign_composites_are_decomposed_wherever_they_are(opt):
    assert names(opt(FOREIGN, "--decompose", "odml.twice")) == ["odml.nested"]
    text = opt(FOREIGN, "--decompose", "odml.*")
    assert not names(text)
    assert "with space" not in text
    for kept in (
        "@shared(",
        "@never_called",
        "f8E4M3FN",
        "call @external",
        '"acme.yield"',
        "acme.out",
    ):
        assert kept in text
    (place,) = re.findall(r'(#\w+) = loc\("model.py":3:1\)', text)
    assert f"stablehlo.add %arg0, %arg0 : tensor<?xf32> loc({place})" in text


@pytest.mark.parametrize(
    ("flags", "left", "calls"),
    [
        (["--decompose", "gelu"], {"layer_norm", "layer_norm_backward"}, 0),
        (["--decompose", "-gelu"], {"gelu", "gelu_backward"}, 0),
        (["--kernels", "*_norm"], {"gelu", "gelu_backward"}, 2),
        (["--decompose", "layer_norm", "--kernels", "1"], set(), 2),
    ],
)
def test_our_own_module_keeps_its_values(opt, inputs, flags, left, calls):
    text = opt(module_of(layer, *inputs), *flags)
    assert set(composites(text)) == left
    assert text.count("stablehlo.custom_call @wholeop_") == calls
    assert ".impl" in text or not left
    torch.testing.assert_close(execute(text, *inputs)[2:], list(layer(*inputs)))


def test_a_stored_call_of_a_kernel_still_runs():
    operands = sample(24), sample(20, 32), sample(32, 24)
    torch.testing.assert_close(execute(STORED_CALL, *operands), [torch.addmm(*operands)])


def test_a_module_from_jax_with_a_kernel_in_a_loop(opt):
    gelu = jax.lax.composite(lambda x, approximate: jax.nn.gelu(x), "composite.gelu", version=1)
    other = jax.lax.composite(jnp.sin, "acme.sine")

    def function(x):
        return jax.lax.fori_loop(0, 3, lambda _, y: other(gelu(y + x, approximate="tanh")), x)

    x = sample(5)
    source = jax.jit(function).lower(x.numpy()).as_text(debug_info=True)
    text = opt(source, "--kernels", "gelu", "--decompose", "acme.sine")
    assert (names(text), text.count("custom_call @wholeop_gelu")) == ([], 1)
    assert Path(__file__).name in text
    torch.testing.assert_close(execute(text, x)[0], torch.tensor(function(x.numpy()).tolist()))


def test_a_composite_that_only_has_the_name_of_ours_gets_no_kernel(opt, inputs):
    source = module_of(layer, *inputs).replace('approximate = "none"', "approximate = 3")
    assert "gelu" in composites(opt(source, "--kernels", "gelu"))


def test_artifacts_in_and_out(command, opt, inputs, tmp_path):
    source = module_of(layer, *inputs)
    opt(source, "-o", tmp_path / "new.mlirbc")
    command("opt", tmp_path / "new.mlirbc", "--target-version", "0.19.0", "-o", tmp_path / "old")
    assert b"StableHLO_v0.19.0" in (tmp_path / "old").read_bytes()[:32]
    text = command("opt", tmp_path / "old")
    assert mlir.pretty(text) == source


@pytest.mark.parametrize(
    ("before", "op", "version"),
    [
        ("", "stablehlo.sine %x", "0.19.0"),
        ("", "stablehlo.tan %x", "1.4.0"),
        ('sdy.mesh @m = <["x"=2]>', 'sdy.sharding_constraint %x <@m, [{"x"}]>', "1.11.0"),
    ],
)
def test_an_artifact_has_the_oldest_version_that_holds_it(
    command, opt, tmp_path, before, op, version
):
    source = f"""{before}
    func.func @main(%x: tensor<4xf32> {{tf.aliasing_output = 0 : i32}}) -> tensor<4xf32> {{
      %y = {op} : tensor<4xf32>
      return %y : tensor<4xf32>
    }}"""
    opt(source, "-o", tmp_path / "out.mlirbc")
    assert f"StableHLO_v{version}".encode() in (tmp_path / "out.mlirbc").read_bytes()[:32]
    assert mlir.pretty(command("opt", tmp_path / "out.mlirbc")) == opt(source)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_marks_and_line_ends(opt, encoding):
    assert opt(FOREIGN.replace("\n", "\r\n").encode(encoding)) == opt(FOREIGN)


def test_a_string_keeps_bytes_that_are_not_utf8(opt):
    assert '"caf\\E9"' in opt(b'// \xe9\nmodule attributes {a.b = "caf\xe9"} {}')


def test_stdin_and_stdout():
    arguments = [sys.executable, "-m", "wholeop", "opt", "-", "--decompose", "1"]
    result = subprocess.run(arguments, input=FOREIGN, capture_output=True, text=True, check=True)
    assert "stablehlo.add" in result.stdout
    assert (names(result.stdout), result.stderr) == ([], "")


def chain(depth, calls):
    """Each decomposition calls the next."""
    kind = "tensor<f32>"
    functions = []
    for level in range(depth + 1):
        count = calls if level < depth else 0
        ops = "".join(
            f'%{i + 1} = stablehlo.composite "a.b" %{i} {{decomposition = @f{level + 1}}} '
            f": ({kind}) -> {kind}\n"
            for i in range(count)
        )
        functions.append(
            f"func.func @f{level}(%0: {kind}) -> {kind} {{\n{ops}return %{count} : {kind}\n}}"
        )
    return "\n".join(functions)


def with_attribute(value):
    return f"module attributes {{a.b = {value}}} {{}}"


DOUBLING = "#a0 = [1]\n" + "".join(f"#a{i + 1} = [#a{i}, #a{i}]\n" for i in range(60))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            FOREIGN.replace("stablehlo.add %x, %x", "stablehlo.add %x, %z"),
            ":19: use of undeclared SSA",
        ),
        (
            FOREIGN.replace(
                "= @shared} : (tensor<?xf32>) -> tensor<?xf32> loc",
                "= @gone} : (tensor<?xf32>) -> tensor<?xf32> loc",
            ),
            ":8: .*'gone' does not reference",
        ),
        (FOREIGN[:600], r":\d+: expected"),
        ("// Nothing.\n", ": it is empty"),
        (b"\x89PNG\0\0", ": it is neither MLIR text nor"),
        (
            mlir.to_artifact(chain(1, 1), "1.0.0", locations=False)[:90],
            ": .*(bytecode|section|read)",
        ),
        (with_attribute("[" * 100_000), ":1: it is nested more than 128 deep"),
        (DOUBLING + with_attribute("#a60"), r":\d+: its aliases stand for more than"),
        (with_attribute("9" * 50_000), ":1: a number has more than 400 digits"),
        ("func.func @f() { return %b#4000000000 : i1 }", ":1: an op has more than a million"),
        (with_attribute(f"affine_map<(d0) -> ({'-' * 500_000}d0)>"), ": it is damaged"),
        ('loc("' + '\\"' * 100_000, ":1: custom op 'loc' is unknown"),
        (chain(70, 1), ": composites are nested more than 64 deep"),
        (chain(40, 2), ": with its composites inlined it would be larger"),
        (chain(2, 1).replace("= @f2", "= @f0"), ': the decomposition "f0" needs itself'),
    ],
    ids=range(15),
)
def test_bad_input_gets_file_line_and_cause(opt, source, message, tmp_path):
    (tmp_path / "out.mlir").write_text("kept")
    with pytest.raises(SystemExit, match=r"in\.mlir" + message):
        opt(source, "-o", tmp_path / "out.mlir")
    assert (tmp_path / "out.mlir").read_text() == "kept"


def test_bad_arguments(command, opt, tmp_path):
    with pytest.raises(SystemExit, match=r"missing\.mlir: No such file"):
        command("opt", tmp_path / "missing.mlir")
    with pytest.raises(SystemExit, match=r"Did you mean 'odml\.twice'"):
        opt(FOREIGN, "--decompose", "odml.twise")
    with pytest.raises(SystemExit, match="the first with composites"):
        opt(FOREIGN, "--target-version", "0.9.0")


def survives(text):
    """What the fuzzer asks: a refusal, or a module that prints as text which reads the same."""
    try:
        module = _native.Module(text)
    except _native.BadModule:
        return False
    printed = module.text()
    assert _native.Module(printed).text() == printed
    module.decompose(module.bare_names())
    return True


def test_the_fuzzers_findings():
    files = sorted((Path(__file__).parents[1] / "fuzz/findings").iterdir())
    assert files
    for file in files:
        survives(file.read_text(errors="replace"))


def test_the_parser_survives_damage():
    text, chance = mlir.to_text(FOREIGN, generic=True, locations=True), random.Random(0)
    outcomes = set()
    for _ in range(2000):
        start = chance.randrange(len(text))
        patch = chance.choice(["", '"', "%0", "(", "}", "<", ">", ",", "^", "\\", "@", "0"])
        outcomes.add(survives(text[:start] + patch + text[start + chance.randrange(4) :]))
    assert outcomes == {True, False}

"""What a user's profile reports, folds into attributes, names as products and forbids."""

import json
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from modules import execute, module_of

import wholeop
from support import sample
from wholeop import cli, profiles
from wholeop._io import stablehlo_files


@pytest.fixture
def profile(tmp_path):
    def write(text):
        (tmp_path / "chip.toml").write_text(text)
        return tmp_path / "chip.toml"

    return write


@pytest.fixture
def apply(profile):
    """Gives the new text and the report."""

    def run(source, rules):
        module = stablehlo_files.read(source.encode(), "in.mlir")
        report = profiles.load(profile(rules)).apply(module)
        return module.text(), report

    return run


REPORTED = """
keep = ["silu", "acme.*"]
rule = [
  { from = "gelu", to = "chip.fast", when = { approximate = "tanh" } },
  { from = "gelu", to = "chip.wide", when = { "shape.self[-1]" = [32, 64] } },
  { from = "hardswish", to = "chip.hard" },
  { from = "layer_norm", to = "chip.plain", operands = ["input"] },
  { from = "softmax", to = "chip.softmax", when = { dim_from_end = -1 } },
  { from = "topk", to = "chip.top", results = ["values"] },
]
"""
REPORT = """\
Profile chip:
  rule 1, gelu -> chip.fast: fired for 2 uses
    not for 1 use: approximate is "none", not "tanh"
  rule 2, gelu -> chip.wide: did not fire
    not for 2 uses: rule 1 came first
    not for 1 use: shape.self[-1] is 4, not 32 or 64
  rule 3, hardswish -> chip.hard: did not fire: the module has no hardswish
  rule 4, layer_norm -> chip.plain: did not fire
    not for 1 use: it has the operand weight, which `operands` omits
  rule 5, softmax -> chip.softmax: fired for 1 use
  rule 6, topk -> chip.top: fired for 1 use
    small ops still compute indices
  keep acme.*: the module has none
  kept: silu (1)
  decomposed: chlo.erf (1), gelu (1), layer_norm (1)
"""


def test_the_report(apply, profile, tmp_path, capfd):
    def function(x, weight):
        x = F.gelu(F.gelu(F.gelu(x, approximate="tanh"), approximate="tanh"))
        return F.silu(F.layer_norm(x, [4], weight)).softmax(1).topk(2)

    source = module_of(function, sample(3, 4), sample(4))
    (tmp_path / "in.mlir").write_text(source)
    capfd.readouterr()
    cli.main(["opt", str(tmp_path / "in.mlir"), "--profile", str(profile(REPORTED))])
    printed = capfd.readouterr()
    assert printed.err == REPORT
    assert '"composite.silu"' in printed.out

    data = json.loads(json.dumps(apply(source, REPORTED)[1].as_json()))
    assert [each["fired"] for each in data["rules"]] == [2, 0, 0, 0, 1, 1]
    assert data["rules"][0]["declined"] == [
        {"reason": 'approximate is "none", not "tanh"', "count": 1}
    ]
    assert data["kept"] == {"composite.silu": 1}
    assert data["decomposed"]["composite.layer_norm"] == 1


def test_a_module_of_an_earlier_release(apply):
    source = module_of(lambda x: x.softmax(1), sample(3, 4))
    old = source.replace("dim = 1 : i64", "dim = -1 : i64, half_to_float = false")
    old = old.replace("version = 2", "version = 1")
    assert old.count("half_to_float") == old.count("version = 1") == 1
    text, _ = apply(old, "rule = [{ from = 'softmax', to = 'chip.softmax', when.dim = 1 }]")
    assert '"chip.softmax"' in text


def scaled(*factors, kind="f32"):
    """Multiplies its argument by each factor in turn. One is its lines, which end in `%f`."""
    lines = []
    for i, factor in enumerate(factors):
        lines += [line.replace("%f", f"%f{i}").replace("%c", f"%c{i}") for line in factor]
        lines.append(
            f'%x{i + 1} = stablehlo.composite "acme.scale" %x{i}, %f{i} '
            "{decomposition = @scale} : (T, T) -> T"
        )
    body = "\n".join(lines)
    return f"""
    func.func @main(%x0: T) -> T {{
      {body}
      return %x{len(factors)} : T
    }}
    func.func private @scale(%x: T, %y: T) -> T {{
      %0 = stablehlo.multiply %x, %y : T
      return %0 : T
    }}""".replace("T", f"tensor<2x2x{kind}>")


def constant(literal):
    return [f"%f = stablehlo.constant dense<{literal}> : T"]


FOLDING = "rule = [{ from = 'acme.scale', to = 'chip.scale', attributes.by.from = '1' }]"


def test_constant_operands_become_attributes(apply):
    rounded = [
        "%c = stablehlo.constant dense<2.75> : tensor<f32>",
        "%c_whole = stablehlo.convert %c : (tensor<f32>) -> tensor<i32>",
        "%c_back = stablehlo.convert %c_whole : (tensor<i32>) -> tensor<f32>",
        "%f = stablehlo.broadcast_in_dim %c_back, dims = [] : (tensor<f32>) -> T",
    ]
    column = [
        "%c = stablehlo.constant dense<[1.0, 3.0]> : tensor<2xf32>",
        "%f = stablehlo.broadcast_in_dim %c, dims = [0] : (tensor<2xf32>) -> T",
    ]
    computed = ["%f = stablehlo.abs %x0 : T"]
    source = scaled(constant(0.5), constant(-4.0), constant(0.5), rounded, column, computed)
    text, report = apply(source, FOLDING)
    found = stablehlo_files.read(text.encode(), "out").parsed.composites()
    assert [each[4]["by"] for each in found] == [0.5, -4, 0.5, 2, [[1, 1], [3, 3]]]
    assert all(len(each[2]) == 1 for each in found)
    assert "not for 1 use: the operand 1 is not a constant" in str(report)
    assert "constant" not in text[: text.index("func.func private")]
    assert text.count("func.func private") == 4
    x = sample(2, 2)
    torch.testing.assert_close(execute(text, x), execute(source, x), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "literal", "wanted"),
    [
        ("f32", "0.9", "0.9"),
        ("bf16", "0.9", "[0.5, 0.9]"),
        ("f16", "0xFC00", "-inf"),
        ("ui32", "4294967295", "4294967295"),
        ("i1", "true", "true"),
        ("f32", '"0x0000803F000000400000404000008040"', "[[1, 2], [3, 4]]"),
        ("i32", "[[1, 2], [3, 4]]", "[[1, 2], [3, 4]]"),
    ],
)
def test_a_condition_on_a_constant(apply, kind, literal, wanted):
    rules = f"rule = [{{ from = 'acme.scale', to = 'a.b', when.1 = {wanted}, constants = ['1'] }}]"
    other = {"i1": "false", "ui32": "1", "i32": "1"}.get(kind, "1.0")
    _, report = apply(scaled(constant(literal), constant(other), kind=kind), rules)
    assert (report.rules[0].fired, report.decomposed) == (1, {"acme.scale": 1})


def test_products(apply):
    def function(x, weight, bias, batch):
        return x @ weight.T, F.linear(x, weight, bias), batch @ batch.mT

    inputs = [sample(2, 3), sample(4, 3), sample(4), sample(2, 4, 3)]
    source = module_of(function, *inputs)
    rules = """
    [[rule]]
    from = "mm"
    to = "chip.matmul"
    when = { rank.self = %d }
    operands = ["mat2", "self"]
    attributes.depth = { from = "shape.self[-1]" }
    """
    text, report = apply(source, rules % 2)
    found = stablehlo_files.read(text.encode(), "out").parsed.composites()
    assert [(each[0], each[2][0][0], each[4]) for each in found] == [
        ("chip.matmul", [3, 4], {"depth": 3})
    ] * 2
    assert report.rules[0].declined == {"rank.self is 3, not 2": 1}
    assert report.decomposed == {"composite.addmm": 1}
    torch.testing.assert_close(execute(text, *inputs)[4:], list(function(*inputs)))
    assert apply(source, rules % 4)[0] == apply(source, "")[0]


def test_a_forbidden_op_or_type_names_its_source(profile, tmp_path):
    def function(x):
        return F.gelu(x, approximate="tanh").double().sum()

    limits = "forbidden_ops = ['tanh', 'stablehlo.reduce']\nforbidden_types = ['f64']\n"
    with pytest.raises(ValueError, match="what the profile chip forbids") as error:
        wholeop.export(function, sample(3), tmp_path / "out", profile=profile(limits))
    reduce, tanh, wide = str(error.value).splitlines()[1:]
    line = f"{Path(__file__).name}:{function.__code__.co_firstlineno + 1}"
    assert "the op stablehlo.tanh, from the decomposition of composite.gelu" in tanh
    assert "a rule or a `keep`" in tanh
    assert "the op stablehlo.reduce, at " in reduce
    assert "the type f64, at " in wide
    assert all(line in each for each in (reduce, tanh, wide))
    assert not (tmp_path / "out").exists()


def test_what_is_forbidden_may_be_in_a_decomposition_that_the_consumer_replaces(apply):
    source = module_of(lambda x: F.gelu(x, approximate="tanh"), sample(3))
    assert "stablehlo.tanh" in apply(source, "forbidden_ops = ['tanh']\nkeep = ['gelu']")[0]
    with pytest.raises(ValueError, match="the type f32, in an argument"):
        apply(source, "forbidden_types = ['f32']\nkeep = ['gelu']")


def test_a_decompositions_loop_is_unrolled(apply):
    def function(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    x = sample(1, 1, 1100, 2)
    source = module_of(function, x)
    assert "stablehlo.while" in source
    text, _ = apply(source, "forbidden_ops = ['while']")
    assert "stablehlo.while" not in text
    torch.testing.assert_close(execute(text, x)[1], function(x))


LOOPS = """
func.func @main(%x: T) -> T {
  %one = stablehlo.constant dense<1> : T
  %step = stablehlo.constant dense<STEP> : T
  %end = stablehlo.constant dense<END> : T
  %outer:2 = stablehlo.while(%i = %one, %a = %x) : T, T cond {
    %go = stablehlo.compare LT, %i, %end : (T, T) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %inner:2 = stablehlo.while(%b = %a, %j = %one) : T, T cond {
      %go = stablehlo.compare LT, %j, %end : (T, T) -> tensor<i1>
      stablehlo.return %go : tensor<i1>
    } do {
      %product = stablehlo.multiply %i, %j : T
      %sum = stablehlo.add %b, %product : T
      %next = stablehlo.add %j, %one : T
      stablehlo.return %sum, %next : T, T
    }
    %next = stablehlo.add %i, %step : T
    stablehlo.return %next, %inner#0 : T, T
  }
  %both = stablehlo.add %outer#0, %outer#1 : T
  return %both : T
}"""


def loops(step, end):
    text = LOOPS.replace("STEP", str(step)).replace("END", str(end))
    return re.sub(r"\bT\b", "tensor<i32>", text)


@pytest.mark.parametrize(("step", "end", "expected"), [(2, 6, 7 + 9 * 15), (1, 0, 1)])
def test_nested_loops_are_unrolled(apply, step, end, expected):
    text, _ = apply(loops(step, end), "forbidden_ops = ['while']")
    assert execute(text, torch.tensor(0, dtype=torch.int32))[0] == expected


@pytest.mark.parametrize(("step", "end"), [(0, 3), (1, 10**6)])
def test_a_loop_that_is_too_long_to_unroll(apply, step, end):
    with pytest.raises(ValueError, match=r"the op stablehlo\.while"):
        apply(loops(step, end), "forbidden_ops = ['while']")


def test_the_consumers_version(opt, profile, tmp_path):
    tan = """func.func @main(%x: tensor<f32>) -> tensor<f32> {
      %0 = stablehlo.tan %x : tensor<f32>
      return %0 : tensor<f32>
    }"""
    with pytest.raises(SystemExit, match=r"needs StableHLO 1\.4\.0, .* up to 1\.3\.0 .*tan"):
        opt(tan, "--profile", profile("stablehlo_version = '1.3.0'"))
    with pytest.raises(SystemExit, match=r"1\.14\.0 is too new: .* up to 1\.13\.1"):
        opt(tan, "--profile", "tenstorrent", "--target-version", "1.14.0")
    with pytest.raises(ValueError, match="too new"):
        wholeop.export(abs, sample(1), tmp_path, profile="tenstorrent", target_version="1.14.0")
    opt(tan, "--profile", "tenstorrent", "-o", tmp_path / "out.mlirbc")
    assert b"StableHLO_v1.4.0" in (tmp_path / "out.mlirbc").read_bytes()[:32]


def test_without_64_bit_integers(opt, profile):
    source = module_of(lambda x: x.gather(0, x.argmax(0, keepdim=True)), sample(3, 4))
    x = sample(3, 4)
    assert "xi64>" in source
    for flags in (["--no-int64"], ["--profile", profile("forbidden_types = ['i64']")]):
        text = opt(source, *flags)
        assert "xi64>" not in text
        torch.testing.assert_close(execute(text, x)[1], x.amax(0, keepdim=True))

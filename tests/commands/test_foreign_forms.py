"""wholeop opt and wholeop report, for quantized types and nested modules."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
from modules import module_of

from wholeop import _native
from wholeop._io import nested_modules
from wholeop.engine import mlir

QUANTIZED = """
!whole = tensor<2x3x!quant.uniform<i8<-127:127>:f32, 0.1:-3>>
!by_axis = tensor<2x3x!quant.uniform<u8:f32:0, {0.5:128, 0.25}>>
func.func @main(%x: tensor<2x3xf32>) -> !by_axis {
  %0 = stablehlo.uniform_quantize %x : (tensor<2x3xf32>) -> !whole
  %1 = stablehlo.composite "composite.gelu" %0
    {composite_attributes = {approximate = "none"}, decomposition = @again, version = 1 : i32}
    : (!whole) -> !by_axis
  return %1 : !by_axis
}
func.func private @again(%x: !whole) -> !by_axis {
  %0 = stablehlo.uniform_dequantize %x : (!whole) -> tensor<2x3xf32>
  %1 = stablehlo.uniform_quantize %0 : (tensor<2x3xf32>) -> !by_axis
  return %1 : !by_axis
}
"""


def holding(op, inner="", name=""):
    """Every one has the same symbols."""
    return f"""module {name} {{
      func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {{
        %0 = stablehlo.composite "acme.{op}" %x {{decomposition = @body}}
          : (tensor<2xf32>) -> tensor<2xf32>
        return %0 : tensor<2xf32>
      }}
      {inner}
      func.func private @body(%x: tensor<2xf32>) -> tensor<2xf32> {{
        %0 = stablehlo.{op} %x : tensor<2xf32>
        return %0 : tensor<2xf32>
      }}
    }}"""


def rows(command, file):
    report = json.loads(command("report", "--json", file))
    return {row["name"]: row for row in report["composites"]}


@pytest.mark.parametrize("is_artifact", [False, True])
def test_quantized_types(command, opt, tmp_path, is_artifact):
    expected = mlir.pretty(QUANTIZED)
    opt(QUANTIZED, "-o", tmp_path / "q.mlirbc")
    source = (tmp_path / "q.mlirbc").read_bytes() if is_artifact else QUANTIZED
    assert mlir.pretty(opt(source, "--kernels", "1")) == expected
    for flags in (["--decompose", "1"], ["--profile", "litert"]):
        text = opt(source, *flags)
        assert re.findall(r"stablehlo\.(?:uniform_)?(\w+)", text) == [
            *("quantize", "dequantize", "quantize")
        ]
        assert "u8:f32:0, {5.000000e-01:128,2.500000e-01}" in text
    (row,) = rows(command, tmp_path / "in.mlir").values()
    assert row["fate"] == "kept"
    assert "quant.uniform<i8<-127:127>:f32, 1.000000e-01:-3>" in next(iter(row["shapes"]))


@pytest.mark.parametrize("is_artifact", [False, True])
def test_each_nested_module_has_its_own_symbols(opt, tmp_path, is_artifact):
    inner = holding("cosine", holding("tanh", name='@"}) \\22"') + "module @empty {}", "@inner")
    source = holding("sine", inner + holding("abs"))
    opt(source, "-o", tmp_path / "n.mlirbc")
    given = (tmp_path / "n.mlirbc").read_bytes() if is_artifact else source
    assert mlir.pretty(opt(given)) == mlir.pretty(source)
    text = opt(given, "--decompose", "acme.*,-acme.cosine")
    assert re.findall(r"stablehlo\.(\w+)", text) == ["sine", "composite", "tanh", "cosine", "abs"]
    assert text.count("func.func private @body") == 1


def test_kernels_profiles_and_the_report_see_into_nested_modules(command, opt, tmp_path):
    ours = module_of(F.gelu, torch.ones(4, 8))
    source = ours + f"module {{ {ours} {holding('sine')} }}"
    assert opt(source, "--kernels", "gelu").count("custom_call @wholeop_") == 2
    found = rows(command, tmp_path / "in.mlir")
    assert {name: (row["count"], row["fate"]) for name, row in found.items()} == {
        "gelu": (2, "kernel"),
        "acme.sine": (1, "kept"),
    }
    adapted = opt(source, "--profile", "tenstorrent")
    assert re.findall(r'composite "([^"]+)"', adapted) == ["tenstorrent.gelu"] * 2


def test_a_profile_checks_nested_modules(opt):
    with pytest.raises(SystemExit, match="round_nearest_even"):
        opt(holding("sine", holding("round_nearest_even")), "--profile", "tenstorrent")


def test_the_limits_of_nesting(opt):
    def nested(depth):
        return "module {\n" * depth + holding("sine") + "}" * depth

    assert "composite" not in opt(nested(32), "--decompose", "1")
    with pytest.raises(SystemExit, match=r"in\.mlir: modules are nested more than 32 deep"):
        opt(nested(33))
    with pytest.raises(SystemExit, match='the function "f" holds a module'):
        opt(f"func.func @f() {{ builtin.{holding('sine')} return }}")


def test_the_size_of_all_modules_together_is_limited(opt):
    calls = """func.func private @f{0}() {{
      stablehlo.composite "a.b" {{decomposition = @f{1}}} : () -> ()
      stablehlo.composite "a.b" {{decomposition = @f{1}}} : () -> ()
      return
    }}"""
    functions = "".join(calls.format(i, i + 1) for i in range(20))
    large = f"module {{ {functions} func.func private @f20() {{ return }} }}"
    assert opt(large * 2).count("@f20()") == 2
    with pytest.raises(SystemExit, match="larger than 512 MiB"):
        opt(large * 8)


def test_no_pass_is_left_to_the_outermost_module():
    public = {name for name in vars(_native.Module) if not name.startswith("_")}
    assert public - set(vars(nested_modules._Nest)) == {
        "interface",
        "keep_results",
        "main_ops",
        "tapped",
        "isolated",
        "inlined_bytes",
    }

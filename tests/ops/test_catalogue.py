"""The composite contract: names, attributes, versions and signatures."""

import re

import pytest
import torch
import torch.nn.functional as F
from op_cases import emitted_by_every_case

import wholeop
from support import DEVICE, ROOT, composites, legalize, sample
from wholeop import _native
from wholeop._catalogue import signatures
from wholeop.engine import mlir


def gelu_gradient(approximate):
    x = torch.tensor([2.0], requires_grad=True, device=DEVICE)
    y = F.gelu(x**2, approximate=approximate)
    y.backward()
    return x.grad, y


@pytest.mark.parametrize(("approximate", "core"), [("none", '"chlo.erf"'), ("tanh", ".tanh")])
def test_the_founding_example(approximate, core):
    grad, _ = gelu_gradient(approximate)
    text = wholeop.stablehlo(grad)
    legalize(text)
    assert composites(text) == ["gelu_backward"]
    main, decompositions = text.split("func.func private", 1)
    assert f'composite_attributes = {{approximate = "{approximate}"}}' in main
    assert "version = 1 : i32" in main
    assert "stablehlo.power" in main
    assert "stablehlo.multiply" in main
    (symbol,) = re.findall(r"decomposition = (@[\w.]+)", main)
    assert f"func.func private {symbol}(" in text
    assert core in decompositions
    assert ('"chlo.erf"' in text) == (approximate == "none")
    assert wholeop.metrics().executions == 0

    x = torch.tensor([2.0], requires_grad=True)
    F.gelu(x**2, approximate=approximate).backward()
    torch.testing.assert_close(grad.cpu(), x.grad)
    assert wholeop.metrics().composites == {"gelu_backward": 1}


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_softmax_carries_its_dim(dim):
    x = sample(3, 4).to(DEVICE).requires_grad_()
    x.softmax(dim).sum().backward()
    text = wholeop.stablehlo(x.grad)
    assert composites(text) == ["softmax", "softmax_backward"]
    assert text.count(f"composite_attributes = {{dim = {dim % 2} : i64") == 2


def test_absent_operands_and_masked_results_are_left_out():
    bias = sample(4).to(DEVICE).requires_grad_()
    F.layer_norm(sample(3, 4).to(DEVICE), (4,), None, bias).sum().backward()
    text = wholeop.stablehlo(bias.grad)
    assert 'operand_names = ["input", "bias"]' in text
    assert 'result_names = ["grad_bias"]' in text


def test_equal_input_gives_equal_text_and_equal_uses_share_a_decomposition():
    def text():
        return wholeop.stablehlo(F.silu(F.silu(sample(3).to(DEVICE))))

    assert text() == text()
    assert composites(text()) == ["silu", "silu"]
    assert text().count("func.func private") == 1


def test_a_transpose_folds_into_the_product():
    a = sample(3, 4).to(DEVICE)
    text = wholeop.stablehlo(a @ a.T)
    assert "contracting_dims = [1] x [1]" in text
    assert "transpose" not in text


def test_no_signature_changes_under_its_version():
    row = re.compile(r"^\| `(\w+)` \| (\d+) \| `(.*?)` \|", re.MULTILINE)
    released = (ROOT / "docs/reference/composites.md").read_text()
    now = {(name, version): text for name, version, text in row.findall(signatures.page())}
    for name, version, text in row.findall(released):
        assert now.get((name, version), text) == text, f"raise the version of {name}"
    assert released == signatures.page(), "run: wholeop ops > docs/reference/composites.md"


def test_every_composite_is_tested_and_emitted_as_its_signature_says():
    seen = set()
    for text in emitted_by_every_case():
        module = mlir.parse(text)
        for op in module.body.operations[0].body.blocks[0].operations:
            if op.operation.name != "stablehlo.composite":
                continue
            name = op.attributes["name"].value.removeprefix("composite.")
            seen.add(name)
            operands, attributes = (
                re.findall(r"(?:^|, )(\w+)([^,]*)", part)
                for part in re.match(r"\((.*?)\)\{(.*?)\}", signatures.signature(name)).groups()
            )
            found = {a.name: a.attr for a in op.attributes.get("composite_attributes", [])}
            required = {key for key, kind in attributes if "?" not in kind}
            assert (
                required
                <= found.keys() - {"operand_names", "result_names"}
                <= dict(attributes).keys()
            )
            if "operand_names" in found:
                names = [item.value.partition(".")[0] for item in found["operand_names"]]
                assert len(names) == len(op.operands)
                assert list(dict.fromkeys(names)) == [
                    key for key, kind in operands if key in names or "?" not in kind
                ]
            elif any(kind == "[]" for _, kind in operands):
                assert len(op.operands) >= len(operands)
            else:
                assert len(op.operands) == len(operands)
    # The conformance suite tests those whose bodies are PyTorch's.
    written = {
        name for name, e in _native.catalogue().items() if e["version"] and not e["recorded"]
    }
    assert seen >= written

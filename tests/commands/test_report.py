"""wholeop report and wholeop ops."""

import json
from html.parser import HTMLParser

import pytest

from support import ROOT, composites, legalize, run_python

EXPORT = ROOT / "tests/export/formats/1"
SCRIPT = """
import sys, torch, torch.nn.functional as F, wholeop
print("the script's own words", sys.argv[1:])
x = torch.ones(2, 3, device="wholeop")
block = wholeop.composite("acme.block")(lambda x: F.gelu(x) * 2)
for _ in range(3):
    with wholeop.options(decompose="softmax"):
        y = block(x).softmax(0) + F.gelu(x.double())
    y.sum().item()
torch.linalg.eigvals(x[:, :2])
x.nonzero()
wholeop.reset_metrics()
"""
HOSTILE = r"""
func.func @main(%x: tensor<f32>) -> tensor<f32> {
  %0 = stablehlo.composite "a.b" %x
    {decomposition = @same, "<script>alert(1)</script>\22 onload=\22\1B[2J"}
    : (tensor<f32>) -> tensor<f32>
  return %0 : tensor<f32>
}
func.func private @same(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }
"""


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text.append(data)


def test_a_script(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    result = run_python(
        "-m", "wholeop", "report", "train.py", "--json", "--", "--lr", "3", cwd=tmp_path
    )
    assert "own words ['--lr', '3']" in result.stderr
    report = json.loads(result.stdout)
    rows = {(row["name"], row["fate"]): row for row in report["composites"]}
    assert {key: row["count"] for key, row in rows.items()} == {
        ("acme.block", "kept"): 3,
        ("gelu", "kernel"): 3,
        ("gelu", "kept"): 3,
        ("softmax", "decomposed"): 3,
    }
    assert rows["gelu", "kernel"]["shapes"] == {"(2x3xf32) -> (2x3xf32)": 3}
    assert "f64" in rows["gelu", "kept"]["reason"]
    assert "decompose option" in rows["softmax", "decomposed"]["reason"]
    assert [use["name"] for use in report["step"]] == ["acme.block", "gelu", "softmax", "gelu"]
    assert report["fallbacks"] == {"_linalg_eigvals": 1}
    assert {"cause": "a value was read", "line": "train.py:9", "count": 3} in report["syncs"]
    assert any("nonzero" in each["cause"] for each in report["syncs"])


MISSES = """
import torch, torch.nn.functional as F, wholeop
x = torch.randn(2, 6, 4, device="wholeop", requires_grad=True)
gelu = 0.5 * x * (1 + torch.erf(x * 0.707))
norm = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6).detach()
mixed = (x @ x.mT).clamp(-1, 1).softmax(-1) @ x
logits = F.linear(gelu + norm + mixed, torch.randn(9, 4, device="wholeop")).flatten(0, 1)
loss = F.cross_entropy(logits, torch.ones(12, dtype=torch.long, device="wholeop"))
(loss + logits.square().mean()).backward()
wholeop.sync()
padded = F.linear(x, torch.randn(11, 4, device="wholeop"))[0, :, :7]
F.cross_entropy(padded, torch.ones(6, dtype=torch.long, device="wholeop")).backward()
(x @ x.mT).logsumexp(-1).sum().backward()
whole = 0.5 * x * (1 + torch.erf(x * 0.5**0.5))
wholeop.sync()
"""


def test_near_misses_and_lost_fusions_have_their_lines_and_reasons(tmp_path):
    (tmp_path / "train.py").write_text(MISSES)
    result = run_python("-m", "wholeop", "report", "train.py", "--json", cwd=tmp_path)
    lost = {each["line"]: each["reason"] for each in json.loads(result.stdout)["lost"]}
    expected = {
        "train.py:4": ("gelu stays", "a constant differs"),
        "train.py:5": ("rms_norm stays", "a detach"),
        "train.py:6": ("scaled_dot_product_attention stays", "go through an op"),
        "train.py:8": ("The loss is not fused", "reads them"),
        "train.py:12": ("The loss is not fused", "an op that no fused loss has"),
    }
    assert lost.keys() == expected.keys()
    for line, (subject, reason) in expected.items():
        assert lost[line].startswith(subject)
        assert reason in lost[line]


def test_an_export_and_its_module_agree(command):
    of_folder, of_module = (
        json.loads(command("report", "--json", x)) for x in (EXPORT, EXPORT / "step.mlir")
    )
    assert of_folder["composites"] == of_module["composites"]
    rows = [line.split()[:3] for line in command("report", EXPORT).splitlines()]
    assert ["gelu_backward", "1", "kernel"] in rows
    assert ["embedding", "1", "kept"] in rows


def test_names_stay_text(command, tmp_path):
    module = tmp_path / "<b>.mlir"
    module.write_text(HOSTILE)
    assert "\x1b" not in command("report", module)
    command("report", module, "--html", tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text()
    assert text == command("report", "--html", module)
    page = Page(text)
    assert "svg" in page.tags
    assert not {"script", "link", "img"} & set(page.tags)
    assert not {"onload", "src", "href"} & page.attributes
    assert 'a kernel would drop its <script>alert(1)</script>" onload="\x1b[2J' in page.text
    assert any(part.endswith("<b>.mlir") for part in page.text)


def test_bad_targets(command, tmp_path):
    with pytest.raises(SystemExit, match=r"manifest\.json: No such file"):
        command("report", tmp_path)
    with pytest.raises(SystemExit, match="2"):
        command("report", "--html", tmp_path / "train.py", "argument")


def test_the_catalogue_has_a_decomposition_for_every_composite(command):
    entries = json.loads(command("ops", "--json"))
    assert len(entries) == (ROOT / "docs/reference/composites.md").read_text().count("\n| `")
    for entry in entries:
        assert entry["name"] in composites(entry["decomposition"])
        legalize(entry["decomposition"])


def test_one_composite(command):
    entry = json.loads(command("ops", "composite.gelu_backward", "--json"))
    assert entry["signature"] == "(grad_output, self){approximate: string} -> (grad_input)"
    assert (entry["version"], entry["kernels"]) == (1, ["cpu"])
    assert entry["decomposition"] in command("ops", "gelu_backward")
    with pytest.raises(SystemExit, match="2"):
        command("ops", "gelo")

"""`wholeop run` puts unmodified scripts on the device, and says when one trains elsewhere."""

import sys

import pytest

from support import run_python
from wholeop import cli

UNMODIFIED = """
import sys, accelerate, lightning, peft, torch, transformers

config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=0, n_head=1)
rows = [{"input_ids": torch.arange(3), "labels": torch.arange(3)}]
arguments = transformers.TrainingArguments("out", bf16=True)
trainer = transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=rows)
print(trainer.model.device.type, trainer.accelerator.device.type)

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
    def training_step(self, x):
        print(x.device.type, self.weight.device.type)
        return self.weight * x
    def configure_optimizers(self):
        return torch.optim.SGD([self.weight])

lightning.Trainer(max_epochs=1, barebones=True).fit(Model(), torch.ones(1, 1))
print(lightning.Fabric().device.type, "torch_xla" in sys.modules)
print("on the CPU from here", file=sys.stderr)
arguments = transformers.TrainingArguments("out", use_cpu=True, max_steps=2, save_strategy="no")
transformers.Trainer(trainer.model, arguments, train_dataset=rows).train()  # Noticed.
"""


def notices(text):
    return [line.partition("wholeop run: ")[2] for line in text.splitlines() if "p run: " in line]


def test_an_unmodified_script(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(UNMODIFIED)
    result = run_python("-m", "wholeop", "run", script, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[:3] == ["wholeop wholeop"] * 2 + ["wholeop False"]
    before, after = result.stderr.split("on the CPU from here")
    assert "wholeop run" not in before
    assert "Trainer is moving a model from the wholeop device to cpu" in after
    first, last = notices(after)
    line = len(UNMODIFIED.splitlines())
    assert last == f"{script}:{line} trains on cpu, not on the wholeop device."
    assert first.startswith(last)
    assert "use_cpu=True" in first


def test_a_script_that_never_uses_the_device(tmp_path):
    (tmp_path / "script.py").write_text("import sys, torch; torch.ones(2).sum(); sys.exit(0)")
    result = run_python("-m", "wholeop", "run", tmp_path / "script.py")
    assert result.returncode == 0
    assert result.stderr.startswith("wholeop run: the script never used the wholeop device.")


@pytest.mark.parametrize(
    ("weights", "loss", "count"),
    [
        ("cpu", "weight.sum()", 2),
        ("cpu", "compiled(weight)", 0),
        ("cpu", "(weight.sum() if step else compiled(weight))", 2),
        ("wholeop", "weight.sum()", 0),
    ],
)
def test_a_loop_of_ones_own(tmp_path, monkeypatch, capsys, weights, loss, count):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("USE_TORCH_XLA", "0")
    script = tmp_path / "script.py"
    script.write_text(f"""
import torch
from wholeop.integrations.dynamo import backend
compiled = torch.compile(lambda x: x.exp().sum(), backend=backend)
weight = torch.ones(1, device={weights!r}, requires_grad=True)
optimizer = torch.optim.SGD([weight])
for step in range(3):
    {loss}.backward()
    optimizer.step()
""")
    cli.main(["run", str(script)])
    assert len(notices(capsys.readouterr().err)) == count

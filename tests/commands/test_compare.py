"""wholeop compare"""

import re

import pytest

from support import run_python
from wholeop import cli
from wholeop.commands import compare
from wholeop.commands.trial import Trial

SCRIPT = """import sys, torch, wholeop
from torch import nn

device = torch.device("wholeop")
model = nn.Linear(8, 50).to(device)
optimizer = torch.optim.AdamW(model.parameters())
try:
    for rows in range(5, 1000):
        labels = torch.arange(rows, device=device)
        logits = model(torch.randn(rows, 8).to("wholeop"))
        loss = nn.functional.cross_entropy(logits, labels) + logits.square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print("the script's own output")
finally:
    open(sys.argv[1], "w").close()
"""


def test_a_script_is_compared(tmp_path):
    script, saved = tmp_path / "train.py", tmp_path / "saved"
    script.write_text(SCRIPT)
    result = run_python("-m", "wholeop", "compare", "--steps", 6, script, saved)
    assert result.returncode == 0, result.stderr
    for expected in (
        r"Later steps, ms +[\d.]+ +[\d.]+\nAll 6 steps",
        r"Peak host memory, MiB +[\d,]+ +[\d,]+",
        r"x eager's speed, and .*(break|lead)",
        r"The losses agree",
        r"Lost fusions:\n +6 x .*train.py:11: The loss is not fused .* the logits",
        r"changed:\n +5 x .*train.py:10: Interpreted. `addmm` .* \[5, 8\] and then \[6, 8\]",
        r"Fallbacks to the CPU: none",
    ):
        assert re.search(expected, result.stdout), result.stdout
    assert "own output" not in result.stdout
    assert not saved.exists()


def test_the_eager_run_takes_any_factory_and_leaves_them_as_they_are():
    script = """import sys, torch
from wholeop.commands import on_eager
on_eager.install()
x = torch.ones(2)
made = [
    x.new_zeros(2, device="wholeop"),
    torch.hann_window(4, device="wholeop"),
    torch.tensor([1], device="wholeop"),
    torch.randn_like(x, device="wholeop"),
    torch.arange(3, device="wholeop:0"),
    torch.nn.Linear(2, 2, device="wholeop").weight,
]
with torch.device("meta"):
    made.append(torch.nn.Linear(2, 2).weight)
print(*(each.device.type for each in made), type(torch.zeros).__name__, "jax" in sys.modules)
"""
    result = run_python("-c", script)
    expected = [*["cpu"] * 6, "meta", "builtin_function_or_method", "False"]
    assert result.stdout.split() == expected, result.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [("print(1)", "ran nothing on the wholeop device"), ("1 / 0", "the script failed on wholeop")],
)
def test_a_script_that_cannot_be_compared(text, message, tmp_path, capfd):
    (tmp_path / "train.py").write_text(text)
    with pytest.raises(SystemExit, match=message):
        cli.main(["compare", str(tmp_path / "train.py")])


def test_too_few_steps_are_refused(capsys):
    with pytest.raises(SystemExit):
        cli.main(["compare", "--steps", "1", __file__])
    assert "at least 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [
        ([1, 1, 1, 1], "2.00x eager's speed, and breaks even at step 1."),
        ([4, 1, 1, 1], "breaks even at step 3."),
        ([12, 1, 1, 1], "should break even at step 11."),
        ([2, 4, 4, 4], "0.50x eager's speed, and does not break even."),
    ],
)
def test_the_step_that_breaks_even(ours, verdict):
    assert verdict in "\n".join(compare.summary(Trial([2] * 4), Trial(ours)))


@pytest.mark.parametrize("last", [3.1, float("nan")])
def test_losses_that_differ_are_named(last):
    def text(draws):
        ours = Trial([1] * 3, losses=[5, 4, last], draws=draws)
        return "\n".join(compare.summary(Trial([1] * 3, losses=[5, 4, 3]), ours))

    assert f"differ from step 3 on: 3 in eager, and {last}." in text(False)
    assert "random numbers" in text(True)
    assert "random numbers" not in text(False)

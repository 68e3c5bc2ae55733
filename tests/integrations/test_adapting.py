"""How other libraries are adapted, and the examples that use them."""

import contextlib
import importlib
import re
import runpy
import sys

import peft
import pytest
import tokenizers
import torch
import transformers
from hub_models import VOCABULARY, forget_device, llama

import wholeop
from support import DEVICE, ROOT
from wholeop._patches import imports


@pytest.fixture(autouse=True)
def _forgotten():
    yield
    forget_device()


def test_either_import_may_come_first_and_a_strange_version_warns(tmp_path, monkeypatch):
    names = ["imported_before", "imported_after", "strange_version"]
    for name in names:
        (tmp_path / f"{name}.py").write_text("" if name == names[-1] else "adapted = []")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(imports, "_adapters", [])
    try:
        before = importlib.import_module(names[0])
        for name in names:
            imports.after_import(name, lambda module: module.adapted.append(True))
        assert before.adapted == importlib.import_module(names[1]).adapted == [True]
        with pytest.warns(UserWarning, match="cannot adapt this version of strange_version"):
            importlib.import_module(names[2])
    finally:
        for name in names:
            sys.modules.pop(name, None)


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_closure_is_recorded_as_any_forward_pass(by_keyword):
    def train(device):
        weight = torch.linspace(1, 2, 4, device=device, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.1)

        def closure():
            loss = (weight * torch.rsqrt(weight.pow(2).mean(-1, keepdim=True) + 1e-6)).sum()
            loss.backward()
            return loss

        loss = optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)
        return loss.detach().cpu(), weight.detach().cpu()

    torch.testing.assert_close(train(DEVICE), train("cpu"))
    assert wholeop.metrics().composites.keys() >= {"rms_norm_backward", "sgd"}


@pytest.mark.filterwarnings(
    "ignore:.*(many workers|LeafSpec|tensorboardX|logging interval|summary)"
)
@pytest.mark.parametrize("page", ["how-to/hugging-face.md", "how-to/lightning.md"])
def test_a_page(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert blocks
    for code in blocks:
        wholeop.reset_metrics()
        forget_device()
        with contextlib.chdir(tmp_path), wholeop.options(strict=True):
            exec(code, {"__name__": "__main__"})
        assert wholeop.metrics().composites["adamw"]


def tokenizer():
    words = {f"w{index}": index for index in range(VOCABULARY)}
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=made)


def test_the_lora_example(tmp_path, monkeypatch, capsys):
    tokenizer().save_pretrained(tmp_path)
    llama().save_pretrained(tmp_path)
    (tmp_path / "text").write_text("w5 w9 w7 " * 8)
    flags = f"--model {tmp_path} --text {tmp_path}/text --output {tmp_path}/adapter --steps 6"
    flags += " --batch-size 2 --length 8 --learning-rate 0.03 --new-tokens 1"
    monkeypatch.setattr(sys, "argv", ["lora.py", *flags.split()])
    monkeypatch.syspath_prepend(ROOT / "examples")
    verbosity = transformers.logging.get_verbosity()
    try:
        runpy.run_path(str(ROOT / "examples/lora.py"), run_name="__main__")
    finally:
        transformers.logging.set_verbosity(verbosity)
        sys.modules.pop("finetune", None)
    printed = capsys.readouterr().out
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", printed).groups())
    assert after < before - 0.1
    assert "Trained on wholeop" in printed
    assert re.search(r"writes: '(w\d+ ){8}w\d+'", printed)
    adapter = peft.load_peft_weights(tmp_path / "adapter", device="cpu")
    assert adapter
    assert all(tensor.any() for tensor in adapter.values())


def test_averaged_weights_and_buffers():
    def average(device):
        torch.manual_seed(0)
        model = torch.nn.BatchNorm1d(3).to(device)
        averaged = torch.optim.swa_utils.AveragedModel(model, use_buffers=True)
        for _ in range(3):
            model(torch.randn(4, 3).to(device))
            averaged.update_parameters(model)
        return averaged.cpu().state_dict()

    torch.testing.assert_close(average(DEVICE), average("cpu"))


def test_a_pipeline_leaves_its_model_on_the_device():
    def complete(device):
        made = transformers.pipeline("text-generation", llama().to(device), tokenizer=tokenizer())
        assert made.model.device.type == device
        return made("w5 w9", max_new_tokens=2, do_sample=False)

    assert complete(DEVICE) == complete("cpu")

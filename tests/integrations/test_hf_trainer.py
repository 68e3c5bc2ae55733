"""Trainer and PEFT on the device, beside the same run on the CPU."""

import re

import peft
import pytest
import torch
import transformers
from hub_models import compiles, gpt2, llama, logged, rows, trainer, weights

import wholeop
from support import DEVICE

EXACTLY = {"rtol": 0, "atol": 0}

pytestmark = pytest.mark.usefixtures("strict_and_forgotten")


def trained(model, folder, resume=None, **settings):
    run = trainer(model, folder, **settings)
    run.train(resume_from_checkpoint=resume)
    assert model.device.type == ("cpu" if settings.get("use_cpu") else DEVICE)
    return run


def assert_same_training(ours, eager, tolerance=1e-4):
    for key in ("loss", "grad_norm", "eval_loss"):
        assert logged(ours, key) == pytest.approx(logged(eager, key), abs=tolerance, rel=0)
    assert len(logged(ours)) == 6
    assert compiles(ours)[3] == compiles(ours)[-1]


@pytest.mark.compiled
def test_trains_evaluates_keeps_the_best_and_resumes_on_either_device(tmp_path):
    settings = {
        "eval_strategy": "steps",
        "save_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "load_best_model_at_end": True,
        # Makes the first checkpoint the best, so that loading it changes the model.
        "metric_for_best_model": "loss",
        "greater_is_better": True,
    }
    eager = trained(gpt2(), tmp_path / "cpu", use_cpu=True, **settings)
    ours = trained(gpt2(), tmp_path / "ours", **settings)
    assert_same_training(ours, eager)
    assert min(logged(ours, "grad_norm")) > ours.args.max_grad_norm
    assert ours.state.best_global_step == 2
    assert ours.evaluate()["eval_loss"] == logged(ours, "eval_loss")[0]
    for other, use_cpu in (("cpu", False), ("ours", True)):
        resumed = trained(gpt2(), tmp_path, str(tmp_path / other / "checkpoint-4"), use_cpu=use_cpu)
        assert logged(resumed) == pytest.approx(logged(eager), abs=1e-4, rel=0)

    ours.save_model(tmp_path / "final")
    for device_map in (None, DEVICE):
        loaded = transformers.GPT2LMHeadModel.from_pretrained(
            tmp_path / "final", device_map=device_map
        )
        assert loaded.device.type == (device_map or "cpu")
        assert loaded.lm_head.weight is loaded.transformer.wte.weight
        torch.testing.assert_close(weights(loaded), weights(ours.model), **EXACTLY)


@pytest.mark.compiled
def test_a_longer_evaluation_compiles_nothing(tmp_path):
    expected = trainer(gpt2(), tmp_path, use_cpu=True).predict(rows(24))
    ours = trainer(gpt2(), tmp_path)
    ours.predict(rows(4))
    wholeop.reset_metrics()
    actual = ours.predict(rows(24))
    assert wholeop.metrics().compiles == 0
    assert wholeop.metrics().composites["cross_entropy"] == 12
    torch.testing.assert_close(actual.predictions, expected.predictions)
    assert (actual.label_ids == expected.label_ids).all()
    assert actual.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"])


def with_lora(base, dropout=0.0):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=16, lora_dropout=dropout)
    return peft.get_peft_model(base, config)


@pytest.mark.compiled
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing` is deprecated")
def test_lora_with_bf16_and_checkpointing(tmp_path):
    settings = {"bf16": True, "gradient_checkpointing": True}
    eager = trained(with_lora(llama()), tmp_path, use_cpu=True, **settings)
    model, dtypes = with_lora(llama()), []
    projection = model.get_submodule("base_model.model.model.layers.0.mlp.up_proj")
    projection.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    ours = trained(model, tmp_path, **settings)
    assert_same_training(ours, eager, tolerance=5e-3)
    assert dtypes == [torch.bfloat16] * (6 * 2 * 2)  # Steps, batches, and a second run of each.


def test_lora_with_dropout_resumes_as_if_unbroken_loads_and_merges(tmp_path):
    def run(name, resume=None, **settings):
        return trained(with_lora(llama(), 0.3), tmp_path / name, resume, **settings)

    unbroken = run("a", save_strategy="steps", save_steps=2)
    for step in (2, 4):  # Within an epoch, and between two.
        resumed = run("b", str(tmp_path / f"a/checkpoint-{step}"))
        assert logged(resumed) == logged(unbroken)
        torch.testing.assert_close(weights(resumed.model), weights(unbroken.model), **EXACTLY)

    ids = rows(1)[0]["input_ids"][None]
    adapter = tmp_path / "a/checkpoint-6"
    with torch.no_grad():
        on_cpu = peft.PeftModel.from_pretrained(llama(), adapter)
        expected = on_cpu(ids).logits
        assert (expected - llama()(ids).logits).abs().max() > 1e-2
        loaded = peft.PeftModel.from_pretrained(llama().to(DEVICE), adapter)
        torch.testing.assert_close(weights(loaded), weights(unbroken.model), **EXACTLY)
        torch.testing.assert_close(loaded(ids.to(DEVICE)).logits.cpu(), expected)
        merged = loaded.merge_and_unload()
    assert merged.device.type == DEVICE
    torch.testing.assert_close(weights(merged), weights(on_cpu.merge_and_unload()))


@pytest.mark.parametrize(
    ("variable", "use_cpu"), [(None, True), ("cpu", False), (DEVICE, True)], ids=str
)
def test_leaving_the_device_warns(tmp_path, monkeypatch, variable, use_cpu):
    if variable:
        monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", variable)
    model = gpt2().to(DEVICE)
    with pytest.warns(UserWarning, match=re.escape("from the wholeop device to cpu")):
        run = trainer(model, tmp_path, use_cpu=use_cpu, max_steps=1)
    run.train()
    assert model.device.type == "cpu"

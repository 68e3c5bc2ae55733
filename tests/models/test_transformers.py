"""Tiny Hugging Face models train in step with eager PyTorch."""

import copy
import functools

import pytest
import torch
import transformers

import wholeop
from support import DEVICE, HAS_KERNELS, composites

STEPS = 10
LAYERS = 2
SHARED = {
    "vocab_size": 97,
    "num_hidden_layers": LAYERS,
    "hidden_size": 32,
    "num_attention_heads": 4,
}
TOKENS = {"bos_token_id": 1, "eos_token_id": 2}


def build(name, dropout=0.0):
    torch.manual_seed(0)
    if name == "gpt2":
        rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SHARED, **TOKENS, **rates))
    if name == "bert":
        rates = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), dropout)
        config = transformers.BertConfig(**SHARED, intermediate_size=48, **rates)
        return transformers.BertForMaskedLM(config)
    config = transformers.LlamaConfig(**SHARED, intermediate_size=48, num_key_value_heads=2)
    return transformers.LlamaForCausalLM(config)


def train(model, device, padded=False, clip=False, steps=STEPS):
    """The loss and the metrics of each step. The optimizer is made before the model moves."""
    model = copy.deepcopy(model).train()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps + 1)
    model.to(device)
    generator = torch.Generator().manual_seed(0)
    losses, metrics = [], []
    for step in range(steps):
        ids = torch.randint(97, (3, 11), generator=generator)
        batch = {"input_ids": ids, "labels": ids.clone()}
        if padded:
            batch["attention_mask"] = torch.ones_like(ids)
            batch["attention_mask"][0, 5 + step % 4 :] = 0
            batch["labels"][batch["attention_mask"] == 0] = -100
        wholeop.reset_metrics()
        loss = model(**{key: value.to(device) for key, value in batch.items()}).loss
        # Some models read a check on their inputs, which is a program of its own.
        assert not wholeop.metrics().composites.keys() & {"embedding", "addmm", "nll_loss"}
        before = wholeop.metrics().executions
        assert before <= (2 if padded else 0)
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
        metrics.append(wholeop.metrics())
        # In the first step, one more fills the optimizer's state.
        assert metrics[-1].executions - before == (device == DEVICE) * (1 + (step == 0))
    return model, losses, metrics


@functools.cache
def eager_losses(name, **arguments):
    return train(build(name), "cpu", **arguments)[1]


@pytest.mark.compiled
@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("name", ["gpt2", "bert", "llama"])
def test_trains_as_eager_does(name, kernels):
    with wholeop.options(strict=True, kernels=kernels):
        model, losses, metrics = train(build(name), DEVICE)
    assert losses == pytest.approx(eager_losses(name), abs=1e-4, rel=0)
    assert [step.compiles for step in metrics[3:]] == [0] * (STEPS - 3)

    last = metrics[-1]
    assert not last.fallbacks
    assert last.composites["scaled_dot_product_attention"] == LAYERS
    assert last.composites["scaled_dot_product_attention_backward"] == LAYERS
    assert last.composites["adamw"] == len(list(model.parameters()))
    if kernels and HAS_KERNELS:
        assert last.kernels["adamw"] == last.composites["adamw"]
        assert last.kernels["scaled_dot_product_attention_backward"] == LAYERS
        assert last.kernels["linear_cross_entropy"] == 1
    else:
        assert not last.kernels


@pytest.mark.compiled
@pytest.mark.parametrize("name", ["gpt2", "bert", "llama"])
def test_trains_with_padding_and_clipping(name):
    with wholeop.options(strict=True):
        _, losses, metrics = train(build(name), DEVICE, padded=True, clip=True)
    assert losses == pytest.approx(eager_losses(name, padded=True, clip=True), abs=1e-4, rel=0)
    assert [step.compiles for step in metrics[3:]] == [0] * (STEPS - 3)


@pytest.mark.parametrize("name", ["gpt2", "bert", "llama"])
def test_composites_change_no_bit_of_training(name):
    def run(**options):
        with wholeop.options(strict=True, kernels=False, **options):
            model, losses, _ = train(build(name), DEVICE, steps=3)
        return losses, [parameter.cpu() for parameter in model.parameters()]

    whole = run()
    for other in (run(composites=False), run(decompose=True)):
        torch.testing.assert_close(other, whole, rtol=0, atol=0)


def test_tied_weights_stay_tied():
    model, _, _ = train(build("gpt2"), DEVICE, steps=2)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert model.lm_head.weight.device.type == DEVICE
    assert model.cpu().lm_head.weight is model.transformer.wte.weight


@pytest.mark.compiled
def test_dropout_needs_no_recompile_and_follows_the_seed(programs):
    def run(seed):
        model = build("gpt2", dropout=0.2)
        torch.manual_seed(seed)
        with wholeop.options(strict=True):
            return train(model, DEVICE, steps=5)[1:]

    losses, metrics = run(1)
    assert [step.compiles for step in metrics[3:]] == [0, 0]
    assert {"dropout", "dropout_backward", "adamw"} <= set(composites(programs[-1]))
    assert run(1)[0] == losses
    assert run(2)[0] != losses


def test_a_sequence_that_is_too_long_costs_no_weights():
    model = build("gpt2").to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    ids = torch.ones(1, model.config.n_positions + 1, dtype=torch.long).to(DEVICE)
    with pytest.raises(IndexError, match="index 1024 is out of range"):
        model(ids, labels=ids)
    optimizer.step()
    torch.testing.assert_close(model.cpu().state_dict(), build("gpt2").state_dict())


@pytest.mark.parametrize("name", ["gpt2", "bert", "llama"])
def test_classification_heads(name):
    config = build(name).config
    config.pad_token_id = 0
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    ids, labels = torch.tensor([[4, 9, 7, 0], [3, 0, 0, 0]]), torch.tensor([1, 0])

    def gradients(device):
        moved = copy.deepcopy(model).to(device)
        inputs = ids.to(device)
        moved(inputs, attention_mask=inputs != 0, labels=labels.to(device)).loss.backward()
        return [parameter.grad.cpu() for parameter in moved.parameters()]

    with wholeop.options(strict=True):
        torch.testing.assert_close(gradients(DEVICE), gradients("cpu"))

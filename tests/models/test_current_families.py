"""Experts, windows, caps, sinks and scans stay whole in unmodified models, however they are run."""

import copy
import pickle

import peft
import pytest
import torch
from tiny_models import build

import wholeop
from support import DEVICE, HAS_KERNELS

ATTENTION = "scaled_dot_product_attention"
FAMILIES = {
    "qwen3_next": ["gated_delta_rule", "causal_conv1d", "experts", ATTENTION],
    "gpt_oss": ["experts", ATTENTION],
    "gemma2": [ATTENTION],
    "kimi_linear": ["gated_delta_rule"],
    "mamba2": ["mamba2_scan", "causal_conv1d"],
    "mamba": ["selective_scan", "causal_conv1d"],
}
IDS = torch.randint(4, 90, (2, 16), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _strict():
    with wholeop.options(strict=True):
        yield


@pytest.fixture(params=FAMILIES)
def model(request):
    return build(request.param, layers=2)


def gradients(model, ids, mixed=False, **inputs):
    """As one vector, after the loss."""
    model = copy.deepcopy(model).to(ids.device)
    with torch.autocast(ids.device.type, torch.bfloat16, enabled=mixed):
        outputs = model(ids, labels=ids, use_cache=False, **inputs)
    outputs.loss.backward()
    wholeop.sync()
    found = [outputs.loss.detach(), *(p.grad for p in model.parameters() if p.grad is not None)]
    return torch.cat([x.cpu().flatten() for x in found])


def error(found, expected):
    return max((found[1:] - expected[1:]).norm() / expected[1:].norm(), abs(found[0] - expected[0]))


def assert_whole(model):
    metrics = wholeop.metrics()
    counts = metrics.kernels if HAS_KERNELS else metrics.composites
    for name in FAMILIES[model.config.model_type]:
        assert counts[name] >= counts[f"{name}_backward"] > 0, (name, metrics.declined)
    assert not metrics.composites["grouped_mm"]


@pytest.mark.both_ways
def test_with_checkpointing(model):
    expected = gradients(model, IDS)
    model.gradient_checkpointing_enable()
    assert error(gradients(model, IDS.to(DEVICE)), expected) < 1e-5
    assert_whole(model)
    assert wholeop.metrics().composites["linear_cross_entropy"] == 1


def test_autocast_is_as_near_float32_as_eagers(model):
    exact = gradients(model, IDS)
    ours = error(gradients(model, IDS.to(DEVICE), mixed=True), exact)
    assert 1e-4 < ours < 2 * error(gradients(model, IDS, mixed=True), exact)
    assert_whole(model)


@pytest.mark.compiled
def test_with_the_batch_sharded(model):
    ids = wholeop.shard(IDS.to(DEVICE), wholeop.Mesh({"data": 2}), ("data",))
    assert error(gradients(model, ids), gradients(model, IDS)) < 1e-5
    assert_whole(model)


@pytest.mark.in_turns
def test_an_export_trains_as_eager(model, tmp_path):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    def step(ids):
        optimizer.zero_grad()
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss

    wholeop.export(step, (IDS,), tmp_path, model=model, optimizer=optimizer)
    text, loaded = (tmp_path / "step.mlir").read_text(), wholeop.load(tmp_path)
    assert text.count('composite "composite.clip_grad_norm"') == 1
    wholeop.reset_metrics()
    for ids in (IDS, IDS.flip(1), IDS):
        torch.testing.assert_close(loaded(ids), step(ids))
    assert_whole(model)


def test_a_pickled_model_loads_and_stays_whole():
    model = build("mamba2", layers=1)
    loaded = pickle.loads(pickle.dumps(model))
    assert error(gradients(loaded, IDS.to(DEVICE)), gradients(model, IDS)) < 1e-5
    assert_whole(model)


def test_lora_on_the_experts_weights():
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(
        r=2, target_modules=[], target_parameters=targets, init_lora_weights=False
    )
    model = peft.get_peft_model(build("gpt_oss", layers=2), config)
    assert error(gradients(model, IDS.to(DEVICE)), gradients(model, IDS)) < 1e-5
    assert_whole(model)


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("device", [DEVICE, "cpu"])
def test_under_torch_compile(device):
    model = build("qwen3_next", layers=2)
    expected = gradients(model, IDS)
    model.to(device).compile(backend="wholeop")
    ids = IDS.to(device)
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    found = torch.cat(
        [x.cpu().flatten() for x in (loss.detach(), *(p.grad for p in model.parameters()))]
    )
    assert error(found, expected) < 1e-5
    assert_whole(model)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_packed_documents_and_a_window_reach_the_composite(implementation):
    model = build("mistral", layers=1, attn_implementation=implementation)
    places = torch.cat([torch.arange(5), torch.arange(11)]).expand(2, -1)
    expected = gradients(model, IDS, position_ids=places)
    assert error(gradients(model, IDS.to(DEVICE), position_ids=places.to(DEVICE)), expected) < 1e-5
    assert error(gradients(model, IDS), expected) > 1e-2
    on_device = copy.deepcopy(model).to(DEVICE)
    logits = on_device(IDS.to(DEVICE), position_ids=places.to(DEVICE), use_cache=False).logits
    text = wholeop.stablehlo(logits)
    assert "window_left = 7" in text
    assert "key_segments" in text

"""Exports without weights or devices, and the memory that an exported step needs."""

import json
import re
import resource

import jax.extend.backend
import pytest
import torch
import transformers
from jaxlib import xla_client
from tiny import Trainer
from torch import nn
from torch.utils.checkpoint import checkpoint

import wholeop


def export(trainer, path, batch=None):
    settings = {"model": trainer.model, "optimizer": trainer.optimizer}
    wholeop.export(trainer.step, batch or trainer.batch(), path, **settings)


def test_a_model_on_the_meta_device_gives_the_same_module(exported, tmp_path):
    with torch.device("meta"):
        trainer = Trainer()
    export(trainer, tmp_path, [x.to("meta") for x in Trainer().batch()])
    assert all(p.is_meta and p.grad is None for p in trainer.model.parameters())
    assert not trainer.optimizer.state
    assert not (tmp_path / "sample.safetensors").exists()
    assert (tmp_path / "step.mlirbc").read_bytes() == (exported / "step.mlirbc").read_bytes()

    with pytest.raises(wholeop.ExportError, match=r"no values for model\.embed_tokens\.weight"):
        wholeop.load(tmp_path)
    real = Trainer()
    step = wholeop.load(tmp_path, state=real.model.state_dict() | dict(real.model.named_buffers()))
    for _ in range(2):
        torch.testing.assert_close(step(*real.batch()), real.step(*real.batch()))


def test_meta_parameters_keep_their_hooks_and_give_no_values(tmp_path):
    model = nn.Linear(3, 3, bias=False, device="meta")
    model.weight.register_hook(lambda gradient: gradient * 0)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)

    def step(x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    wholeop.export(step, torch.ones(3), tmp_path, model=model, optimizer=optimizer)
    loaded = wholeop.load(tmp_path, state={"weight": torch.eye(3)})
    loaded(torch.ones(3))
    assert loaded.state_dict()["weight"].equal(torch.eye(3))
    with pytest.raises(KeyError, match="no state named wieght"):
        wholeop.load(tmp_path, state={"wieght": torch.eye(3)})
    with pytest.raises(RuntimeError, match="an argument or a buffer on the meta device"):
        wholeop.export(lambda n: n + int(n), torch.tensor(1, device="meta"), tmp_path)


def test_a_wide_model_on_a_large_mesh_takes_no_memory(tmp_path):
    trainer = Trainer()
    with torch.device("meta"):
        config = transformers.LlamaConfig(
            hidden_size=16384, intermediate_size=2**17, num_hidden_layers=1
        )
        trainer.model = transformers.LlamaForCausalLM(config)
    trainer.optimizer = torch.optim.AdamW(trainer.model.parameters())
    mesh = wholeop.Mesh({"data": 512, "model": 8}, abstract=True)
    weight = wholeop.shard(trainer.model.lm_head.weight, mesh, ("model", "data"))
    ids = wholeop.shard(torch.zeros(512, 128, dtype=torch.int64), mesh, ("data",))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    export(trainer, tmp_path, (ids, torch.ones_like(ids)))
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < weight.nbytes / 1024 / 2
    text = (tmp_path / "step.mlir").read_text()
    assert '<["data"=512, "model"=8]>' in text
    # The weight and its two moments, as inputs and as results.
    assert text.count('<@mesh, [{"model"}, {"data"}]>') >= 6
    inputs = json.loads((tmp_path / "manifest.json").read_text())["inputs"]
    assert {e.get("filling") for e in inputs if e["name"].endswith("exp_avg")} == {0}


def test_an_abstract_mesh_changes_no_value(tmp_path):
    mesh = wholeop.Mesh({"x": 128}, abstract=True)
    model = nn.Linear(128, 128)
    wholeop.shard(model.weight, mesh, ("x",))

    def step(x, flags):
        return wholeop.shard(model(x), mesh, (None, "x")) * (2 if flags.all() else 3)

    x, flags = torch.randn(2, 128), wholeop.shard(torch.ones(128, dtype=torch.bool), mesh, ("x",))
    wholeop.export(step, (x, flags), tmp_path, model=model)
    assert "sdy.sharding_constraint" in (tmp_path / "step.mlir").read_text()
    torch.testing.assert_close(wholeop.load(tmp_path)(x, flags), 2 * model(x))


def test_sharded_gradients_come_out_as_they_go_in(tmp_path):
    mesh = wholeop.Mesh({"x": 128}, abstract=True)
    model = nn.Linear(2, 128, bias=False)
    wholeop.shard(model.weight, mesh, ("x",))
    optimizer = torch.optim.SGD(model.parameters())
    wholeop.export(
        lambda x: model(x).sum().backward(),
        wholeop.shard(torch.ones(128, 2), mesh, ("x",)),
        tmp_path,
        model=model,
        optimizer=optimizer,
        update=lambda: (optimizer.step(), optimizer.zero_grad())[0],
    )
    results = re.search(r"@main.*\) -> (.*)", (tmp_path / "update.mlir").read_text())[1]
    assert results.count('[{"x"}, {}]') == 2


@pytest.mark.parametrize(
    ("name", "settings"),
    [("Adafactor", {}), ("ASGD", {}), ("Adagrad", {"initial_accumulator_value": 0.5})],
)
def test_an_optimizers_state_starts_right_without_weights(tmp_path, name, settings):
    def make(model):
        optimizer = getattr(torch.optim, name)(model.parameters(), **settings)

        def step(x):
            model(x).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        return step, optimizer

    real, x = nn.Linear(3, 4), torch.randn(2, 3)
    with torch.device("meta"):
        model = nn.Linear(3, 4)
        step, optimizer = make(model)
    wholeop.export(step, x, tmp_path, model=model, optimizer=optimizer)
    loaded, eager = wholeop.load(tmp_path, state=real.state_dict()), make(real)[0]
    for _ in range(2):
        loaded(x), eager(x)
    torch.testing.assert_close(loaded.state_dict()["weight"], real.weight.detach())


def test_the_module_donates_its_state_and_no_argument(exported):
    client = jax.extend.backend.get_backend("cpu")
    program = client.compile_and_load(
        (exported / "step.mlir").read_text(),
        client.local_devices()[:1],
        xla_client.CompileOptions(),
    )
    results = json.loads((exported / "manifest.json").read_text())["results"]
    changed = sum(4 * torch.Size(e["shape"]).numel() for e in results if "replaces" in e)
    assert program.get_compiled_memory_stats().alias_size_in_bytes == changed


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_recomputation_waits_behind_barriers(tmp_path, use_reentrant):
    model = nn.ModuleList(nn.Sequential(nn.Linear(4, 9), nn.GELU(), nn.Linear(9, 4)) for _ in "abc")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        x = x.clone().requires_grad_()
        for block in model:
            x = checkpoint(block, x, use_reentrant=use_reentrant)
        x.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return x.detach()

    x = torch.randn(5, 4)
    wholeop.export(step, x, tmp_path, model=model, optimizer=optimizer)
    text = (tmp_path / "step.mlir").read_text()
    assert text.count('"composite.gelu" ') == 6
    assert text.count("optimization_barrier") >= 3
    loaded = wholeop.load(tmp_path)
    for _ in range(2):
        torch.testing.assert_close(loaded(x), step(x))

"""Exports with several optimizers, with accumulation, and for batches of many kinds."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from tiny import Trainer
from torch import nn

import wholeop


def network():
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 4))
    model.unused = nn.Parameter(torch.ones(3))
    return model


def assert_same_model(step, model, **tolerances):
    state = step.state_dict()
    expected = dict(model.state_dict())
    torch.testing.assert_close({name: state[name] for name in expected}, expected, **tolerances)


def test_muon_beside_adamw(tmp_path):
    model = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 4))
    matrices, others = ([p for p in model.parameters() if p.dim() == rank] for rank in (2, 1))
    optimizers = [torch.optim.Muon(matrices, lr=1e-3), torch.optim.AdamW(others, lr=0.1)]

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    x = torch.randn(5, 6)
    wholeop.export(step, x, tmp_path, model=model, optimizer=optimizers)
    loaded = wholeop.load(tmp_path)
    counts = {each["name"]: each["count"] for each in loaded.manifest["composites"]}
    assert counts["composite.muon"] == counts["composite.adamw"] == 2
    optimizers[1].param_groups[0]["lr"] = 0.05
    for _ in range(2):
        # Muon's update is in bfloat16, and has the size of its rate.
        torch.testing.assert_close(loaded(x, lr=[1e-3, 0.05]), step(x), rtol=0, atol=1e-3 * 2**-5)
    assert_same_model(loaded, model, rtol=0, atol=1e-3 * 2**-4)
    assert loaded.state_dict()["optimizer.1.state.0.bias.step"] == 2
    with pytest.raises(ValueError, match="AdamW that was not given"):
        wholeop.export(step, x, tmp_path, model=model, optimizer=optimizers[:1])


class Accumulation:
    def __init__(self, make=lambda parameters: torch.optim.AdamW(parameters, lr=0.01, eps=1e-3)):
        self.model = network()
        self.optimizer = make(self.model.parameters())

    def step(self, x):
        loss = self.model(x).square().mean() / 2
        loss.backward()
        return loss.detach()

    def update(self):
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def export(self, path, step=None, **more):
        settings = {"model": self.model, "optimizer": self.optimizer, "update": self.update}
        wholeop.export(step or self.step, torch.randn(5, 6), path, **settings | more)


def test_accumulation_over_batches_of_two_sizes(tmp_path):
    run = Accumulation()
    run.export(tmp_path, more_args=[torch.randn(3, 6)])
    assert all(p.grad is None for p in run.model.parameters())
    loaded = wholeop.load(tmp_path)
    assert list(loaded.manifest["other_programs"]) == ["step_1", "update"]
    assert "optimizer_state" not in {entry["role"] for entry in loaded.manifest["inputs"]}
    for sizes in ([5, 3], [3], [5, 5, 3]):
        loaded.load_state_dict(loaded.state_dict())
        with pytest.raises(RuntimeError, match="needs gradients"):
            loaded.update()
        for x in (torch.randn(size, 6) for size in sizes):
            torch.testing.assert_close(loaded(x), run.step(x))
        resumed = wholeop.load(tmp_path, state=loaded.state_dict()) if len(sizes) == 1 else None
        norm = run.update()
        torch.testing.assert_close(loaded.update(), norm)
        if resumed:
            torch.testing.assert_close(resumed.update(), norm)
        assert_same_model(loaded, run.model)
    with pytest.raises(ValueError, match=r"like none of the 2 .*\n.*\[5, 6\].*\n.*\[3, 6\]"):
        loaded(torch.randn(4, 6))

    first, last = (load_file(tmp_path / f"{x}sample.safetensors") for x in ("", "update."))
    assert last["0.weight.grad"].any()
    assert last["0.weight.grad"].equal(first["results.0.weight.grad"])
    assert not last["results.0.weight.grad"].any()


def test_what_accumulation_refuses(tmp_path):
    run = Accumulation()
    with pytest.raises(ValueError, match=r"must call backward\(\)"):
        run.export(tmp_path, lambda x: run.model(x).sum())
    with pytest.raises(ValueError, match=r"optimizer.step\(\) belongs in the update"):
        run.export(tmp_path, lambda x: (run.step(x), run.update()))

    def uneven(x):
        (run.model(x).sum() + (run.model.unused.sum() if len(x) == 3 else 0)).backward()

    with pytest.raises(ValueError, match=r"only some of the batches fill unused\.grad"):
        run.export(tmp_path, uneven, more_args=[torch.randn(3, 6)])

    class FromGradient(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
                p.sub_(self.state[p].setdefault("first", p.grad.clone()))

    with pytest.raises(ValueError, match="starts its 'first' from a gradient"):
        Accumulation(lambda parameters: FromGradient(parameters, {})).export(tmp_path)


def test_complex_parameters(tmp_path):
    model = nn.Linear(3, 2, dtype=torch.complex64)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)

    def step(x):
        model(x).abs().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    x = torch.randn(4, 3, dtype=torch.complex64)
    wholeop.export(step, x, tmp_path, model=model, optimizer=optimizer)
    loaded = wholeop.load(tmp_path)
    for _ in range(2):
        loaded(x), step(x)
    assert_same_model(loaded, model)


def test_a_batch_picks_the_program_whose_guards_it_passes(tmp_path):
    def step(x, flags):
        return x + 1 if flags.all() else x - 1

    x, on = torch.zeros(2), torch.tensor([True, True])
    wholeop.export(step, (x, on), tmp_path)
    with pytest.raises(wholeop.GuardError, match=r"(?s)test_recipes.py:\d+.*more_args="):
        wholeop.load(tmp_path)(x, ~on)
    wholeop.export(step, (x, on), tmp_path, more_args=[(x, ~on)], guards=False)
    loaded = wholeop.load(tmp_path)
    assert [entry["role"] for entry in loaded.manifest["results"]] == ["output"]
    assert [loaded(x, flags)[0].item() for flags in (on, ~on)] == [1, -1]


def test_one_module_takes_padded_and_full_batches(exported):
    trainer, step = Trainer(), wholeop.load(exported)
    ids, full = trainer.batch()
    for mask in (full.index_fill(1, torch.tensor(5), 0), full, full.tril(3)):
        torch.testing.assert_close(step(ids, mask), trainer.step(ids, mask))


def test_a_product_gets_its_kernel(tmp_path):
    weight = nn.Linear(40, 48, bias=False)
    for dtype in (torch.float32, torch.bfloat16):
        layer, x = copy.deepcopy(weight).to(dtype), torch.randn(2, 20, 40, dtype=dtype)
        step = lambda x, layer=layer: layer(x) @ layer(x).mT  # noqa: E731
        wholeop.export(step, x, tmp_path, model=layer)
        loaded = wholeop.load(tmp_path)
        wholeop.reset_metrics()
        torch.testing.assert_close(loaded(x), step(x).detach())
        assert wholeop.metrics().kernels["mm"] == 3
        with wholeop.kernel("composite.mm")(lambda a, b: (a @ b) * 0):
            assert not loaded(x).any()

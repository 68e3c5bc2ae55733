"""Loops that never sync, long chains, and activation checkpointing."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import wholeop
from support import DEVICE, sample
from wholeop.engine import xla


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))


def evaluate(model, data, device):
    with torch.no_grad():
        return sum(model(batch.to(device)).sum() for batch in data.split(4))


def evaluate_slices(model, data, device):
    data = data.to(device)
    with torch.no_grad():
        return sum(model(data[i : i + 4]).sum() for i in range(0, len(data), 4))


def evaluate_into_rows(model, data, device):
    found = torch.zeros(len(data), 4, device=device)
    with torch.no_grad():
        for i in range(0, len(data), 4):
            found[i : i + 4] = model(data[i : i + 4].to(device))
    return found


def evaluate_with_gradients_on(model, data, device):
    return sum(model(batch.to(device)).sum().detach() for batch in data.split(4))


def accumulate(model, data, device):
    for batch in data.split(4):
        (model(batch.to(device)).square().mean() / 100).backward()
    return model[0].weight.grad


def add_up_without_weights(model, data, device):
    return sum(row.to(device).abs() for row in data)


def fill_a_ring_buffer(model, data, device):
    ring = torch.zeros(16, 8, device=device)
    for i, row in enumerate(data.repeat(2, 1)):
        ring[i % 16] = row
    return ring


def evaluate_after_an_interrupted_step(model, data, device):
    with pytest.raises(ZeroDivisionError):
        torch.optim.SGD(model.parameters()).step(lambda: 1 / 0)
    return evaluate(model, data, device)


@pytest.mark.compiled
@pytest.mark.parametrize(
    "loop",
    [
        evaluate,
        evaluate_slices,
        evaluate_into_rows,
        evaluate_with_gradients_on,
        evaluate_after_an_interrupted_step,
        accumulate,
        fill_a_ring_buffer,
        add_up_without_weights,
    ],
)
def test_a_loop_with_no_sync_reuses_small_programs(loop):
    model, data = network(), sample(1200, 8)
    expected = loop(copy.deepcopy(model), data, "cpu")
    wholeop.sync()
    with wholeop.options(strict=True):
        found = loop(model.to(DEVICE), data, DEVICE).cpu()
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
    assert wholeop.metrics().compiles <= 5
    assert wholeop.metrics().executions >= 30


def test_a_loop_that_reads_each_turn_is_not_cut_elsewhere():
    model = network().to(DEVICE)
    wholeop.sync()
    wholeop.reset_metrics()
    with torch.no_grad():
        for _ in range(50):
            model(sample(4, 8).to(DEVICE)).sum().item()
    assert wholeop.metrics().executions == 50


@pytest.mark.parametrize("reads", [0, 1, 2])
def test_what_piles_up_beside_reads_is_cut(reads):
    model, total = network().to(DEVICE), torch.zeros((), device=DEVICE)
    x = sample(4, 8).to(DEVICE)
    with torch.no_grad():
        for _ in range(5):
            model(x).sum().item()
        for _ in range(400):
            total = total + model(x).sum()
            for _ in range(reads):
                (x * 2).sum().item()
        assert wholeop.stablehlo(total).count("\n") < 1000
        torch.testing.assert_close(total, 400 * model(x).sum(), rtol=1e-4, atol=0)


def test_large_batches_do_not_pile_up():
    batch = sample(4 << 20)
    total = torch.zeros((), device=DEVICE)
    wholeop.sync()
    wholeop.reset_metrics()
    for _ in range(16):
        total += batch.to(DEVICE).amax()
    assert wholeop.metrics().executions > 0
    torch.testing.assert_close(total.cpu(), 16 * batch.amax())


def test_a_deep_model_and_a_recurrence_in_training_stay_whole():
    deep = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.GELU()) for _ in range(200)))
    cell, x = nn.Linear(4, 4).to(DEVICE), sample(2, 4).to(DEVICE)
    wholeop.sync()
    wholeop.reset_metrics()
    with torch.no_grad():
        y = deep.to(DEVICE)(x)
    for _ in range(100):
        y = cell(y).tanh()
    assert wholeop.metrics().executions == 0


@pytest.mark.compiled
def test_a_chain_of_100_000_ops_runs_as_short_programs(programs):
    x = torch.zeros(3, dtype=torch.int64).to(DEVICE)
    for i in range(50_000):
        x = -x + i
    assert x.tolist() == [25_000] * 3
    assert wholeop.metrics().compiles <= 5
    assert max(text.count("stablehlo.negate") for text in programs) < 300


@pytest.mark.compiled
@pytest.mark.parametrize("view", [lambda x, i: x[:, i], lambda x, i: x[i : i + 2, 1::2].T])
def test_a_view_that_moves_keeps_its_program(view):
    expected = sample(9, 7)
    x = expected.to(DEVICE)
    for i in range(7):
        for tensor in (x, expected):
            view(tensor, i).mul_(view(tensor, 6 - i).sum())
        torch.testing.assert_close(x.cpu(), expected)
    assert wholeop.metrics().compiles <= 3


@pytest.mark.compiled
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_lowers_peak_memory_and_keeps_the_masks(use_reentrant, monkeypatch):
    needs = []
    run = xla.Engine.run

    def measured(self, program, *rest):
        sizes = program.stages[0].__self__.get_compiled_memory_stats()
        needs.append(sizes.temp_size_in_bytes + sizes.output_size_in_bytes)
        run(self, program, *rest)

    monkeypatch.setattr(xla.Engine, "run", measured)
    blocks = [
        nn.Sequential(nn.Linear(8, 256), nn.GELU(), nn.Dropout(), nn.Linear(256, 8)).to(DEVICE)
        for _ in range(8)
    ]
    data = sample(256, 8)

    def step(call):
        torch.manual_seed(1)
        needs.clear()
        y = x = data.to(DEVICE).requires_grad_()
        for block in blocks:
            y = y + call(block, y)
        y.square().mean().backward()
        return x.grad.cpu(), max(needs)

    expected, plain = step(lambda block, x: block(x))
    found, saving = step(lambda block, x: checkpoint(block, x, use_reentrant=use_reentrant))
    torch.testing.assert_close(found, expected)
    assert saving < plain / 2

"""Faults are planted in the simulated card. Verdicts are kept, so each test has its own sizes."""

import pytest
import torch
import torch.nn.functional as F

import wholeop
from gpu import simulated, triton_model
from support import DEVICE, outputs_and_gradients, sample
from wholeop.engine import clients

pytestmark = pytest.mark.compiled
FORWARD, BACKWARD = "scaled_dot_product_attention", "scaled_dot_product_attention_backward"
right_attention, right_launch = simulated.cudnn_attention, triton_model.launch


def ignoring_causality(target, config, *rest):
    return right_attention(target, config | {"mask_type": "NO_MASK"}, *rest)


def with_a_scale_a_tenth_off(target, config, *rest):
    return right_attention(target, config | {"fmha_scale": config["fmha_scale"] * 1.1}, *rest)


def with_logarithms_to_base_two(target, *rest):
    found = right_attention(target, *rest)
    return found if "Backward" in target else [found[0], found[1] * 1.4427, found[2]]


def with_a_wrong_last_key(target, *rest):
    found = right_attention(target, *rest)
    if "Backward" in target:
        found[2] = found[2].at[-1, -1, -1].set(0)
    return found


def refusing(*_):
    raise RuntimeError("INTERNAL: No execution plans support the graph")


FAULTS = [
    (ignoring_causality, [FORWARD, BACKWARD], "differs from the decomposition"),
    (with_a_scale_a_tenth_off, [FORWARD, BACKWARD], "differs from the decomposition"),
    (with_logarithms_to_base_two, [FORWARD], "differs from the decomposition"),
    (with_a_wrong_last_key, [BACKWARD], "differs from the decomposition"),
    (refusing, [FORWARD, BACKWARD], "No execution plans"),
]


def assert_right(function, inputs):
    found = outputs_and_gradients(function, inputs, DEVICE)
    for actual, wanted in zip(found, outputs_and_gradients(function, inputs, "cpu"), strict=True):
        torch.testing.assert_close(actual, wanted, rtol=0, atol=2**-5 * wanted.abs().max().item())


def assert_declined(function, inputs, names, reason):
    assert_right(function, inputs)
    metrics = wholeop.metrics()
    assert [name for name in names if reason in metrics.declined.get(name, "")] == names
    assert not set(names) & set(metrics.kernels)


def attend(*x):
    return F.scaled_dot_product_attention(*x, is_causal=True)


@pytest.mark.parametrize("number", range(len(FAULTS)), ids=[each[0].__name__ for each in FAULTS])
def test_our_kernel_takes_the_place_of_a_wrong_cudnn(number, monkeypatch, caplog):
    fault, names, reason = FAULTS[number]
    monkeypatch.setattr(simulated, "cudnn_attention", fault)
    inputs = [sample(1, 2, 16 + number, 16, dtype=torch.bfloat16) for _ in range(3)]
    # The verdicts stand for the second program.
    for function in (attend, lambda *x: attend(*x) * 2):
        wholeop.reset_metrics()
        assert_right(function, inputs)
        assert set(wholeop.metrics().kernels) == {FORWARD, BACKWARD}
        assert len(caplog.messages) == len(names)
    for name, message in zip(names, caplog.messages, strict=True):
        assert f"{name} is not used" in message
        assert reason in message


def test_attention_that_skips_tiles_is_declined(monkeypatch):
    def short(text, grid, *rest):
        return right_launch(text, (grid[0] - 1, *grid[1:]), *rest)

    monkeypatch.setattr(triton_model, "launch", short)
    inputs = [sample(1, 2, 70, 16) for _ in range(3)]
    assert_declined(attend, inputs, [FORWARD, BACKWARD], "differs from the decomposition")


def test_a_card_with_little_shared_memory_gets_small_tiles(monkeypatch, caplog):
    def cramped(text, *rest):
        if "tensor<64x" in text:
            raise RuntimeError("RESOURCE_EXHAUSTED: Shared memory size limit exceeded")
        return right_launch(text, *rest)

    monkeypatch.setattr(triton_model, "launch", cramped)
    assert_right(attend, [sample(1, 2, 71, 16) for _ in range(3)])
    assert (set(wholeop.metrics().kernels), caplog.messages) == ({FORWARD, BACKWARD}, [])


def test_a_grouped_product_that_skips_tiles_is_declined(monkeypatch):
    def short(text, grid, *rest):
        return right_launch(text, (grid[0], grid[1] - 1, grid[2]), *rest)

    def multiply(x, weights):
        return torch._grouped_mm(x, weights, torch.tensor([40], dtype=torch.int32).to(x.device))

    monkeypatch.setattr(triton_model, "launch", short)
    inputs = [sample(*shape, dtype=torch.bfloat16) for shape in [(40, 8), (1, 8, 16)]]
    assert_declined(multiply, inputs, ["grouped_mm"], "differs from the decomposition")


def test_a_step_that_fits_only_in_pieces_is_refused_and_loses_nothing(monkeypatch):
    """The pool has taken all the card, in pieces of 100 MiB."""
    stats, allocates = simulated.Simulated.memory_stats, clients.Client.allocates
    tried = []

    def in_pieces(client, size):
        tried.append(size)
        return size <= 100 * 2**20 and allocates(client, size)

    monkeypatch.setattr(clients.Client, "allocates", in_pieces)
    monkeypatch.setattr(
        simulated.Simulated, "memory_stats", lambda x: stats(x) | {"pool_bytes": simulated.MEMORY}
    )
    weight = torch.ones(256, 256).to(DEVICE)

    def step(rows):
        hidden = torch.rand(rows, 256, device=DEVICE)
        weight.add_((hidden.T @ hidden).sign())
        del hidden
        wholeop.sync()

    for _ in range(3):
        step(80_000)
    assert len(tried) == 1
    with pytest.raises(torch.OutOfMemoryError):
        step(160_000)
    assert weight.unique().tolist() == [4]

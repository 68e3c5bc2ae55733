"""The CUDA kernels against eager PyTorch. It runs on a card, and in CI on the simulated one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholeop
from gpu import steps
from gpu.comparing import ATTENTION, assert_near_eager_and_decomposition, in_halves
from support import DEVICE, sample


@pytest.mark.parametrize(
    ("ends", "is_transposed", "dtype"),
    in_halves(
        ([8, 8, 304, 328], False),
        ([8, 8, 304, 328], True),
        ([0, 0, 0, 328], True),
        ([128, 256, 320, 328], False),
    ),
    ids=str,
)
def test_a_grouped_product(ends, is_transposed, dtype):
    """Its gradients are the kernel's other forms."""

    def multiply(x, weights):
        offsets = torch.tensor(ends, dtype=torch.int32).to(x.device)
        return torch._grouped_mm(x, weights.mT if is_transposed else weights, offsets)

    shape = (4, 136, 72) if is_transposed else (4, 72, 136)
    inputs = [sample(328, 72, dtype=dtype), sample(*shape, dtype=dtype)]
    assert_near_eager_and_decomposition(multiply, inputs, ["grouped_mm"])


def test_a_grouped_product_by_columns():
    def multiply(weights, x):
        offsets = torch.tensor([16, 16, 152], dtype=torch.int32).to(x.device)
        return torch._grouped_mm(weights, x, offsets)

    inputs = [sample(3, 24, 40, dtype=torch.bfloat16), sample(40, 152, dtype=torch.bfloat16)]
    assert_near_eager_and_decomposition(multiply, inputs, ["grouped_mm"])


@pytest.mark.parametrize("factors", [{}, {"alpha": 0.5}, {"beta": 3}], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_half_layer_with_a_bias(dtype, factors):
    def layer(bias, x, weight):
        return F.layer_norm(F.gelu(torch.addmm(bias, x, weight, **factors)), [40])

    inputs = [sample(*shape, dtype=dtype) for shape in [(40,), (70, 24), (24, 40)]]
    assert_near_eager_and_decomposition(layer, inputs, [])


def test_a_float16_product_overflows_only_with_its_bias():
    x, bias = torch.full((8, 8), 100).half().to(DEVICE), torch.full((8,), -6e4).half().to(DEVICE)
    assert F.linear(x, x, bias).unique().tolist() == [20_000]


def test_rows_of_no_group_are_zeros():
    x, weights = (torch.ones(s, dtype=torch.bfloat16).to(DEVICE) for s in [(300, 8), (2, 8, 8)])
    found = torch._grouped_mm(x, weights, torch.tensor([3, 5], dtype=torch.int32).to(DEVICE))
    assert found[:, 0].tolist() == [8] * 5 + [0] * 295
    assert wholeop.metrics().kernels == {"grouped_mm": 1}


@pytest.mark.parametrize(
    ("family", "kernels"),
    [("llama", ATTENTION), ("experts", ["experts", "experts_backward", *ATTENTION])],
)
def test_a_model_trains_as_in_eager(family, kernels):
    model = steps.model(family, "tiny")
    tokens = torch.randint(model.config.vocab_size, (2, 64))

    def losses(device):
        step = steps.Step(copy.deepcopy(model).to(device), learning_rate=1e-2)
        return torch.stack([step(tokens) for _ in range(4)]).cpu()

    with wholeop.options(strict=True):
        found = losses(DEVICE)
    assert sorted(wholeop.metrics().kernels) == kernels, wholeop.metrics().declined
    assert found[-1] < 0.9 * found[0]
    torch.testing.assert_close(found, losses("cpu"), rtol=2e-2, atol=0)


def test_scalars_of_each_type_arrive():
    x = torch.ones(2).to(DEVICE)
    for turn, (real, whole) in enumerate([(0.1, 3), (-0.7, -(2**40) - 1), (1e-30, 2**62 + 5)]):
        results = [x * real, x.double() * real, x.long() + whole, x.bool() & bool(turn % 2)]
        wholeop.sync()
        expected = [torch.tensor(real).item(), real, 1 + whole, bool(turn % 2)]
        assert [y[0].item() for y in results] == expected


def test_a_steps_outputs_are_freed_with_their_tensors():
    size = 2**24
    wholeop.sync(wait=True)
    before = torch.accelerator.memory_allocated()
    result = torch.ones(2).to(DEVICE).repeat(size // 8).cumsum(0)
    assert torch.accelerator.memory_allocated() < before + size
    wholeop.sync(wait=True)
    assert torch.accelerator.memory_allocated() >= before + size
    result.add_(1)
    wholeop.sync()
    del result
    torch.ones(1).to(DEVICE).item()
    assert torch.accelerator.memory_allocated() < before + size
    assert torch.accelerator.max_memory_allocated() >= before + size
    torch.accelerator.reset_peak_memory_stats()
    assert torch.accelerator.max_memory_allocated() < before + size


def test_a_step_returns_before_it_has_run():
    layers = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8))).to(DEVICE)
    optimizer = torch.optim.SGD(layers.parameters(), 0.1)
    rows = 2**18 if torch.cuda.is_available() else 2**9
    is_ready = []
    for _ in range(3):
        layers(torch.rand(rows, 1024, device=DEVICE)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        is_ready.append(
            wholeop._native.read_shards(layers[0].weight._cdata, lambda x: x.is_ready())
        )
        wholeop.sync(wait=True)
        assert wholeop._native.read_shards(layers[0].weight._cdata, lambda x: x.is_ready())
    assert not all(is_ready)


def test_deterministic_algorithms_repeat_exactly():
    table = nn.Embedding(4, 64).to(DEVICE)
    indices, weights = torch.randint(4, (2**15,)).to(DEVICE), sample(2**15, 64).to(DEVICE)
    torch.use_deterministic_algorithms(True)
    try:
        found = [
            torch.autograd.grad(table(indices), table.weight, weights)[0].cpu() for _ in range(3)
        ]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(each, found[0]) for each in found)

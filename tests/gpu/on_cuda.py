"""The CUDA kernels against eager PyTorch. It runs on a card, and in CI on the simulated one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholeop
from gpu import steps
from support import DEVICE, INF, outputs_and_gradients, rotating, sample

ATTENTION = ["scaled_dot_product_attention", "scaled_dot_product_attention_backward"]


def in_halves(*cases):
    """Each case in bfloat16, and in float16 on a card or in a rotating share."""
    others = cases if torch.cuda.is_available() else rotating(cases, "float16")
    return [(*x, torch.bfloat16) for x in cases] + [(*x, torch.float16) for x in others]


def assert_near_eager_and_decomposition(function, inputs, kernels):
    """Within four roundings of the largest element."""
    expected = outputs_and_gradients(function, inputs, "cpu")
    with wholeop.options(strict=True, kernels=False):
        decomposed = outputs_and_gradients(function, inputs, DEVICE)
    wholeop.reset_metrics()
    with wholeop.options(strict=True):
        found = outputs_and_gradients(function, inputs, DEVICE)
    assert sorted(wholeop.metrics().kernels) == kernels, wholeop.metrics().declined
    for reference in (expected, decomposed):
        for actual, wanted in zip(found, reference, strict=True):
            tolerance = 4 * torch.finfo(wanted.dtype).eps * wanted.abs().max().item()
            torch.testing.assert_close(actual, wanted, rtol=0, atol=tolerance)


def heads(dtype, queries=48, keys=48, key_heads=4, value_width=16):
    shapes = (4, queries, 16), (key_heads, keys, 16), (key_heads, keys, value_width)
    return [sample(2, *shape, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("sizes", "keywords", "dtype"),
    in_halves(
        ({}, {}),
        ({}, {"is_causal": True, "scale": 0.7}),
        ({"key_heads": 2}, {"is_causal": True, "enable_gqa": True}),
        ({"queries": 21, "keys": 77}, {}),
        ({"queries": 600, "keys": 600}, {"is_causal": True}),
    ),
    ids=str,
)
def test_attention(sizes, keywords, dtype):
    def attend(*inputs):
        return F.scaled_dot_product_attention(*inputs, **keywords)

    assert_near_eager_and_decomposition(attend, heads(dtype, **sizes), ATTENTION)


def masks(dtype):
    distance = torch.arange(48)[:, None] - torch.arange(48)
    window = (distance >= 0) & (distance < 8)
    padding = (torch.arange(48) >= torch.tensor([[0], [5]]))[:, None, None]
    lowest = torch.finfo(dtype).min
    return {
        "window": window,
        "padding": padding,
        "rows that see nothing": window & padding,
        "rows at the lowest number": torch.where(window & padding, 0, lowest).to(dtype),
        "both kinds of hiding": torch.where(window, torch.where(padding, 0, lowest), -INF).to(
            dtype
        ),
        "bias for each head": sample(1, 4, 48, 48, dtype=dtype),
    }


@pytest.mark.parametrize(("name", "dtype"), in_halves(*zip(masks(torch.float16))), ids=str)
def test_attention_with_a_mask(name, dtype):
    mask = masks(dtype)[name]

    def attend(*inputs):
        return F.scaled_dot_product_attention(*inputs, mask.to(inputs[0].device))

    assert_near_eager_and_decomposition(attend, heads(dtype), ATTENTION)


@pytest.mark.parametrize("shape", [(1, 4, 48, 48), (1, 4, 1, 48)], ids=str)
def test_attention_with_a_learned_bias(shape):
    bias = sample(*shape, dtype=torch.bfloat16)
    bias[0, 1, 0] = torch.finfo(bias.dtype).min
    inputs = [*heads(torch.bfloat16), bias]
    assert_near_eager_and_decomposition(F.scaled_dot_product_attention, inputs, ATTENTION)


def test_attention_that_is_spelled_out():
    def attend(query, key, value):
        return (query @ key.transpose(2, 3) * 0.25).softmax(-1) @ value

    assert_near_eager_and_decomposition(attend, heads(torch.bfloat16), ATTENTION)


@pytest.mark.parametrize(
    ("dtype", "width", "dropout", "reason"),
    [
        (torch.float32, 16, 0, "only bfloat16 and float16"),
        (torch.bfloat16, 12, 0, "a multiple of 8"),
        (torch.bfloat16, 16, 0.5, "other numbers"),
    ],
)
def test_what_cudnn_cannot_do_is_declined(dtype, width, dropout, reason):
    x = sample(1, 2, 8, width, dtype=dtype).to(DEVICE)
    assert F.scaled_dot_product_attention(x, x, x, dropout_p=dropout).isfinite().all()
    assert reason in wholeop.metrics().declined[ATTENTION[0]]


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

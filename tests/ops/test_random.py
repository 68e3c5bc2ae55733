"""Random ops have eager's distributions, and follow the device's generator."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import wholeop
from support import DEVICE, NAN, sample

COUNT = 200_000
# Five standard errors of the mean of COUNT draws with unit variance.
MARGIN = 5 / COUNT**0.5


@pytest.fixture(autouse=True)
def _strict():
    with wholeop.options(strict=True):
        yield


def draw():
    return torch.rand(8, device=DEVICE).cpu()


@pytest.mark.parametrize("p", [0.1, 0.75])
def test_dropout_scales_what_it_keeps_and_backward_uses_the_same_mask(p):
    x = torch.ones(COUNT, device=DEVICE, requires_grad=True)
    y = F.dropout(x, p)
    y.sum().backward()
    y = y.detach().cpu()
    assert y.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
    assert (y == 0).float().mean().item() == pytest.approx(p, abs=MARGIN / 2)
    torch.testing.assert_close(x.grad.cpu(), y)


def test_dropout_keeps_nan_where_it_drops():
    assert F.dropout(torch.full((64,), NAN, device=DEVICE), 0.5).cpu().isnan().all()


def test_masks_are_uncorrelated_across_calls_and_neighbours():
    ones = torch.ones(COUNT, device=DEVICE)
    first, second = (F.dropout(ones, 0.5).cpu() - 1 for _ in range(2))
    for a, b in [(first, second), (first[1:], first[:-1]), (first[768:], first[:-768])]:
        assert abs((a * b).mean().item()) < MARGIN


def test_distributions():
    uniform = torch.empty(COUNT, device=DEVICE).uniform_(-1, 3).cpu()
    assert -1 <= uniform.min() < -0.99
    assert 2.99 < uniform.max() < 3
    assert uniform.mean().item() == pytest.approx(1, abs=2 * MARGIN)
    normal = (torch.empty(COUNT, device=DEVICE).normal_(2, 3).cpu() - 2) / 3
    assert normal.mean().item() == pytest.approx(0, abs=MARGIN)
    assert normal.std().item() == pytest.approx(1, abs=MARGIN)
    assert (normal.abs() < 1).float().mean().item() == pytest.approx(0.6827, abs=MARGIN / 2)
    coins = torch.empty(COUNT, device=DEVICE).bernoulli_(0.2).cpu()
    assert coins.mean().item() == pytest.approx(0.2, abs=MARGIN / 2)
    assert torch.rand(COUNT, dtype=torch.bfloat16, device=DEVICE).cpu().max() < 1


def test_seed_and_state_decide_the_numbers():
    torch.manual_seed(7)
    first = draw()
    state = torch.wholeop.get_rng_state()
    second = draw()
    assert not torch.equal(first, second)
    torch.wholeop.set_rng_state(state)
    assert torch.equal(draw(), second)
    torch.manual_seed(7)
    assert torch.equal(draw(), first)


def test_the_cpu_generator_is_left_alone():
    state = torch.get_rng_state()
    F.dropout(torch.ones(3, 1, 7, device=DEVICE), 0.123).cpu()
    assert torch.equal(torch.get_rng_state(), state)


def test_checkpointing_redraws_the_same_mask():
    x = torch.ones(256, device=DEVICE, requires_grad=True)
    y = checkpoint(lambda x: F.dropout(x, 0.5), x, use_reentrant=False)
    y.sum().backward()
    assert torch.equal(x.grad.cpu(), y.detach().cpu())


def test_attention_dropout_differentiates_the_mask_that_it_drew():
    inputs = [sample(2, 2, 6, 4), sample(2, 2, 6, 4), sample(2, 2, 6, 6)]
    cotangent = sample(2, 2, 6, 6)

    def attend(query, key, value):
        torch.manual_seed(3)
        return F.scaled_dot_product_attention(query, key, value, dropout_p=0.4)

    leaves = [x.to(DEVICE).requires_grad_() for x in inputs]
    # With the identity for values, the output is the dropped weights.
    kept = attend(*leaves[:2], torch.eye(6).expand(2, 2, 6, 6).to(DEVICE)).detach().cpu() != 0
    assert 0.4 < kept.float().mean() < 0.8
    found = attend(*leaves)
    found.backward(cotangent.to(DEVICE))

    query, key, value = (x.requires_grad_() for x in inputs)
    expected = ((query @ key.mT / 2).softmax(-1) * kept / 0.6) @ value
    expected.backward(cotangent)
    torch.testing.assert_close(
        [found.cpu(), *(x.grad.cpu() for x in leaves)], [expected, *(x.grad for x in inputs)]
    )

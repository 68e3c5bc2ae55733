"""Windows, documents, caps and sinks, and that skipping hidden keys changes no result."""

import re

import pytest
import torch
import torch.nn.functional as F

import wholeop
from current_layers import and_gradients
from support import DEVICE, INF, NAN

pytestmark = pytest.mark.both_ways

KERNELS = {"scaled_dot_product_attention", "scaled_dot_product_attention_backward"}
LENGTH = 600
LOWEST = torch.finfo(torch.float32).min


def places(like):
    numbers = torch.arange(like.shape[2], device=like.device)
    return numbers[:, None], numbers[None, :]


def window(like, _):
    query, key = places(like)
    return (key <= query) & (key > query - 130)


def by_logic(like, _):
    query, key = places(like)
    return torch.logical_or(key > query, key < query - 9).logical_not().logical_and(key >= 0) * (
        key <= query
    )


def around(like, _):
    query, key = places(like)
    return (query - key).abs() <= 70


def documents(like, labels):
    query, key = places(like)
    return (labels[:, None, :, None] == labels[:, None, None, :]) & (query >= key)


def padded_window(like, labels):
    """The first queries of a sample see no key."""
    return window(like, labels) & (labels > 0)[:, None, None, :]


def scattered(like, labels):
    """A segment comes back after others."""
    return (labels % 2)[:, None, :, None] == (labels % 2)[:, None, None, :]


def by_position(like, labels, spacing=1):
    """Each document counts from a number of its own, which only an int64 holds."""
    positions = torch.arange(like.shape[2], device=like.device) * spacing + 2**40 - labels * 300
    query, key = positions[:, None, :, None], positions[:, None, None, :]
    return (
        (key <= query) & (key > query - 130) & (labels[:, None, :, None] == labels[:, None, None])
    )


def by_spread_position(like, labels):
    return by_position(like, labels, spacing=3)


def by_repeating_position(like, labels):
    positions = (torch.arange(like.shape[2], device=like.device) * 7 + labels) % 250
    return (positions[:, None, :, None] - positions[:, None, None, :]).abs() < 20


def triangles(like, _):
    ones = torch.ones(like.shape[2], like.shape[2], dtype=torch.bool, device=like.device)
    return ~(ones.triu(1) | ones.tril(-200))


MASKS = {
    window: {"window_left": "129", "window_right": "0"},
    by_logic: {"window_left": "9", "window_right": "0"},
    around: {"window_left": "70", "window_right": "70"},
    documents: {"window_right": "0"},
    padded_window: {"window_left": "129", "window_right": "0"},
    scattered: {},
    by_position: {"window_left": "129", "window_right": "0"},
    by_spread_position: {"window_left": "129", "window_right": "0"},
    by_repeating_position: {"window_left": "19", "window_right": "19"},
    triangles: {"window_left": "199", "window_right": "0"},
}


def random_inputs():
    lengths = torch.tensor([[90, 1, 330, 179], [0, 257, 256, 87]])
    labels = torch.stack([torch.arange(4).repeat_interleave(each) for each in lengths])
    return [torch.randn(2, 2, LENGTH, 8) for _ in range(3)] + [labels]


def fused(mask):
    return lambda q, k, v, labels: F.scaled_dot_product_attention(q, k, v, mask(q, labels))


def spelled(mask, softcap=None, hidden=LOWEST):
    def attend(q, k, v, labels, sinks=None):
        scores = q @ k.mT * 0.4
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        zero = torch.zeros((), dtype=q.dtype, device=q.device)
        scores = scores + torch.where(mask(q, labels), zero, hidden)
        if sinks is None:
            return scores.softmax(-1) @ v
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*q.shape[:3], 1)], -1)
        return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v

    return attend


@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_becomes_attributes_and_no_tensor(mask):
    results = and_gradients(fused(mask))(*(x.to(DEVICE) for x in random_inputs()))
    main = wholeop.stablehlo(results).partition("func.func private")[0]
    assert f"{LENGTH}x{LENGTH}" not in main
    assert main.count("version = 3") == 2
    assert dict(re.findall(r"(window_\w+) = (\d+)", main)) == MASKS[mask]


@pytest.mark.parametrize("mask", MASKS)
def test_masks_of_each_kind(mask, check_accuracy):
    check_accuracy(and_gradients(fused(mask)), random_inputs(), KERNELS)


def test_a_mask_that_mixes_positions_and_numbers(check_accuracy):
    def mask(like, labels):
        return by_repeating_position(like, labels) & window(like, labels)

    check_accuracy(and_gradients(fused(mask)), random_inputs(), KERNELS)


@pytest.mark.parametrize("mask", [padded_window, documents])
@pytest.mark.parametrize("hidden", [-1e30, -INF])
def test_a_dense_mask(mask, hidden, dtype, check_accuracy):
    *tensors, labels = random_inputs()
    given = torch.where(mask(tensors[0], labels), torch.randn(LENGTH), hidden)
    given[..., 0] = 0

    def attend(q, k, v, dense):
        return F.scaled_dot_product_attention(q, k, v, dense)

    check_accuracy(and_gradients(attend), [*tensors, given], KERNELS, dtype)


@pytest.mark.parametrize("mask", [window, padded_window])
def test_a_soft_cap_and_sinks(mask, dtype, check_accuracy):
    function = and_gradients(spelled(mask, softcap=2.0, hidden=-1e35))
    check_accuracy(function, [*random_inputs(), torch.randn(2)], KERNELS, dtype)


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize("hidden", [LOWEST, -INF])
def test_a_query_that_sees_no_key(is_dense, hidden, check_extremes):
    with wholeop.options(raising="-attention_mask" if is_dense else True):
        check_extremes(and_gradients(spelled(padded_window, 3, hidden)), random_inputs(), KERNELS)


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize("place", [1, 2])
def test_a_hidden_nan_spreads_as_in_eager(is_dense, place, on_device):
    inputs = random_inputs()
    inputs[place][0, 1, 300, 2] = NAN
    function = and_gradients(spelled(window))
    with wholeop.options(raising="-attention_mask" if is_dense else True):
        found = on_device(function, inputs, KERNELS)
    torch.testing.assert_close(found, function(*inputs), equal_nan=True)


def test_a_score_that_overcomes_its_mask_is_not_skipped(on_device):
    inputs = random_inputs()
    inputs[0][:, :, 10], inputs[1][:, :, 500] = 100, 100

    def function(*given):
        return [spelled(window, hidden=-1e4)(*given)]

    (found,) = on_device(function, inputs, {"scaled_dot_product_attention"})
    torch.testing.assert_close(found[:, :, 10], inputs[2][:, :, 500])


def test_dropout_draws_the_mask_of_the_decomposition(on_device):
    def dropping(q, k, v, labels):
        torch.manual_seed(5)
        return F.scaled_dot_product_attention(q, k, v, documents(q, labels), dropout_p=0.3)

    inputs = random_inputs()
    found, expected = (on_device(and_gradients(dropping), inputs, k) for k in (KERNELS, set()))
    torch.testing.assert_close(found, expected)


def test_a_causal_mask_alone_stays_version_1():
    q, k, v, _ = (x.to(DEVICE) for x in random_inputs())
    text = wholeop.stablehlo(F.scaled_dot_product_attention(q, k, v, torch.ge(*places(q))))
    assert "version = 1" in text
    assert "window" not in text

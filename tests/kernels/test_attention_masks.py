"""Windows, documents, caps and sinks, and that skipping hidden keys changes no result."""

import re

import pytest
import torch
import torch.nn.functional as F

import wholeop
from attention_masks import (
    LENGTH,
    LOWEST,
    MASKS,
    by_repeating_position,
    documents,
    fused,
    padded_window,
    places,
    random_inputs,
    spelled,
    window,
)
from current_layers import and_gradients
from support import DEVICE, INF, NAN

pytestmark = pytest.mark.both_ways

KERNELS = {"scaled_dot_product_attention", "scaled_dot_product_attention_backward"}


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

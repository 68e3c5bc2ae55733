from math import inf, nan

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attention

import wholeop
from support import DEVICE

pytestmark = pytest.mark.both_ways

KERNELS = {"scaled_dot_product_attention", "scaled_dot_product_attention_backward"}


def random_inputs(batch=2, heads=4, key_heads=4, queries=37, keys=45, width=24, value_width=24):
    """The output gradient, the query, the key and the value."""
    return [
        torch.randn(batch, heads, queries, value_width),
        torch.randn(batch, heads, queries, width),
        torch.randn(batch, key_heads, keys, width),
        torch.randn(batch, key_heads, keys, value_width),
    ]


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [
        {"queries": 1, "keys": 3, "width": 1, "value_width": 1},
        {"key_heads": 2, "value_width": 7},
        {"batch": 1, "heads": 2, "key_heads": 1, "queries": 301, "keys": 531, "width": 67},
        {"batch": 1, "heads": 1, "key_heads": 1, "queries": 531, "keys": 301},
    ],
    ids=str,
)
def test_attention_is_accurate(sizes, is_causal, dtype, with_gradients, check_accuracy):
    function = with_gradients(lambda *x: attention(*x, is_causal=is_causal, enable_gqa=True))
    check_accuracy(function, random_inputs(**sizes), KERNELS, dtype)


@pytest.mark.parametrize(
    "shape", [(101, 270), (2, 1, 1, 270), (1, 4, 101, 270), (2, 4, 101, 270)], ids=str
)
def test_a_bias_and_its_gradient(shape, dtype, with_gradients, check_accuracy):
    function = with_gradients(lambda *x: attention(*x, scale=0.1, enable_gqa=True))
    inputs = [*random_inputs(key_heads=2, queries=101, keys=270), torch.randn(shape)]
    check_accuracy(function, inputs, KERNELS, dtype)


def test_a_bias_that_is_the_same_for_all_keys_changes_nothing(with_gradients, check_extremes):
    check_extremes(with_gradients(attention), [*random_inputs(), torch.randn(2, 1, 37, 1)], KERNELS)


def with_idle_queries():
    """In blocks of queries, the zeros lie at the start, at the end, within, and all over."""
    inputs = random_inputs(key_heads=2, queries=290, keys=70, value_width=7)
    inputs[0][0, :, 1:], inputs[0][1, 0, :151], inputs[0][1, 1, 20:80], inputs[0][1, 2] = 0, 0, 0, 0
    return inputs


@pytest.mark.parametrize("is_causal", [False, True])
def test_queries_whose_gradient_is_zero(is_causal, dtype, with_gradients, check_accuracy):
    function = with_gradients(lambda *x: attention(*x, is_causal=is_causal, enable_gqa=True))
    bias = [] if is_causal else [torch.randn(1, 4, 290, 70)]
    check_accuracy(function, [*with_idle_queries(), *bias], KERNELS, dtype)


@pytest.mark.parametrize("place", [1, 2, 3, 4], ids=["query", "key", "value", "mask"])
def test_a_gradient_of_zeros_still_meets_nan(place, with_gradients, check_extremes):
    inputs = [*with_idle_queries(), torch.zeros(2, 1, 290, 70)]
    inputs[place][0, 0, -1, 3] = nan
    function = with_gradients(lambda *x: attention(*x, enable_gqa=True), (0, 1, 2))
    check_extremes(function, inputs, KERNELS)


def test_idle_queries_keep_the_others_dropout_on_any_threads(
    with_gradients, on_device, set_threads
):
    def dropping(*inputs):
        torch.manual_seed(5)
        return attention(*inputs, dropout_p=0.3, enable_gqa=True)

    inputs, function = with_idle_queries(), with_gradients(dropping)
    found = on_device(function, inputs, KERNELS)
    torch.testing.assert_close(found, on_device(function, inputs, set()))
    set_threads(32)
    torch.testing.assert_close(on_device(function, inputs, KERNELS), found, rtol=0, atol=0)


@pytest.mark.parametrize("wanted", [(0,), (1,), (2,)], ids=str)
def test_only_some_gradients(wanted, with_gradients, check_accuracy):
    check_accuracy(with_gradients(attention, wanted), random_inputs(), KERNELS)


def test_masks_that_hide_whole_rows_and_blocks(with_gradients, check_extremes):
    mask = torch.rand(2, 1, 37, 600) < 0.7
    mask[0, 0, 3], mask[1, 0, :9, :530], mask[1, 0, 9:, 250:] = False, False, False
    check_extremes(with_gradients(attention), [*random_inputs(keys=600), mask], KERNELS)


def test_a_huge_finite_mask_over_a_whole_row(with_gradients, check_extremes):
    mask = torch.zeros(37, 45)
    mask[3] = torch.finfo(torch.float32).min
    function = with_gradients(attention, (0, 1, 2))
    check_extremes(function, [*random_inputs(value_width=7), mask], KERNELS)


@pytest.mark.parametrize("value", [inf, nan])
def test_an_extreme_query_spoils_only_its_row(value, check_extremes):
    _, query, *rest = random_inputs(keys=300, value_width=7)
    query[0, 1, 5, 2] = value
    check_extremes(lambda *x: [attention(*x)], [query, *rest], {"scaled_dot_product_attention"})


@pytest.mark.parametrize("p", [0.3, 1.0])
def test_dropout_draws_the_mask_of_the_decomposition(p, variant, with_gradients, on_device):
    def dropping(*inputs):
        torch.manual_seed(5)
        return attention(*inputs, dropout_p=p, is_causal=True, enable_gqa=True)

    inputs = random_inputs(key_heads=2, queries=290, keys=283)
    found, expected = (on_device(with_gradients(dropping), inputs, k) for k in (KERNELS, set()))
    torch.testing.assert_close(found, expected)


def test_heads_are_read_and_written_in_place(with_gradients, check_accuracy):
    def block(x):
        heads = (part.unflatten(2, (3, 8)).transpose(1, 2) for part in x.chunk(3, 2))
        return attention(*heads, is_causal=True).transpose(1, 2).flatten(2).sin()

    inputs = [torch.randn(2, 19, 24), torch.randn(2, 19, 72)]
    text = wholeop.stablehlo(block(inputs[1].to(DEVICE)), stage="final")
    assert "transpose" not in text
    assert "slice" not in text
    check_accuracy(with_gradients(block), inputs, KERNELS)

"""Attention's CUDA kernels against eager. It runs on a card, and in CI on the simulated one."""

import functools

import pytest
import torch
import torch.nn.functional as F

import attention_masks as structured
import wholeop
from gpu.comparing import (
    ATTENTION,
    assert_near_decomposition,
    assert_near_eager_and_decomposition,
    in_halves,
    on_this_card,
)
from support import DEVICE, INF, sample


def heads(dtype, queries=48, keys=48, key_heads=4, width=16, value_width=None):
    shapes = (4, queries, width), (key_heads, keys, width), (key_heads, keys, value_width or width)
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


SIZES = [
    {"queries": 256, "keys": 256, "width": 64},
    {"queries": 77, "keys": 150, "key_heads": 2, "width": 12},
    {"queries": 150, "keys": 70, "key_heads": 1, "width": 96, "value_width": 128},
    {"queries": 130, "keys": 130, "width": 256},
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("sizes", on_this_card(SIZES, "dropout"), ids=str)
def test_dropout_draws_the_decompositions_numbers(sizes, dtype):
    attend = functools.partial(
        F.scaled_dot_product_attention, dropout_p=0.3, is_causal=True, enable_gqa=True
    )
    assert_near_decomposition(attend, heads(dtype, **sizes), ATTENTION)


@pytest.mark.parametrize("sizes", on_this_card(SIZES, "float32"), ids=str)
def test_float32(sizes):
    attend = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
    assert_near_eager_and_decomposition(attend, heads(torch.float32, **sizes), ATTENTION)


@pytest.mark.parametrize("mask", on_this_card(structured.MASKS, "structured"))
def test_windows_documents_and_padding(mask):
    inputs = structured.random_inputs()
    assert_near_eager_and_decomposition(structured.fused(mask), inputs, ATTENTION)


@pytest.mark.parametrize(
    ("mask", "softcap", "hidden", "has_sinks"),
    on_this_card(
        [
            (structured.window, 5.0, structured.LOWEST, False),
            (structured.window, None, structured.LOWEST, True),
            (structured.padded_window, None, structured.LOWEST, False),
            (structured.padded_window, 5.0, structured.LOWEST, True),
            (structured.padded_window, None, -INF, False),
            (structured.documents, None, -3.0, False),
        ],
        "spelled",
    ),
)
def test_soft_caps_sinks_and_finite_masks(mask, softcap, hidden, has_sinks):
    inputs = structured.random_inputs() + [sample(2)] * has_sinks
    attend = structured.spelled(mask, softcap, hidden)
    assert_near_eager_and_decomposition(attend, inputs, ATTENTION)


def test_a_large_bias_of_the_keys_alone():
    """The queries that fill up a block get it too, and its exponential overflows float16."""

    def attend(*inputs):
        bias = torch.arange(40, device=inputs[0].device).half() / 4 + 16
        return F.scaled_dot_product_attention(*inputs, bias.view(1, 1, 1, 40))

    assert_near_eager_and_decomposition(attend, heads(torch.float16, 40, 40), ATTENTION)


@pytest.mark.parametrize(("queries", "keys"), [(256, 256), (100, 30)])
def test_the_trials_pass_for_a_learned_bias_that_is_spelled_out(queries, keys):
    def attend(query, key, value, bias):
        return (query @ key.mT * 0.125 + bias).softmax(-1) @ value

    inputs = heads(torch.bfloat16, queries, keys, width=64)
    inputs.append(sample(2, 4, queries, keys, dtype=torch.bfloat16))
    assert_near_decomposition(attend, inputs, ATTENTION)


def test_scores_that_are_filled():
    def attend(query, key, value, hidden):
        return (query @ key.mT).masked_fill(hidden, -1e9).softmax(-1) @ value

    hidden = sample(2, 1, 70, 70, dtype=torch.bool)
    hidden[0, 0, 3] = True
    assert_near_eager_and_decomposition(attend, [*heads(torch.float32, 70, 70), hidden], ATTENTION)


@pytest.mark.parametrize("is_causal", [False, True])
def test_one_tensor_in_all_roles(is_causal):
    """The launch after it has the same kernel, and three buffers."""

    def attend(x, y):
        first = F.scaled_dot_product_attention(x, x, x, is_causal=is_causal)
        return F.scaled_dot_product_attention(first, x, y, is_causal=is_causal)

    assert_near_eager_and_decomposition(attend, [sample(1, 1, 40, 8) for _ in range(2)], ATTENTION)


@pytest.mark.parametrize(
    ("dtype", "width", "reason"),
    [(torch.float64, 16, "no kernel takes float64"), (torch.bfloat16, 264, "over 256 wide")],
)
def test_what_no_kernel_can_do_is_declined(dtype, width, reason):
    x = sample(1, 2, 8, width, dtype=dtype).to(DEVICE)
    assert F.scaled_dot_product_attention(x, x, x).isfinite().all()
    assert reason in wholeop.metrics().declined[ATTENTION[0]]

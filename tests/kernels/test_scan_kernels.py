"""The causal convolution and the scans, against transformers' own functions."""

from functools import partial

import pytest
import torch

import current_layers as layers
import wholeop
from current_layers import and_gradients
from support import DEVICE, NAN, assert_parity

pytestmark = pytest.mark.both_ways


def twins(name):
    return {name, f"{name}_backward"}


def randoms(*shapes):
    return [torch.randn(shape) for shape in shapes]


def delta_inputs(batch, length, key_heads, heads, key_width, width):
    keys, gates = (batch, length, key_heads, key_width), (batch, length, heads)
    return randoms(keys, keys, (*gates, width), gates, gates, (batch, heads, key_width, width))


def mamba2_inputs(batch, length, groups, heads, size, width):
    keys, gates = (batch, length, groups, size), (batch, length, heads)
    state = (batch, heads, width, size)
    return randoms((*gates, width), gates, (heads,), keys, keys, (heads,), state)


def mamba_inputs(batch, length, channels, size):
    rows, narrow = (batch, length, channels), (batch, length, size)
    return randoms(rows, rows, (channels, size), narrow, narrow, (channels,))


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((2, 75, 83, 4), {"activation": "silu"}),
        ((1, 2, 5, 4), {}),
        ((3, 11, 16, 3), {"activation": "gelu", "dilation": 3}),
    ],
    ids=str,
)
def test_causal_convolution(shape, settings, dtype, check_accuracy):
    *rows, taps = shape
    inputs = randoms(rows, (rows[2], taps), rows[2:])[: 3 if settings else 2]
    function = and_gradients(partial(layers.causal_convolution, **settings))
    check_accuracy(function, inputs, twins("causal_conv1d"), dtype)


HEADS = [(2, 131, 2, 4, 19, 83), (1, 1, 1, 1, 1, 1), (1, 32, 2, 2, 16, 16)]


@pytest.mark.parametrize("sizes", HEADS[::2], ids=str)
def test_gated_delta_rule(sizes, dtype, check_accuracy):
    function = and_gradients(layers.gated_delta_rule)
    check_accuracy(function, delta_inputs(*sizes), twins("gated_delta_rule"), dtype)


@pytest.mark.parametrize("sizes", HEADS, ids=str)
def test_gated_delta_rule_with_no_norm_state_or_decay(sizes, check_accuracy):
    function = and_gradients(partial(layers.gated_delta_rule, normalizes=False, decay=0))
    check_accuracy(function, delta_inputs(*sizes)[:5], twins("gated_delta_rule"))


@pytest.mark.parametrize("sizes", [(2, 75, 2, 2, 19, 83), (1, 3, 1, 1, 1, 2)], ids=str)
def test_gated_delta_rule_with_a_decay_for_each_channel(sizes, check_accuracy):
    inputs = delta_inputs(*sizes)
    inputs[3] = torch.randn_like(inputs[1])
    function = and_gradients(partial(layers.gated_delta_rule, normalizes=sizes[4] > 1))
    check_accuracy(function, inputs, twins("gated_delta_rule"))


@pytest.mark.parametrize("sizes", HEADS, ids=str)
def test_mamba2_scan(sizes, dtype, check_accuracy):
    inputs = mamba2_inputs(*sizes)[: 7 if sizes[0] > 1 else 5]
    check_accuracy(and_gradients(layers.mamba2_scan), inputs, twins("mamba2_scan"), dtype)


@pytest.mark.parametrize("sizes", [(2, 70, 83, 19), (1, 1, 1, 1), (1, 32, 16, 16)], ids=str)
def test_selective_scan(sizes, dtype, check_accuracy):
    inputs = mamba_inputs(*sizes)[: 6 if sizes[0] > 1 else 5]
    check_accuracy(and_gradients(layers.selective_scan), inputs, twins("selective_scan"), dtype)


SMALL = {
    "causal_conv1d": (layers.causal_convolution, lambda: randoms((2, 5, 3), (3, 4), (3,))),
    "gated_delta_rule": (layers.gated_delta_rule, partial(delta_inputs, 2, 5, 1, 2, 4, 3)),
    "mamba2_scan": (layers.mamba2_scan, partial(mamba2_inputs, 2, 5, 1, 2, 4, 3)),
    "selective_scan": (layers.selective_scan, partial(mamba_inputs, 2, 5, 3, 4)),
}


def last(results):
    return results[-1] if isinstance(results, tuple) else results


@pytest.mark.parametrize("name", SMALL)
def test_one_gradient_from_the_output(name):
    function, inputs = SMALL[name]

    def output(x, y, *rest):
        results = function(x.detach(), y, *map(torch.detach, rest))
        return results[0] if isinstance(results, tuple) else results

    assert_parity(output, *inputs())
    assert twins(name) <= wholeop.metrics().kernels.keys()


@pytest.mark.parametrize("name", SMALL)
def test_a_second_derivative(name):
    function, inputs = SMALL[name]

    def gradient(*given):
        return torch.autograd.grad(last(function(*given)).sin().sum(), given[1], create_graph=True)

    assert_parity(gradient, *inputs(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", SMALL)
def test_a_nan_stays_in_its_sample(name):
    function, inputs = SMALL[name]
    given = inputs()
    given[1 if name == "gated_delta_rule" else 0][0, 0] = NAN
    found = last(function(*(x.to(DEVICE) for x in given))).cpu()
    assert found[0].isnan().any()
    torch.testing.assert_close(found[1], last(function(*given))[1])


def test_shapes_that_do_not_fit_get_transformers_own_error():
    query, key, *rest = (x.to(DEVICE) for x in delta_inputs(2, 5, 1, 2, 4, 3))
    with pytest.raises(RuntimeError):
        layers.gated_delta_rule(query[..., :3], key, *rest)
    assert not wholeop.metrics().composites

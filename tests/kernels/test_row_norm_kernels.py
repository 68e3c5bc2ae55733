from math import inf, nan

import pytest
import torch
from torch.nn import functional

KERNELS = {"layer_norm", "layer_norm_backward"}


def affine(x, weight, bias):
    return functional.layer_norm(x, weight.shape, weight, bias)


def random_inputs(rows, normalized):
    """The output gradient, the input, the weight and the bias."""
    return [*torch.randn(2, *rows, *normalized), *torch.randn(2, *normalized)]


@pytest.mark.parametrize(
    ("rows", "normalized"),
    [((), (5,)), ((3, 2), (7, 13)), ((301,), (131,)), ((17,), (50257,))],
    ids=str,
)
def test_layer_norm_is_accurate(rows, normalized, dtype, with_gradients, check_accuracy):
    check_accuracy(with_gradients(affine), random_inputs(rows, normalized), KERNELS, dtype)


@pytest.mark.parametrize(("rows", "normalized"), [((3, 2), (7, 13)), ((301,), (131,))], ids=str)
@pytest.mark.parametrize("has_weight", [True, False])
def test_rms_norm_is_accurate(rows, normalized, has_weight, dtype, with_gradients, check_accuracy):
    function = with_gradients(
        lambda x, *weight: functional.rms_norm(x, normalized, *weight, eps=0.1)
    )
    inputs = random_inputs(rows, normalized)[: 2 + has_weight]
    check_accuracy(function, inputs, {"rms_norm", "rms_norm_backward"}, dtype)


def test_rms_norm_of_extreme_values(with_gradients, check_extremes):
    gradient, x, weight, _ = random_inputs((6,), (91,))
    x[0], x[1] = 0, x[1] * 1e-4
    x[2, 0], x[3, -1] = inf, nan
    function = with_gradients(lambda x, weight: functional.rms_norm(x, [91], weight), (0,))
    check_extremes(function, [gradient * 1e-3, x, weight], {"rms_norm", "rms_norm_backward"})


@pytest.mark.parametrize("names", [(), ("weight",), ("bias",)], ids=str)
def test_layer_norm_without_some_parameters(names, with_gradients, check_accuracy):
    def layer_norm(x, *parameters):
        return functional.layer_norm(x, [91], **dict(zip(names, parameters, strict=True)), eps=0.5)

    inputs = random_inputs((9,), (91,))[: 2 + len(names)]
    check_accuracy(with_gradients(layer_norm), inputs, KERNELS)


@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2)], ids=str)
def test_layer_norm_with_only_some_gradients(wanted, with_gradients, check_accuracy):
    check_accuracy(with_gradients(affine, wanted), random_inputs((301,), (131,)), KERNELS)


def test_variance_survives_a_large_mean(variant, on_device):
    def statistics(x):
        return torch.native_layer_norm(x, [771], None, None, 1e-5)[1:]

    x = torch.randn(9, 771) + 1e5
    expected = [statistic.float() for statistic in statistics(x.double())]
    torch.testing.assert_close(on_device(statistics, [x], {"layer_norm"}), expected)


def test_layer_norm_of_extreme_values(with_gradients, check_extremes):
    gradient, x, weight, bias = random_inputs((9,), (91,))
    for row, value in enumerate([inf, -inf, nan]):
        x[2 * row, 0] = x[2 * row + 1, -1] = value
    gradient[6, 70] = nan
    check_extremes(with_gradients(affine), [gradient, x, weight, bias], KERNELS)


def test_layer_norm_of_constant_rows_is_the_bias(variant, on_device):
    _, _, weight, bias = random_inputs((9,), (91,))
    x = torch.randn(9, 1).repeat(1, 91)
    [output] = on_device(lambda *inputs: [affine(*inputs)], [x, weight, bias], {"layer_norm"})
    assert torch.equal(output, bias.expand(9, 91))

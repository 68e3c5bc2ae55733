"""Convolution, pooling, and the norms over channels."""

from functools import partial
from math import inf, nan

import pytest
import torch
from torch.nn import functional

CONVOLUTION = {"convolution", "convolution_backward"}

# The input, the weight and the settings.
CONVOLUTIONS = {
    "line": ((3, 5, 700), (7, 5, 4), {"padding": 5, "dilation": 3}),
    "stem": ((2, 3, 37, 41), (19, 3, 7, 7), {"stride": 2, "padding": 3}),
    "pointwise": ((5, 330, 5, 7), (270, 330, 1, 1), {}),
    "skipping": ((2, 6, 11, 14), (4, 6, 1, 2), {"stride": (2, 3)}),
    "groups": ((7, 12, 9, 9), (18, 4, 3, 3), {"padding": 1, "groups": 3}),
    "depthwise": ((3, 10, 13, 19), (10, 1, 3, 5), {"padding": (1, 2), "groups": 10}),
    "depthwise, strided": ((3, 5, 13, 39), (10, 1, 3, 3), {"padding": 1, "stride": 2, "groups": 5}),
    "stacks": ((3, 19, 7, 9), (19, 1, 3, 5), {"padding": (1, 2), "groups": 19}),
    "stacks, strided": (
        (9, 5, 10, 14),
        (5, 1, 3, 2),
        {"padding": 1, "stride": (2, 3), "groups": 5},
    ),
    "stacks, dilated": ((2, 40, 90), (40, 1, 4), {"padding": 7, "dilation": 2, "groups": 40}),
    "stacks of volumes": ((2, 17, 4, 5, 3), (17, 1, 3, 3, 3), {"padding": 1, "groups": 17}),
    "volume": ((2, 3, 5, 6, 7), (4, 3, 2, 3, 3), {"padding": (1, 0, 1), "stride": (2, 1, 1)}),
    "only padding": ((2, 2, 1, 2), (3, 2, 3, 3), {"padding": 4, "dilation": 2}),
    "tiled": ((3, 19, 23, 17), (70, 19, 3, 3), {"padding": 1}),
    "tiled, one block": ((9, 150, 4, 4), (133, 150, 3, 3), {"padding": 1}),
    "tiled, uneven padding": ((2, 16, 9, 210), (17, 16, 3, 3), {"padding": (2, 0)}),
}
TRANSPOSED = {
    "plane": (
        (2, 6, 7, 9),
        (6, 4, 3, 4),
        {"stride": 2, "padding": 1, "output_padding": 1, "groups": 2},
    ),
    "line": ((2, 3, 30), (3, 5, 2), {"dilation": 3, "output_padding": 2}),
    "depthwise": ((2, 4, 7, 9), (4, 1, 4, 4), {"stride": 2, "padding": 1, "groups": 4}),
    "stacks": ((3, 21, 5, 4), (21, 1, 3, 3), {"stride": 2, "output_padding": 1, "groups": 21}),
    "one shifted tap": (
        (2, 8, 16, 16),
        (8, 6, 1, 1),
        {"padding": 1, "output_padding": 2, "dilation": 3},
    ),
    "tiled": ((2, 17, 9, 11), (17, 20, 3, 3), {}),
}


def convolution_inputs(function, shape, weight_shape):
    """The output gradient, the input, the weight and the bias."""
    x, weight = torch.randn(shape), torch.randn(weight_shape)
    output = function(x, weight)
    return [torch.randn(output.shape), x, weight, torch.randn(output.size(1))]


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("conv", name) for name in CONVOLUTIONS),
        *(("conv_transpose", name) for name in TRANSPOSED),
    ],
)
def test_convolution_is_accurate(kind, name, dtype, with_gradients, check_accuracy):
    shape, weight_shape, settings = (CONVOLUTIONS if kind == "conv" else TRANSPOSED)[name]
    function = partial(getattr(functional, f"{kind}{len(shape) - 2}d"), **settings)
    inputs = convolution_inputs(function, shape, weight_shape)
    check_accuracy(with_gradients(function), inputs, CONVOLUTION, dtype)


@pytest.mark.parametrize("name", ["tiled", "groups", "depthwise", "stacks"])
def test_convolution_of_extreme_values(name, with_gradients, check_extremes):
    shape, weight_shape, settings = CONVOLUTIONS[name]
    function = partial(functional.conv2d, **settings)
    gradient, x, *rest = (t.round() for t in convolution_inputs(function, shape, weight_shape))
    x[0, 0, 4, 4], x[1, 2, 3, -1], gradient[2, 1, 4, 4] = inf, nan, -inf
    check_extremes(with_gradients(function), [gradient, x, *rest], CONVOLUTION)


def test_a_masked_tap_hides_what_lies_under_it(with_gradients, on_device):
    x, gradient = torch.zeros(2, 2, 16, 12, 12)
    x[:, :, 6:], gradient[:, :, :6] = torch.randn(2, 2, 16, 6, 12) * 1e6
    weight = torch.randn(16, 16, 3, 3)
    weight[:, :, 2] = 0  # No result sees the row below it.
    convolve = with_gradients(partial(functional.conv2d, padding=1))
    for shift in (0, 1):  # The edge is between tiles, or inside them.
        inputs = [functional.pad(each, (0, 0, shift, 0)) for each in (gradient, x)]
        output, input_gradient, _ = on_device(convolve, [*inputs, weight], CONVOLUTION)
        assert not output[:, :, : 6 + shift].any()
        assert not input_gradient[:, :, 6 + shift :].any()
        assert output[:, :, 6 + shift :].all()


@pytest.mark.parametrize(
    ("rank", "shape", "settings"),
    [
        (2, (2, 3, 37, 71), {"kernel_size": 3, "stride": 2, "padding": 1}),
        (2, (5, 9, 40), {"kernel_size": (2, 3), "stride": 1, "dilation": (2, 3)}),
        (2, (1, 2, 10, 65), {"kernel_size": 3, "ceil_mode": True}),
        (3, (2, 2, 5, 6, 7), {"kernel_size": 2, "padding": 1}),
    ],
    ids=str,
)
def test_max_pooling_picks_what_eager_picks(rank, shape, settings, dtype, check_extremes):
    def pool(x):
        x.requires_grad_()
        function = getattr(functional, f"max_pool{rank}d")
        output, indices = function(x, **settings, return_indices=True)
        output.backward((indices % 5).to(dtype))
        return [output.detach(), indices, x.grad]

    # With few values, there are many ties.
    choices = torch.tensor([nan, inf, *[-inf] * 9, *[0, 1, 2] * 3], dtype=dtype)
    kernels = {f"max_pool{rank}d", f"max_pool{rank}d_backward"}
    check_extremes(pool, [choices[torch.randint(len(choices), shape)]], kernels)


AVERAGES = [
    (2, (2, 3, 37, 71), {"kernel_size": 3, "stride": 2, "padding": 1}),
    (2, (5, 9, 40), {"kernel_size": (2, 5), "stride": 1, "divisor_override": -3}),
    (2, (1, 2, 10, 65), {"kernel_size": 3, "stride": (2, 4), "padding": 1, "ceil_mode": True}),
    (
        2,
        (1, 2, 6, 8),
        {"kernel_size": 3, "padding": 1, "ceil_mode": True, "count_include_pad": False},
    ),
    (2, (40, 30, 7, 7), {"kernel_size": 7}),
    (3, (2, 2, 5, 6, 7), {"kernel_size": 2, "padding": 1, "count_include_pad": False}),
]


@pytest.mark.parametrize(
    ("rank", "shape", "settings", "dtype"),
    [(*case, torch.float32) for case in AVERAGES]
    # Eager has no bfloat16 for three dimensions.
    + [(*case, torch.bfloat16) for case in AVERAGES[:-1]],
    ids=str,
)
def test_average_pooling_is_accurate(rank, shape, settings, dtype, with_gradients, check_accuracy):
    pool, x = partial(getattr(functional, f"avg_pool{rank}d"), **settings), torch.randn(shape)
    kernels = {f"avg_pool{rank}d", f"avg_pool{rank}d_backward"}
    check_accuracy(with_gradients(pool), [torch.randn_like(pool(x)), x], kernels, dtype)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("avg_pool2d", partial(functional.avg_pool2d, kernel_size=3, stride=2, padding=1)),
        ("upsample_nearest2d", partial(functional.interpolate, scale_factor=2)),
    ],
)
def test_an_extreme_reaches_only_its_own_places(name, function, with_gradients, check_extremes):
    x = torch.randn(2, 2, 9, 21)
    gradient = torch.randn_like(function(x))
    for each in (x, gradient):
        each[0, 0, 0, 0], each[0, 1, 3, 8], each[1, 0, -1, -1] = inf, nan, -inf
    check_extremes(with_gradients(function), [gradient, x], {name, f"{name}_backward"})


@pytest.mark.parametrize("width", [1, 7, 16, 43])
def test_doubling_is_accurate(width, dtype, with_gradients, check_accuracy):
    double = with_gradients(partial(functional.interpolate, size=(6, 2 * width)))
    inputs = [torch.randn(2, 3, 6, 2 * width), torch.randn(2, 3, 3, width)]
    check_accuracy(double, inputs, {"upsample_nearest2d", "upsample_nearest2d_backward"}, dtype)


@pytest.mark.parametrize("scale", [3, (2, 1), 2.2])
def test_other_scales_are_declined(scale, on_device):
    x = torch.randn(1, 2, 4, 4)
    found = on_device(
        lambda x: [functional.max_pool2d(functional.interpolate(x, scale_factor=scale), 1)],
        [x],
        {"max_pool2d"},
    )
    assert torch.equal(found[0], functional.interpolate(x, scale_factor=scale))


@pytest.mark.parametrize("shape", [(5, 3, 7), (3, 20, 9, 11), (2, 2, 70, 71)], ids=str)
def test_batch_norm_is_accurate(shape, dtype, with_gradients, check_accuracy):
    def normalize(gradient, x, weight, bias, mean, variance):
        def function(x, weight, bias):
            return functional.batch_norm(x, mean, variance, weight, bias, True, 0.3)

        return [*with_gradients(function)(gradient, x, weight, bias), mean, variance]

    inputs = [torch.randn(shape), torch.randn(shape) + 1, *torch.rand(4, shape[1]) + 0.5]
    check_accuracy(normalize, inputs, {"batch_norm", "batch_norm_backward"}, dtype)


def test_batch_norm_with_nothing_optional(with_gradients, check_accuracy):
    function = with_gradients(lambda x: functional.batch_norm(x, None, None, training=True))
    check_accuracy(function, list(torch.randn(2, 5, 3, 9)), {"batch_norm", "batch_norm_backward"})


def test_the_gradient_of_a_frozen_batch_norm(with_gradients, check_accuracy):
    inputs = [*torch.randn(2, 5, 3, 9), *torch.rand(4, 3) + 0.5]
    check_accuracy(
        with_gradients(functional.batch_norm, (0, 3, 4)), inputs, {"batch_norm_backward"}
    )


def test_batch_statistics_survive_a_large_mean(variant, on_device):
    def statistics(x):
        return torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)[1:]

    x = torch.randn(9, 3, 5000) + 1e5
    expected = [statistic.float() for statistic in statistics(x.double())]
    torch.testing.assert_close(on_device(statistics, [x], {"batch_norm"}), expected)


@pytest.mark.parametrize("parameters", [0, 2])
def test_group_norm_is_accurate(parameters, dtype, with_gradients, check_accuracy):
    function = with_gradients(lambda x, *rest: functional.group_norm(x, 4, *rest))
    inputs = [*torch.randn(2, 3, 12, 9, 11), *torch.randn(parameters, 12)]
    check_accuracy(function, inputs, {"group_norm", "group_norm_backward"}, dtype)


@pytest.mark.parametrize("function", [functional.conv2d, functional.conv_transpose2d])
@pytest.mark.parametrize(("channels", "padding"), [((37, 70), 0), ((500, 1), 0), ((5, 9), 1)])
def test_filters_of_one_tap(function, channels, padding, dtype, with_gradients, check_accuracy):
    before, after = channels
    weight = (after, before) if function is functional.conv2d else channels
    inputs = [torch.randn(3, before, 15, 19), torch.randn(*weight, 1, 1), torch.randn(after)]
    layer = partial(function, padding=padding)
    inputs.insert(0, torch.randn_like(layer(*inputs)))
    check_accuracy(with_gradients(layer), inputs, {"convolution", "convolution_backward"}, dtype)

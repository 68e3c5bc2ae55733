from math import inf, nan

import pytest
import torch

pytestmark = pytest.mark.both_ways


def train(kind=torch.optim.AdamW, **settings):
    """Takes one step for each gradient, and gives the parameter and the optimizer's state."""

    def run(initial, *gradients):
        parameter = torch.nn.Parameter(initial)
        optimizer = kind([parameter], lr=0.1, **settings)
        for gradient in gradients:
            parameter.grad = gradient.clone()
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.5
        state = [value for name, value in optimizer.state[parameter].items() if name != "step"]
        return [parameter.detach(), *state]

    return run


@pytest.mark.parametrize("shape", [(), (3,), (7, 13), (257, 263)], ids=str)
def test_adamw_is_accurate(shape, dtype, check_accuracy):
    check_accuracy(train(), list(torch.randn(4, *shape)), {"adamw"}, dtype)


@pytest.mark.parametrize(
    "settings",
    [{"betas": (0.3, 0.8)}, {"betas": (0.0, 0.0)}, {"eps": 0.5}, {"weight_decay": 0.7}],
    ids=str,
)
def test_adamw_follows_its_settings(settings, check_accuracy):
    check_accuracy(train(**settings), list(torch.randn(4, 7, 13)), {"adamw"})


# An infinite gradient gives an infinite average when the interpolation starts from the old
# average, and NaN when it starts from the gradient.
@pytest.mark.parametrize("beta1", [0.9, 0.3])
def test_adamw_of_extreme_values(beta1, check_extremes):
    parameter, gradient = torch.randn(2, 7, 13)
    gradient[:, :5] = torch.tensor([inf, -inf, nan, 0.0, 1e30])
    parameter[:, -3:] = torch.tensor([inf, -inf, nan])
    check_extremes(train(betas=(beta1, 0.999)), [parameter, gradient], {"adamw"})


@pytest.mark.parametrize("path", [{"foreach": False}, {"fused": True}], ids=str)
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("adam", {"weight_decay": 0.3, "maximize": True}),
        ("adam", {"amsgrad": True, "betas": (0.9, 0.3)}),
        ("sgd", {}),
        ("sgd", {"momentum": 0.8, "dampening": 0.3, "maximize": True}),
        ("sgd", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.3}),
    ],
    ids=str,
)
def test_adam_and_sgd_are_accurate(name, settings, path, check_accuracy):
    kind = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}[name]
    check_accuracy(train(kind, **settings, **path), list(torch.randn(4, 7, 13)), {name})


def test_amsgrad_keeps_a_nan_from_either_side(check_extremes):
    parameter, first, second = torch.randn(3, 7, 13)
    first[0], second[1] = nan, nan
    check_extremes(train(torch.optim.Adam, amsgrad=True), [parameter, first, second], {"adam"})


@pytest.mark.parametrize("overflowed", [0.0, 1.0])
def test_a_scaled_step_unscales_or_is_skipped(overflowed, check_extremes):
    def step(parameter, gradient, buffer, scale, found):
        flags = {"nesterov": False, "maximize": False, "is_first_step": False}
        settings = {"lr": 0.1, "momentum": 0.9, "dampening": 0, "weight_decay": 0.3}
        lists = [parameter], [gradient], [buffer]
        torch._fused_sgd_(*lists, **flags, **settings, grad_scale=scale, found_inf=found)
        return [parameter, gradient, buffer]

    inputs = [*torch.randn(3, 7, 13), torch.tensor(3.0), torch.tensor(overflowed)]
    check_extremes(step, inputs, {"sgd"})


@pytest.mark.usefixtures("variant")
def test_bfloat16_is_rounded_to_the_nearest_even(on_device):
    """Every bfloat16, with steps of a quarter, a half and three quarters of its last place."""
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int16).repeat(6)
    params = bits.view(torch.bfloat16)
    place = (bits & 0x7F80).view(torch.bfloat16).float() / 128
    grads = (place * torch.tensor([1, 2, 3, -1, -2, -3]).repeat_interleave(2**16) / 4).bfloat16()

    def step(param, grad):
        param.grad = grad
        torch.optim.SGD([param], lr=1).step()
        return [param]

    exact = (params.float() - grads.float()).bfloat16()
    found = on_device(step, [params, grads], {"sgd"})
    torch.testing.assert_close(found, [exact], rtol=0, atol=0, equal_nan=True)

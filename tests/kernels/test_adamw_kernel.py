from math import inf, nan

import pytest
import torch


def train(**settings):
    """Takes one step for each gradient, and gives the parameter and the optimizer's state."""

    def run(initial, *gradients):
        parameter = torch.nn.Parameter(initial)
        optimizer = torch.optim.AdamW([parameter], lr=0.1, **settings)
        for gradient in gradients:
            parameter.grad = gradient
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.5
        state = optimizer.state[parameter]
        return [parameter.detach(), state["exp_avg"], state["exp_avg_sq"]]

    return run


@pytest.mark.parametrize("shape", [(), (3,), (7, 13), (257, 263)], ids=str)
def test_adamw_is_accurate(shape, check_accuracy):
    check_accuracy(train(), list(torch.randn(4, *shape)), {"adamw"})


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

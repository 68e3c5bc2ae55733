"""Optimizer steps: AdamW fuses, the others stay right, and no schedule recompiles."""

import pytest
import torch

import wholeop
from support import DEVICE, sample

RATES = [0.0, 0.1, 0.5, 0.5, 0.5, 0.25, 0.0, 0.01]


def train(device, make, first_step=0):
    torch.manual_seed(0)
    # The second gradient arrives transposed, as a Linear weight's does.
    params = [sample(5).to(device).requires_grad_(), sample(3, 4).to(device).requires_grad_()]
    x = sample(2, 4).to(device)
    optimizer = make(params)
    history = []
    for rate in RATES:
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        wholeop.reset_metrics()
        (params[0].sin().sum() + (x @ params[1].T).square().sum()).backward()
        optimizer.step()
        history.append(wholeop.metrics())
        if len(history) == 1 and first_step:
            for state in optimizer.state.values():
                state["step"] += first_step
    state = [t for s in optimizer.state.values() for t in s.values() if torch.is_tensor(t)]
    return [tensor.detach().cpu() for tensor in params + state], history


def check(make, **arguments):
    expected, _ = train("cpu", make, **arguments)
    with wholeop.options(strict=True):
        found, history = train(DEVICE, make, **arguments)
    torch.testing.assert_close(found, expected)
    assert [(step.compiles, step.executions) for step in history[3:]] == [(0, 1)] * 5
    return history


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"foreach": False},
        {"fused": True},
        {"weight_decay": 0},
        {"maximize": True},
        {"betas": (0.0, 0.0)},
        {"betas": (0.999, 0.5), "eps": 1e-3, "weight_decay": 0.3},
    ],
    ids=str,
)
def test_adamw_is_one_composite_a_parameter(settings, kernels):
    with wholeop.options(kernels=kernels):
        history = check(lambda params: torch.optim.AdamW(params, **settings))
    assert [step.composites["adamw"] for step in history] == [2] * len(RATES)
    assert [step.kernels.get("adamw", 0) for step in history] == [2 * kernels] * len(RATES)


@pytest.mark.parametrize("first_step", [700, 30_000, 10**6])
@pytest.mark.parametrize("beta2", [0.95, 0.999])
def test_adamw_late_in_training(first_step, beta2):
    history = check(lambda p: torch.optim.AdamW(p, betas=(0.9, beta2)), first_step=first_step)
    assert history[-1].composites["adamw"] == 2


def test_adamw_updates_in_place(programs):
    param = sample(3, 5, 7).to(DEVICE).requires_grad_()
    optimizer = torch.optim.AdamW([param])
    for _ in range(2):
        param.grad = torch.ones_like(param)
        optimizer.step()
    assert programs[-1].count("tf.aliasing_output") == 3


@pytest.mark.parametrize(
    "make",
    [
        lambda params: torch.optim.AdamW(params, amsgrad=True),
        lambda params: torch.optim.SGD(params, momentum=0.5, weight_decay=0.25, nesterov=True),
        lambda params: torch.optim.RMSprop(params, momentum=0.1),
        lambda params: torch.optim.Adagrad(params),
    ],
    ids=["amsgrad", "sgd", "rmsprop", "adagrad"],
)
def test_other_optimizers_are_not_taken_for_adamw(make):
    assert all("adamw" not in step.composites for step in check(make))


def spelled_out(device, square_weight, keep):
    torch.manual_seed(0)
    param, grad, average, square = (sample(6).abs().to(device) for _ in range(4))
    average.lerp_(grad, 0.1)
    square.mul_(0.99).addcmul_(grad, grad, value=square_weight)
    denominator = (square.sqrt() / (1 - 0.99**3) ** 0.5).add_(1e-8)
    param.addcdiv_(average, denominator, value=-0.1)
    return [param, average, square, *([denominator] if keep else [])]


@pytest.mark.parametrize(
    ("square_weight", "keep", "fuses"),
    [(1 - 0.99, False, True), (0.02, False, False), (1 - 0.99, True, False)],
)
def test_a_near_miss_or_a_live_intermediate_stops_the_fusion(square_weight, keep, fuses):
    found = spelled_out(DEVICE, square_weight, keep)
    wholeop.sync()
    assert ("adamw" in wholeop.metrics().composites) == fuses
    torch.testing.assert_close([x.cpu() for x in found], spelled_out("cpu", square_weight, keep))
